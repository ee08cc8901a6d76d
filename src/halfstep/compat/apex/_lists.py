"""The lists of tensors that `amp_C`'s functions take."""

from collections.abc import Sequence

from torch import Tensor

Lists = Sequence[Sequence[Tensor]]


def rows_of(tensor_lists: Lists, count: int) -> list[tuple[Tensor, ...]]:
    """The tensors that belong together, one from each of `count` lists."""
    sizes = {tuple(tensor.numel() for tensor in tensors) for tensors in tensor_lists}
    if len(tensor_lists) != count or len(sizes) != 1:
        raise RuntimeError(f"Expected {count} lists, whose tensors match in number and in size.")
    return list(zip(*tensor_lists, strict=True))
