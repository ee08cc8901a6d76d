"""Large operations by index: fp32 sums that are rounded once, in less memory than fp32 takes."""

import copy
import random

import pytest
import torch
from memory.watching import Alive, allocator_peak
from support import Calls, assert_same, gradients, prepare, relative_error, with_sgd
from torch import nn

# Rows of the table, rows that are named, and their width: each takes another way to the sum.
SIZES = {
    "many repeats": (6, 4400, 8),
    "as many as rows": (1100, 1300, 32),
    "few rows": (4400, 500, 8),
    "one column": (40, 33_000, 1),
}


def spread(index, x):
    return index[:, None].expand(-1, x.shape[1])


READS = {
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select by keyword": lambda x, i: torch.index_select(input=x.t(), dim=-1, index=i.int()),
    "gather": lambda x, i: x.gather(0, spread(i, x)),
    "gather from a corner": lambda x, i: torch.gather(x, 0, spread(i, x)[:, :5]),
    "take": lambda x, i: x.t().take(spread(i, x) - x.numel()),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], 0),
    "subscript": lambda x, i: x[i - len(x)],
    "subscript of a view": lambda x, i: x.t()[None, ..., i.view(2, -1)],
    "list": lambda x, i: x[i.tolist()],
    "array": lambda x, i: x[i.cpu().numpy(), :],
    "two indices": lambda x, i: x.view(2, -1, x.shape[1])[i % 2, i // 2],
    "repeat_interleave": lambda x, i: x.repeat_interleave(i.bincount(minlength=len(x)), dim=0),
    "equal repeats": lambda x, i: x.repeat_interleave(len(i) // len(x) + 1, dim=0),
}
SUMS = {
    "index_add": lambda i, v: (0, i, v),
    "scatter_add": lambda i, v: (0, spread(i, v), v),
    "scatter_add of a corner": lambda i, v: (0, spread(i, v)[1:, :5], v[1:, :5]),
    "index_put": lambda i, v: ((i - 1,), v, True),
    "index_put of one row": lambda i, v: ((i,), v[0], True),
    "scatter_reduce sum": lambda i, v: (0, spread(i, v), v, "sum"),
    "scatter_reduce mean": lambda i, v: (0, spread(i, v), v, "mean"),
    "scatter_reduce amax": lambda i, v: (0, spread(i, v), v, "amax"),
    "index_reduce amin": lambda i, v: (0, i, v, "amin"),
}
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@pytest.fixture(scope="module")
def policy():
    return prepare(nn.Identity(), None, "bf16").autocast


def whole_numbers(*shape, dtype=torch.bfloat16):
    """Their sums are exact in fp32, in any order, and soon stop growing in 16 bits."""
    return torch.randint(1, 8, shape).to(dtype).requires_grad_()


def problem(size, dtype=torch.bfloat16):
    rows, named, width = SIZES[size]
    index = torch.randint(rows, (named,))
    index[::2] = 3
    return whole_numbers(rows, width, dtype=dtype), index, whole_numbers(named, width, dtype=dtype)


def write(name, in_place, target, index, values):
    method = name.split()[0] + "_" * in_place
    return getattr(target * 1 if in_place else target, method)(*SUMS[name](index, values))


def assert_rounded_once(work, leaves, policy, ulps=0):
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    with policy():
        found = work(*leaves)
    expected, slope = work(*exact), whole_numbers(*found.shape).detach()
    ours = found, *torch.autograd.grad(found, leaves, slope.to(found.dtype))
    theirs = expected, *torch.autograd.grad(expected, exact, slope.double())
    for mine, right in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine, right.to(mine.dtype), rtol=ulps * 2**-7, atol=0)
    return found


@pytest.mark.parametrize("name", READS)
def test_the_gradient_of_a_read_is_rounded_once(name, policy):
    for size in SIZES:
        table, index, _ = problem(size, random.choice([torch.bfloat16, torch.float16]))
        found = assert_rounded_once(lambda x, i=index: READS[name](x, i), [table], policy)
        assert found.dtype is table.dtype
        found.mul_(2)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_rounded_once(name, in_place, policy):
    for size in SIZES:
        target, index, values = problem(size)
        for leaves in ([target, values], [target.float(), values], [target, values.float()]):
            found = assert_rounded_once(
                lambda t, v, i=index: write(name, in_place, t, i, v),
                leaves,
                policy,
                ulps="mean" in name or "am" in name,  # these divide
            )
            assert found.dtype is (leaves[0].dtype if in_place else torch.float32)


def test_any_subscript_has_torchs_gradient(policy):
    x = whole_numbers(4, 5, 6, 280)

    def item(size):
        some = torch.randint(-size, size, random.choice([(3,), (3,), (2, 1), ()]))
        return random.choice([some, some, slice(None), slice(1, None, 2), -1, [0, 0, 1]])

    for _ in range(120):
        items = list(map(item, x.shape))
        start = random.randrange(5)
        items[start : random.randrange(start, 5)] = [...]
        items.insert(random.randrange(4), random.choice([None, None, None, True]))
        assert_rounded_once(lambda x, items=tuple(items): x[items], [x], policy)


def peak(work, leaves, slope, context):
    def step():
        inputs = [leaf.clone() for leaf in leaves]
        with context():
            result = work(*inputs)
        result.backward(slope.to(result.dtype, copy=True))

    for leaf in leaves:
        leaf.grad = None
    return allocator_peak(step)


@pytest.mark.parametrize("size", ["many repeats", "as many as rows", "few rows"])
@pytest.mark.parametrize(
    "name",
    ["index_select", "gather", "subscript", "repeat_interleave", "index_add", "scatter_add",
     "index_put", "scatter_reduce amax"],
)  # fmt: skip
@pytest.mark.sampled
def test_bf16_takes_less_memory_than_fp32(name, size, policy):
    target, index, values = problem(size)
    if name in READS:
        work, leaves = lambda x: READS[name](x, index), [target]
    else:
        work, leaves = lambda t, v: write(name, True, t, index, v), [target, values]
    slope, wide = work(*leaves).detach(), [x.detach().float().requires_grad_() for x in leaves]
    assert peak(work, leaves, slope, policy) < 0.9 * peak(work, wide, slope, torch.enable_grad)


def message_passing(x, index):
    messages = x[index] * x.index_select(0, index.flip(0))
    total = torch.zeros_like(x).index_add_(0, index, messages)
    return total.scatter_reduce_(0, spread(index, x), messages, "mean").square().sum()


def test_second_derivatives_and_batches_of_gradients(policy):
    table, index, _ = problem("many repeats")

    def derivatives(x, context):
        with context():
            loss = message_passing(x, index)
        (batch,) = torch.autograd.grad(
            loss, x, loss.new_tensor([1, 2]), retain_graph=True, is_grads_batched=True
        )
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return batch, first, *torch.autograd.grad(first.double().square().sum(), x)

    exact = table.detach().double().requires_grad_()
    pairs = derivatives(table, policy), derivatives(exact, torch.enable_grad)
    assert max(map(relative_error, *pairs)) < 0.02


@pytest.mark.parametrize("how", ["torch.func", pytest.param("compile", marks=pytest.mark.slow)])
def test_transforms_sum_in_fp32_too(how):
    table, index, _ = problem("many repeats")
    exact = table.detach().double().requires_grad_()
    message_passing(exact, index).backward()
    model = Calls(lambda _, x: message_passing(x, index))
    prepare(model, None, "bf16")
    if how == "compile":
        torch.compile(model, backend="aot_eager", fullgraph=True)(table).backward()
    found = table.grad if how == "compile" else torch.func.grad(model)(table)
    assert relative_error(found, exact.grad) < 0.02


def test_a_region_holds_one_total_however_many_experts_add_to_it():
    def experts(m, x):
        total = torch.zeros_like(x := m.layer(x))
        for rows in routes:
            total.index_add_(0, rows, x[rows].relu())
        return total * x

    routes, x = torch.randint(2048, (8, 300)), torch.randn(2048, 16)
    model, found = Calls(experts, layer=nn.Linear(16, 16)), []
    for each, memory in ((copy.deepcopy(model), None), (model, "min")):
        run = with_sgd(each, "bf16", memory=memory)
        with Alive() as alive:
            loss = each(x).sum()
        held = alive.now()
        run.backward(loss)
        found.append(gradients(each))
    assert_same(*found)
    assert held < 1.5 * 2 * x.numel()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda t, i, v: t.index_add_(0, i + 4399, v),
        lambda t, i, v: t.index_add_(0, i - 4399, v),
        lambda t, i, v: t.index_add_(0, i[1:], v),
        lambda t, i, v: t.index_add_(2, i, v),
        lambda t, i, v: t.index_put_((i - 8800,), v, accumulate=True),
        lambda t, i, v: t.view(2, -1, 8).index_put_((i * 0, i), v, accumulate=True),
        lambda t, i, v: t.scatter_add_(0, spread(i, v), v[:, :4]),
        lambda t, i, v: t.scatter_reduce_(0, spread(i, v), v, "median"),
        lambda t, i, v: t.requires_grad_().index_add_(0, i, v),
    ],
)
def test_a_wrong_call_is_refused_and_changes_nothing(wrong, policy):
    before, index, values = problem("few rows")
    target = before.detach().clone()
    with policy(), pytest.raises((RuntimeError, IndexError)):
        wrong(target, index, values)
    assert torch.equal(target, before)


def test_a_sum_in_place_counts_as_an_edit(policy):
    target, index, values = problem("many repeats")
    saved = target.exp()
    with policy(), torch.no_grad(), Alive():
        saved.index_add_(0, index, values)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        saved.sum().backward()
    with torch.inference_mode(), policy():
        assert target.clone().index_add_(0, index, values)[3].min() > 2200
