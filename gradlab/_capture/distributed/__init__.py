"""Joins what the ranks of one job measure, without a collective."""
