"""What is assumed of the compiler's guards on tensors."""

import weakref

import torch

from halfstep.internals.guards import form_check


def test_guards_see_every_change_of_form_and_hold_no_tensor():
    tensors = [torch.zeros(2, 3), torch.zeros(())]
    is_alike, first = form_check(tensors), weakref.ref(tensors[0])
    assert is_alike(*tensors) and is_alike(torch.ones(2, 3), torch.ones(()))
    for other in (torch.zeros(3, 2).t(), torch.zeros(2, 3).half(), torch.zeros(6)):
        tensors[0].data = other
        assert not is_alike(*tensors)
    assert not is_alike(torch.ones(2, 3), 0)
    del tensors
    assert first() is None
