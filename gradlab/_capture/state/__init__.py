"""What is known of the live run: parameters, tensors, graph nodes and steps."""
