"""One file a rule: pure functions from a record to findings. Imports no torch."""
