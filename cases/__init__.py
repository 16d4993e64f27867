"""Ordinary training scripts that `gradlab run` watches."""
