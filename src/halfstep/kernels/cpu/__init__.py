"""The Numba back end. Importing it imports Numba, so that waits for the first step."""

from halfstep.kernels.cpu.launch import checksum, sum_squares, update

__all__ = ["checksum", "sum_squares", "update"]
