"""Differentiable operations on 16-bit tensors that compute, or sum gradients, in fp32."""
