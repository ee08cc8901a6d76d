"""What halfstep holds for a model's tensors: masters, gradients, ties and running statistics."""
