"""Plumbing that every layer may use: files, wording, errors and command lines. No torch."""
