"""The kinds of evidence, by subject. The recorder finds them, and rules ask for them by name."""
