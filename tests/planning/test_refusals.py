"""What a plan says when it has no values, or cannot go on."""

import pytest
import torch
from support import Calls
from torch import nn

import halfstep

INPUTS = torch.ones(64, 32)


@torch.library.custom_op("plan_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def around(function):
    inner = Calls(lambda m, x: function(x * m.w), w=torch.ones(32))
    model = nn.Sequential(nn.Linear(32, 32), nn.Sequential(inner))
    return model, lambda: model(INPUTS).float().sum()


def pack(steps, lengths):
    return nn.utils.rnn.pack_padded_sequence(steps, lengths, enforce_sorted=False)


def catching(x):
    try:
        return x * x.max().item()
    except Exception:
        return x


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (lambda x: x if x.sum() > 0 else -x, "_local_scalar_dense"),
        (catching, "_local_scalar_dense"),
        (lambda x: x * len(x.tolist()), "tolist"),
        (lambda x: x + torch.from_numpy(x.detach().cpu().numpy()), "numpy"),
        (lambda x: x.repeat_interleave(x[:, 0].long(), 0), "repeat_interleave"),
        (lambda x: pack(x, x.argmax(0).cpu() + 1).data, "_pack_padded_sequence"),
        (lambda x: x + twice(x.detach()), "plan_tests.twice"),
    ],
)
def test_the_error_names_the_module_and_the_operation(function, operation, device):
    model, closure = around(function)
    weights = list(model.parameters())
    expected = rf"the module '1\.0' \(Calls\).* calls \S*{operation}\S*, at \S*test_refusals\.py"
    with pytest.raises(RuntimeError, match=expected):
        halfstep.plan(model, closure, precision="fp32", memory="min", device=device)
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert "forward" not in vars(model) and type(INPUTS.sum().item()) is float


def test_the_cure_for_a_long_causal_mask_works():
    def plan(**hint):
        return halfstep.plan(model, lambda: model(steps, mask, **hint).sum(), precision="fp32")

    layer, steps = nn.TransformerEncoderLayer(8, 2, 16), torch.ones(300, 1, 8)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    mask = nn.Transformer.generate_square_subsequent_mask(300)
    with pytest.raises(RuntimeError, match="Pass is_causal"):
        plan()
    assert plan(is_causal=True).bytes.activations > steps.nbytes


def test_the_models_own_error_says_where_the_plan_was():
    model, closure = around(lambda x: x @ x)
    with pytest.raises(RuntimeError) as caught:
        halfstep.plan(model, closure)
    assert "the module '1.0'" in caught.value.__notes__[0]


def test_values_that_follow_from_the_inputs_are_known():
    lengths = torch.tensor([3, 40])
    plan = halfstep.plan(*around(lambda x: x[: int(lengths.max())].exp()), precision="fp32")
    more = halfstep.plan(*around(lambda x: x[: int(lengths.sum())].exp()), precision="fp32")
    assert more.bytes.activations - plan.bytes.activations == 3 * 32 * 4
    assert not plan.assumptions


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x[x > 0], "selects every element"),
        (lambda x: x[x.topk(2).indices[:, 0] == 0], "equally often"),
        (lambda x: x if torch.rand(()) < 0.5 else -x, "one draw"),
    ],
)
def test_a_shape_that_depends_on_values_gets_a_stated_assumption(function, words):
    plan = halfstep.plan(*around(function))
    assert any(words in each for each in plan.assumptions) and "Assumptions" in str(plan)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"precison": "bf16"}, TypeError, "precision"),
        ({"precision": "bf17"}, ValueError, "bf17"),
        ({"micro_batches": 0}, ValueError, "micro_batches"),
        ({"device": "mps"}, ValueError, "'cpu' or 'cuda'"),
        ({"device": "gpu"}, ValueError, "'cpu' or 'cuda'"),
        ({"device": 1.5}, TypeError, "device must be"),
        ({"offload": "cpu"}, (ValueError, RuntimeError), "on the CPU|torch 2.13"),
        ({"offload": 3}, TypeError, "offload must be"),
        ({"closure": torch.ones(())}, TypeError, "is a closure"),
        ({"closure": lambda: 1.0}, TypeError, "must return the loss"),
        ({"closure": lambda: torch.ones(())}, RuntimeError, "does not require grad"),
        ({"model": nn.LazyLinear(3), "optimizer": None}, TypeError, "lazy"),
    ],
)
def test_bad_input(options, error, words):
    model, closure = around(torch.sin)
    given = {"model": model, "closure": closure, "optimizer": torch.optim.SGD(model.parameters())}
    with pytest.raises(error, match=words):
        halfstep.plan(**given | options)
