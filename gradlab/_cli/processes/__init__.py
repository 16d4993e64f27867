"""Runs the script of `gradlab check`, here or as ranks, and learns how each process ended."""
