"""Reads the Python stack and the source behind it: lines, variables and data flow."""
