"""Measurements that need more than watching: extra backward passes, and sketches of tensors."""
