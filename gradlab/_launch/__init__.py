"""Runs a program in this process or as several ranks, and learns how each process ended."""
