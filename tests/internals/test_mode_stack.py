import torch
from torch.overrides import TorchFunctionMode

from halfstep.internals import mode_stack


class Counts(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


def test_a_popped_mode_sees_nothing_until_it_is_pushed_and_the_others_stay_on():
    x = torch.ones(1)
    with Counts() as outer, Counts() as inner:
        assert mode_stack.mode_at(mode_stack.depth() - 1) is inner
        assert mode_stack.pop() is inner
        x.neg()
        mode_stack.push(inner)
        x.neg()
    assert (outer.calls, inner.calls) == (2, 1)
