"""What halfstep holds for a model's tensors: weights, masters, moments and gradients."""
