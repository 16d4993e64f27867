"""Ways to look at a trace. Imports no torch."""
