"""Sketches a run's weights, gradients and activations for `gradlab diff`, as one more observer."""
