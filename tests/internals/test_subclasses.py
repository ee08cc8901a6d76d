import pytest
import torch

from halfstep.internals import TorchDispatchMode, subclasses

aten = torch.ops.aten


class Hollow(torch.Tensor):
    """Notes, for each operation, whether it could have come through `__torch_function__`."""

    seen = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with subclasses.disable_subclass_functions():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        Hollow.seen += (subclasses.subclass_functions_are_on(),)
        return torch.ones(2)


def hollow(like):
    return subclasses.hollow(Hollow, like, torch.device("cpu"))


def test_a_hollow_tensor_has_a_geometry_that_can_be_replaced_but_no_memory():
    tensor = hollow(torch.empty(4, 6, device="meta").half()[1:].t())
    assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == ((6, 3), (1, 6), 6)
    assert tensor.is_cpu and tensor.dtype is torch.float16
    with pytest.raises(RuntimeError, match="data pointer"):
        tensor.data_ptr()
    subclasses.take_geometry(tensor, torch.ones(5).half()[1:])
    assert (tensor.shape, tensor.storage_offset(), tensor._version) == ((4,), 1, 0)


def test_an_operation_shows_whether_autograd_or_python_has_called_it():
    class Source(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sum()

        @staticmethod
        def backward(ctx, grad):
            return hollow(torch.empty(2))

    Hollow.seen = ()
    hollow(torch.empty(2)).neg()
    with subclasses.disable_subclass_functions():
        assert not subclasses.subclass_functions_are_on()
    Source.apply(-torch.ones(2, requires_grad=True)).backward()
    assert Hollow.seen == (False, True)


def test_each_backward_has_an_id_of_its_own():
    leaf, ids = torch.ones((), requires_grad=True), []
    leaf.register_hook(lambda _: ids.append(subclasses.backward_id()))
    for _ in range(2):
        leaf.exp().backward()
    assert len({*ids, subclasses.backward_id()}) == 3


def test_only_composite_operations_are_taken_apart():
    assert subclasses.decomposed(aten.reshape.default, (torch.ones(4), [2, 2]), {}).shape == (2, 2)
    assert subclasses.decomposed(aten.exp.default, (torch.ones(4),), {}) is NotImplemented


def test_a_schema_says_what_is_written():
    assert subclasses.written_by(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert subclasses.written_by(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert subclasses.written_by(aten.view.default, ("a", [1]), {}) == []


def test_the_old_arguments_of_a_loss_name_a_reduction():
    with pytest.warns(UserWarning, match="size_average"):
        assert subclasses.legacy_reduction(False, None) == "sum"


def test_the_private_operators_are_those_that_public_calls_become():
    seen, x = set(), torch.ones(2, 3, requires_grad=True)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket)
            return func(*args, **(kwargs or {}))

    with Watch():
        x.double().softmax(1).log_softmax(1).t().reshape(6).sum().backward()
    assert seen >= {subclasses.TO_COPY, subclasses.UNSAFE_VIEW, subclasses.SOFTMAX}
    assert seen >= {
        subclasses.SOFTMAX_BACKWARD,
        subclasses.LOG_SOFTMAX,
        subclasses.LOG_SOFTMAX_BACKWARD,
    }
    assert subclasses.NEGATED_VIEW(x).is_neg()
