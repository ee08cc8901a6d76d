"""A repeated entry's gradient is an fp32 sum, also if it was read where the policy does not apply.

All terms are whole numbers, so the right sum is the fp64 one, rounded once.
"""

import pytest
import torch
import torch.nn.functional as F
from support import Calls, gradients, relative_error, true_gradients, with_sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

INDEX = torch.randint(3, (3000,), generator=torch.Generator().manual_seed(0))
BAGS = torch.arange(0, 3001, 2)
READS = {
    "subscript": lambda w: w[INDEX - len(w)],
    "columns": lambda w: w[:, INDEX],
    "two indices apart": lambda w: w.view(2, -1, 5)[INDEX % 2, :, INDEX],
    "a mask and an index": lambda w: w[torch.arange(len(w)) == 1, INDEX],
    "of an activation": lambda w: (2 * w)[INDEX],
    "index_select": lambda w: w.view(2, -1, 5).index_select(-2, INDEX),
    "gather": lambda w: w.gather(-1, INDEX.view(2, -1)),
    "take": lambda w: w.t().take(INDEX),
    "embedding": lambda w: F.embedding(INDEX, w),
    "embedding with padding": lambda w: F.embedding(INDEX, w, padding_idx=0),
    "bags": lambda w: F.embedding_bag(INDEX, w, BAGS[:-1], mode="sum", padding_idx=1),
    "bags with an end": lambda w: F.embedding_bag(INDEX, w, BAGS, include_last_offset=True),
    "weighted bags": lambda w: F.embedding_bag(
        INDEX, w, BAGS[:-1], mode="sum", per_sample_weights=(INDEX + 1).to(w.dtype)
    ),
    "the largest of bags": lambda w: F.embedding_bag(
        INDEX, w, BAGS.repeat_interleave(2), mode="max", include_last_offset=True
    ),
    "unfold": lambda w: w.flatten().unfold(0, 700, 1),
    "as_strided": lambda w: w.as_strided((700, 700), (1, 1)),
    "a corner as_strided": lambda w: F.pad(w, (0, 0, 0, 90_000)).as_strided((600, 600), (1, 1)),
    "unfold_copy": lambda w: torch.unfold_copy(w.flatten(), 0, 700, 1),
    "as_strided_copy": lambda w: torch.as_strided_copy(w, (700, 700), (1, 1)),
    "F.unfold": lambda w: F.unfold(w.view(1, 1, 50, 30), 25, padding=24),
    "replicate padding": lambda w: F.pad(w[:4], (3000, 0), mode="replicate"),
    "grid_sample": lambda w: F.grid_sample(
        w[None, None, :3], w.new_zeros(1, 50, 60, 2), align_corners=True
    ),
    "a norm's bias": lambda w: F.layer_norm(w.detach()[INDEX], [5], w.detach()[0], w[1]),
}


def table(dtype=torch.float32):
    return torch.randint(100, (300, 5), generator=torch.Generator().manual_seed(1)).to(dtype)


def loss_of(values):
    terms = torch.randint(1, 4, values.shape, generator=torch.Generator().manual_seed(2))
    return (values.double() * terms).sum() / 64


def exact(read):
    weight = table(torch.float64).requires_grad_()
    return torch.autograd.grad(loss_of(read(weight)), weight)[0]


def gradient(run, weight, loss, **options):
    run.backward(loss, **options)
    run.unscale()
    return weight.grad.double()


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_loss_that_reads_a_weight(precision, read):
    model = Calls(None, w=table())
    run = with_sgd(model, precision)
    expected = exact(read).to(model.w.dtype).double()
    assert torch.equal(gradient(run, model.w, loss_of(read(model.w))), expected)


def test_torch_alone_gets_these_sums_wrong():
    weight, wrong = table(torch.bfloat16).requires_grad_(), 0
    for read in READS.values():
        (found,) = torch.autograd.grad(loss_of(read(weight)), weight)
        wrong += not torch.equal(found, exact(read).bfloat16())
    assert wrong > len(READS) / 2


def rows(weight, index):
    return weight[index]


class Again(torch.autograd.Function):
    """A checkpoint as models write it."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, weight):
        ctx.weight = weight
        return rows(weight, INDEX)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        with torch.enable_grad():
            weight = ctx.weight.detach().requires_grad_()
            return torch.autograd.grad(rows(weight, INDEX), weight, grad)


def by_operator(weight):
    return torch.ops.aten.index.Tensor(weight, [INDEX])


def in_parts(weight):
    """So many reads of one tensor that their gradients are added in fp32 as well."""
    shared = weight * 1
    return torch.cat([torch.ops.aten.index.Tensor(shared, [part]) for part in INDEX.chunk(10)])


UNSEEN = {
    "TorchScript": lambda w: torch.jit.script(rows)(w, INDEX),
    "an operator": by_operator,
    "a checkpoint of the model's own": Again.apply,
    "a reentrant checkpoint": lambda w: checkpoint(by_operator, w, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("memory", [None, "min"])
@pytest.mark.parametrize("read", UNSEEN.values(), ids=UNSEEN)
def test_code_in_the_model_that_the_policy_does_not_see(read, memory):
    model = Calls(lambda m: read(m.w), w=table())
    run = with_sgd(model, "bf16", memory=memory)
    expected = exact(lambda w: w[INDEX]).bfloat16().double()
    assert torch.equal(gradient(run, model.w, loss_of(model())), expected)


@pytest.mark.parametrize("wrap", [in_parts, lambda w: checkpoint(in_parts, w, use_reentrant=True)])
def test_many_reads_of_one_tensor(wrap):
    model = Calls(lambda m: wrap(m.w), w=table())
    found = gradient(with_sgd(model, "bf16"), model.w, loss_of(model()))
    torch.testing.assert_close(found, exact(lambda w: w[INDEX]), rtol=2**-7, atol=0)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "read",
    [
        *map(READS.get, ("subscript", "embedding", "unfold", "replicate padding")),
        lambda w: F.layer_norm(w[:9] / 64, [5], w[0] / 64, w[1] / 64),
    ],
)
def test_second_derivatives(read):
    def penalty(weight):
        return read(weight).double().square().sum() / 2**12

    model, wide = Calls(None, w=table()), table(torch.float64).requires_grad_()
    run = with_sgd(model, "bf16")
    run.backward(penalty(model.w), create_graph=True)
    (slope,) = torch.autograd.grad(penalty(wide), wide, create_graph=True)
    assert relative_error(model.w.grad, slope) < 2**-6
    second, model.w.grad = model.w.grad.double().square().sum(), None
    slope.square().sum().backward()
    assert relative_error(gradient(run, model.w, second), wide.grad) < 2**-5


def test_a_hook_on_the_node_gets_the_right_sum_and_keeps_its_effect():
    model = Calls(None, w=table())
    run, values = with_sgd(model, "bf16"), model.w[INDEX]
    values.grad_fn.register_hook(lambda grads, _: (-grads[0],))
    expected = -exact(lambda w: w[INDEX]).bfloat16().double()
    assert torch.equal(gradient(run, model.w, loss_of(values)), expected)


def test_a_sparse_gather_in_the_model():
    model = Calls(lambda m: m.w.gather(0, INDEX[:, None], sparse_grad=True), w=table())
    found = gradient(with_sgd(model, "bf16"), model.w, loss_of(model())).to_dense()
    assert torch.equal(found, exact(lambda w: w.gather(0, INDEX[:, None])))


@pytest.mark.parametrize("memory", [None, "min"])
def test_an_exported_model(memory):
    def make():
        torch.manual_seed(0)
        layers = nn.Embedding(3, 8), nn.LayerNorm(8), nn.Tanh(), nn.LayerNorm(8)
        return torch.export.export(nn.Sequential(*layers), (INDEX,)).module()

    model, stock = make(), make()
    loss_of(stock(INDEX)).backward()
    with pytest.warns(UserWarning, match="graph from torch.export"):
        run = with_sgd(model, "bf16", memory=memory)
    found = true_gradients(run, model, loss_of(model(INDEX)))
    assert all(relative_error(found[k], g) < 0.05 for k, g in gradients(stock).items())


def test_in_a_checkpoint_that_gives_its_index_only_once_there_is_a_warning():
    model = Calls(lambda m, read: checkpoint(read, m.w, use_reentrant=False), w=table())
    run = with_sgd(model, "bf16")
    run.backward(loss_of(model(lambda w: w[w > 50])))
    with pytest.warns(UserWarning, match="IndexBackward0.*summed in 16 bits"):
        run.backward(loss_of(model(by_operator)))


def test_a_hook_that_gives_each_tensor_once_is_asked_once():
    model, stack = Calls(None, w=table()), []
    run = with_sgd(model, "bf16")
    with torch.autograd.graph.saved_tensors_hooks(stack.append, lambda _: stack.pop()):
        values = model.w[torch.arange(3)]
    with pytest.warns(UserWarning, match="under saved-tensor hooks"):
        found = gradient(run, model.w, loss_of(values))
    assert torch.equal(found, exact(lambda w: w[:3]))
