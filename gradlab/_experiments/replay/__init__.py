"""Runs one recorded forward pass again on other values, to measure who can see what."""
