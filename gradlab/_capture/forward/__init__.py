"""Copies the forward pass into the record, in traced steps."""
