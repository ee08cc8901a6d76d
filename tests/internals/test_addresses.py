import torch

from halfstep.internals import addresses


def test_a_storage_at_an_address_shares_that_memory_and_does_not_own_it():
    owner = torch.arange(8, dtype=torch.uint8)
    storage = addresses.storage_at(owner.data_ptr() + 2, 4, owner.device)
    assert storage.tolist() == [2, 3, 4, 5] and not storage.resizable()
    storage.fill_(9)
    del storage
    assert owner.tolist() == [0, 1, 9, 9, 9, 9, 6, 7]
