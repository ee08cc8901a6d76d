"""The Triton back end. Importing it imports Triton, so that waits for the first CUDA tensor."""

from halfstep.kernels.gpu.launch import is_interpreted, sum_squares, update

__all__ = ["is_interpreted", "sum_squares", "update"]
