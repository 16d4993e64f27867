"""Produces the events of a training loop, each in one place and at either depth."""
