"""What the diagnoses of not-optimized share."""

NAME = "not-optimized"
ENOUGH_PASSES = 3  # that give a gradient, before it is odd that nothing applies it
