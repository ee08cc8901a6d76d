"""What `internals/storages.py` assumes about tensors and their storages."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.testing._internal.two_tensor import TwoTensor

from halfstep import internals


def test_an_assertion_on_a_tensor_raises_its_message():
    internals.assert_later(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="not fine"):
        internals.assert_later(torch.tensor(False), "not fine")


def test_the_version_counts_writes_through_views_but_not_through_data():
    x = torch.ones(2)
    before = internals.version(x)
    x.data.add_(1)
    assert internals.version(x) == before
    x.detach()[0].add_(1)
    assert internals.version(x) == before + 1
    with torch.inference_mode():
        assert internals.version(torch.ones(1).add_(1)) == 0


@pytest.mark.parametrize(
    ("use", "written"),
    [
        (lambda w: w.data.add_(0), True),
        (lambda w: w.data.copy_(w.detach().clone()), True),
        (lambda w: w.data_ptr(), True),
        (lambda w: w.data, False),
        (lambda w: w.detach().float().norm(), False),
    ],
)
def test_only_a_write_ends_copy_on_write_and_nothing_is_copied(use, written):
    weight = nn.Parameter(torch.ones(4, 4, dtype=torch.bfloat16))
    address = weight.data_ptr()
    assert internals.mark_unwritten(weight)
    use(weight)
    assert internals.was_written(weight) is written
    assert weight.data_ptr() == address
    assert internals.was_written(weight)  # the mark is gone


def test_shared_memory_refuses_the_mark():
    assert not internals.mark_unwritten(torch.ones(2).share_memory_())


def test_views_and_aliases_have_the_identity_of_their_storage():
    x = torch.ones(4)
    tensors = [x, x[1:], x.detach(), x.data, x.view(torch.int32), x.clone()]
    same = [internals.storage_id(each) == internals.storage_id(x) for each in tensors]
    assert same == [True] * 5 + [False]


def test_a_view_of_a_view_names_the_first_base():
    x = torch.ones(4)
    assert internals.view_base(x[1:][1:]) is internals.view_base(x) is x
    assert internals.is_view(x[:]) and not internals.is_view(x)


def test_an_uncoalesced_tensor_shows_its_values_as_they_are_stored():
    with torch.sparse.check_sparse_tensor_invariants():
        sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,))
    internals.sparse_values(sparse).mul_(2)
    assert internals.sparse_values(sparse).tolist() == [4, 6]
    assert sparse.to_dense().tolist() == [0, 10]


def test_a_wrapper_subclass_names_the_tensors_in_it():
    parts = [torch.ones(2), torch.zeros(2)]
    assert list(map(id, internals.inner_tensors(TwoTensor(*parts)))) == list(map(id, parts))
    assert internals.inner_tensors(parts[0]) == []


def test_swapping_there_and_back_keeps_the_accumulator_and_a_live_graph():
    weight, master = nn.Parameter(torch.ones(2).bfloat16()), nn.Parameter(torch.zeros(2))
    loss, node = (3 * weight).sum(), get_gradient_edge(weight).node
    internals.swap_contents(weight, master)
    assert (weight.dtype, weight.tolist(), master.tolist()) == (torch.float32, [0, 0], [1, 1])
    internals.swap_contents(weight, master)
    loss.backward()
    assert get_gradient_edge(weight).node is node and weight.grad.tolist() == [3, 3]


def test_new_contents_unset_grad_dtype_and_can_take_the_old_hooks():
    weight, late = nn.Parameter(torch.ones(2)), []
    weight.grad_dtype, weight.grad = torch.float32, torch.ones(2)
    weight.register_hook(lambda grad: 5 * grad)
    weight.register_post_accumulate_grad_hook(late.append)
    internals.unset_grad_dtype(weight)
    weight.sum().backward()
    assert weight.grad.tolist() == [6, 6] and len(late) == 1
    weight.grad, weight.data = None, weight.data.double()
    assert weight.grad_dtype is torch.float64


@pytest.mark.filterwarnings("ignore::UserWarning")  # of prototypes
def test_we_know_the_tensors_whose_address_does_not_give_their_values():
    x = torch.ones(2, 2)

    def verdicts(tensor):
        return internals.has_own_memory(tensor), internals.are_plain_on_cpu([tensor], [x.dtype])

    others = [x.to_sparse(), x.to_sparse_csr(), x.to("meta"), TwoTensor(x, x), torch._neg_view(x)]
    others += [x.cfloat().conj(), torch._efficientzerotensor(2), torch.nested.nested_tensor([x])]
    others += [x.to_mkldnn()] if torch.backends.mkldnn.is_available() else []
    found = list(map(verdicts, others))
    for transform in (torch.func.vmap, torch.func.grad):
        transform(lambda inner: found.append(verdicts(inner)) or inner.sum())(x)
    assert found == [(False, False)] * (len(others) + 2)
    assert verdicts(x.T[1:]) == verdicts(nn.Parameter(x)) == (True, True)
    assert internals.are_plain_on_cpu([None], []) and verdicts(x.double()) == (True, False)


def test_it_shows_whether_torch_holds_a_tensor():
    weight, tensor = torch.ones(2, requires_grad=True), torch.ones(2)
    assert internals.holders_of(tensor) == 0
    for hold in (lambda: weight * tensor, lambda: tensor[1:]):
        holder = hold()
        assert internals.holders_of(tensor) == 1
        del holder
        assert internals.holders_of(tensor) == 0
    weight.grad = tensor
    assert internals.holders_of(tensor) == 1


def test_it_shows_whether_python_holds_a_views_base():
    base = torch.ones(4)
    view = base[1:]
    assert internals.views_a_python_tensor(view) and not internals.views_a_python_tensor(base)
    del base
    assert not internals.views_a_python_tensor(view)


def test_a_counter_follows_edits_and_holds_no_memory():
    counter = internals.edit_counter(tensor := torch.ones(64))
    tensor[:2] = 0
    assert internals.version(counter) == internals.version(tensor) == 1
    assert counter.untyped_storage().nbytes() == 0
