"""A rule that the package has never seen runs everywhere, from one definition."""

import copy
import importlib.util
from dataclasses import dataclass

import pytest
import torch
from support import assert_same, prepare, relative_error
from torch import nn

from halfstep.kernels.rules import Codec, Moment, Rule, sqrt, trace, where
from halfstep.optim.optimizers import Fused


@dataclass(frozen=True)
class LionRule(Rule):
    """Chen et al. (2023)."""

    lr: float
    betas: tuple[float, float]
    weight_decay: float

    moments = (Moment("exp_avg", Codec.MEAN),)

    def update(self, weight, grad, moments, step):
        (mean,), (beta1, beta2) = moments, self.betas
        blend = mean * beta1 + grad * (1 - beta1)
        sign = where(blend > 0, 1, where(blend < 0, -1, 0))
        weight = weight * (1 - self.lr * self.weight_decay) - sign * self.lr
        return weight, [mean * beta2 + grad * (1 - beta2)]


class Lion(Fused):
    rule = LionRule

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1, state="exact"):
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, defaults, state=state)


BACK_ENDS = ["reference", "numba", *["triton"] * bool(importlib.util.find_spec("triton"))]
STEPS = 4


def problem():
    """Gradients that 16 bits hold exactly, so that only the update is compared."""
    generator = torch.Generator().manual_seed(0)
    weight, *grads = torch.randn(1 + STEPS, 67, 63, generator=generator).bfloat16().float()
    return weight, [grad.half().float() for grad in grads]


def lion_in_fp64(weight, grads):
    weight, mean = weight.double(), 0
    for grad in grads:
        weight = weight - 1e-3 * ((0.9 * mean + 0.1 * grad.double()).sign() + 0.1 * weight)
        mean = 0.99 * mean + 0.01 * grad.double()
    return weight


def trained(kind, back_end, precision, state, monkeypatch):
    monkeypatch.setenv("HALFSTEP_KERNELS", back_end)
    device = "cuda" if back_end == "triton" and torch.cuda.is_available() else "cpu"
    weight, grads = problem()
    model = nn.ParameterList([weight.to(device)])
    optimizer = kind(model.parameters())
    run = prepare(model, optimizer, precision, state=state)
    for grad in grads:
        run.backward((model[0] * grad.to(device)).sum())
        assert run.step().applied
    assert run.report().kernels == ((kind.__name__, back_end),)
    return run.export()["0"].cpu(), run.state_dict()["optimizers"][0]["state"]["state"][0]


@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.sampled
def test_lion_runs_on_every_back_end(precision, state, monkeypatch):
    results = [trained(Lion, each, precision, state, monkeypatch) for each in BACK_ENDS]
    assert_same(results[1:], results[:-1])
    (found, entry), (start, grads) = results[0], problem()
    assert ("exp_avg_codes" if state == "compact" else "exp_avg") in entry
    # A rounded moment flips the few signs that are nearly zero.
    limit = 0.1 if state == "compact" else 1e-3
    assert relative_error(found - start, lion_in_fp64(start, grads) - start) < limit


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_lion_steps_alone_and_resumes(state):
    weight, grads = problem()
    first = nn.Parameter(weight.bfloat16())
    optimizers = [Lion([first], state=state)]
    for step, grad in enumerate(grads):
        if step == 2:
            optimizers.append(Lion([nn.Parameter(first.detach().clone())], state=state))
            optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
        for optimizer in optimizers:
            optimizer.param_groups[0]["params"][0].grad = grad.bfloat16()
            optimizer.step()
    assert_same(optimizers[1].state_dict(), optimizers[0].state_dict())
    assert not torch.equal(first, weight.bfloat16())


@dataclass(frozen=True)
class OddRule(Rule):
    """It uses what Adam, SGD and Lion do not, and zeros do not leave its moments at zero."""

    lr: float

    moments = (Moment("slow", Codec.MEAN), Moment("size", Codec.SQUARE))

    def update(self, weight, grad, moments, step):
        slow, size = 1 - moments[0] * 0.5 + grad, moments[1] / 3 + grad * grad + 0.25
        direction = where(step > 2, 2 / sqrt(size + weight * weight), -slow)
        return weight - direction * (self.lr / sqrt(step)), [slow, size]


class Odd(Fused):
    rule = OddRule

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_every_operation_of_a_rule_gives_the_same_bits_everywhere(state, monkeypatch):
    results = [trained(Odd, each, "bf16", state, monkeypatch) for each in BACK_ENDS]
    assert_same(results[1:], results[:-1])
    start, grads = problem()
    weight, slow, size = start.double(), 0, 0
    for step, grad in enumerate(grads, 1):
        slow, size = 1 - slow / 2 + grad, size / 3 + grad**2 + 0.25
        weight = weight - 0.01 / step**0.5 * (2 / (size + weight**2).sqrt() if step > 2 else -slow)
    assert relative_error(results[0][0] - start, weight - start) < (state == "compact") / 20 + 1e-4


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (lambda self, w, g, m, step: (w if g > 0 else g, []), "cannot branch"),
        (lambda self, w, g, m, step: (where(g == 0, w, g), []), "cannot branch"),
        (lambda self, w, g, m, step: (2**w, []), "only to the power of `step`"),
        (lambda self, w, g, m, step: (w, [g]), "must return its 0 moments"),
    ],
)
def test_a_rule_that_no_back_end_could_follow_is_refused(update, words):
    with pytest.raises(TypeError, match=words):
        trace(type("Faulty", (Rule,), {"update": update})())


def test_what_only_an_optimizers_own_code_could_step_is_refused():
    weight = nn.Parameter(torch.ones(3, dtype=torch.float64))
    weight.grad = torch.ones_like(weight)
    with pytest.raises(ValueError, match="only the fused update"):
        Lion([weight]).step()


def test_a_comparison_counts_as_one_or_zero(kernels):
    @dataclass(frozen=True)
    class Counts(Rule):
        def update(self, weight, grad, moments, step):
            return weight - ((grad > 0) + (grad > -9)) * (grad < 2), []

    class Counting(Fused):
        rule = Counts

    weight = nn.Parameter(torch.zeros(3))
    weight.grad = torch.tensor([-1.0, 1.0, 3.0])
    Counting([weight], {}).step()
    assert weight.tolist() == [-1, -2, 0]


def test_a_mean_is_packed_only_beside_a_square_that_scales_with_it():
    @dataclass(frozen=True)
    class Pair(Rule):
        normalises: bool
        moments = (Moment("mean", Codec.MEAN), Moment("square", Codec.SQUARE))

        def update(self, weight, grad, moments, step):
            square = moments[1] * 0.99 + grad * grad * 0.01
            mean = moments[0] * 0.9 + (grad / sqrt(square) if self.normalises else grad)
            return weight - mean, [mean, square]

    assert Pair(False).why_not_compact() is None
    assert "does not scale" in Pair(True).why_not_compact()
