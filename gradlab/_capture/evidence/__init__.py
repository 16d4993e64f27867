"""One file for each kind of evidence. The recorder finds them, and rules ask for them by name."""
