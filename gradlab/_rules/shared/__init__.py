"""What several rules derive from a run alike."""
