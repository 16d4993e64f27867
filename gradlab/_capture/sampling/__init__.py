"""Chooses which steps are traced and which are kept."""
