"""Plain, versioned data about a run, and pure queries on it. Imports no torch."""
