import pytest
import torch

from halfstep import internals

needs_swaps = pytest.mark.skipif(not internals.can_swap_memory(), reason="needs a newer torch")


def test_can_swap_memory():
    assert internals.can_swap_memory() or torch.__version__ < "2.13"


@needs_swaps
def test_swap_memory():
    weight, memory = torch.nn.Parameter(torch.ones(4)), bytearray(16)
    view, storage, version = weight.detach()[2:], weight.untyped_storage(), weight._version
    other = torch.frombuffer(memory, dtype=torch.float32)
    internals.swap_memory(storage, other.untyped_storage())
    assert weight.untyped_storage() is storage and weight._version == version
    assert (view.tolist(), other.tolist()) == ([0, 0], [1, 1, 1, 1])
    del other
    view.fill_(1)
    assert any(memory) and not storage.resizable()


def test_storage_users():
    tensor = torch.ones(4)
    assert internals.storage_users(tensor) == 1
    array = tensor.numpy()
    assert internals.storage_users(tensor) == 2 and not tensor.untyped_storage().resizable()
    del array
    assert internals.storage_users(tensor) == 1
