"""The checks of each lesson's exercises. Expected values are computed here, with plain torch."""
