"""Runs the cases and labs for `gradlab run`, and shows what they measured."""
