"""Splits a gradient by loss term, without touching the training."""
