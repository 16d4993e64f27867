"""Turns tensors into a few numbers, without changing them."""
