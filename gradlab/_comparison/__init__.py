"""Compares two runs by their records: one verdict, and where they first part. It needs no torch."""
