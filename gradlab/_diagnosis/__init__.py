"""Runs the rules on a record, and selects, merges and explains their findings. No torch."""
