"""Loops that update a 16-bit tensor so often that its roundings add up."""

import copy

import pytest
import torch
from support import Calls, gradients, relative_error, true_gradients, with_sgd
from torch import nn

UPDATES = {
    "sum": (600, lambda state, term, gate: state + term.abs()),
    "sum in place": (600, lambda state, term, gate: state.add_(term.abs())),
    "leak": (600, lambda state, term, gate: 0.999 * state + 0.001 * term),
    "gate": (80, lambda state, term, gate: (state - term) * (gate + 6).sigmoid() + term),
    "viewed gate": (
        80,
        lambda state, term, gate: (
            ((state - term) * (gate + 6).sigmoid() + term).clamp(-9, 9).view(state.shape).clone()
        ),
    ),
    "lerp": (200, lambda state, term, gate: state.lerp(term, (gate - 7).exp().to(state.dtype))),
}


def looping(update, first=torch.positive):
    def forward(model, xs):
        state = first(model.layer(xs[0])[..., :16].clone())
        for x in xs:
            state = update(state, *model.layer(x).chunk(2, -1))
        return state

    return Calls(forward, layer=nn.Linear(8, 32))


def error_of(model, steps, precision="bf16", batch=(2, 2)):
    """By default the state has three dimensions, so no rule takes it for one."""
    xs = torch.rand(steps, *batch, 8).bfloat16().float()
    exact = copy.deepcopy(model.bfloat16().float()).double()
    exact(xs.double()).square().mean().backward()
    run = with_sgd(model, precision)
    return relative_error(true_gradients(run, model, model(xs).square().mean()), gradients(exact))


@pytest.mark.parametrize(("steps", "update"), UPDATES.values(), ids=UPDATES)
def test_a_long_loop_is_wrong_and_says_so(steps, update):
    with pytest.warns(UserWarning, match="16-bit rounding: a loop updates a bf16 tensor"):
        assert error_of(looping(update), steps) > 0.03


@pytest.mark.parametrize(("steps", "update"), UPDATES.values(), ids=UPDATES)
def test_the_cure_makes_it_right_and_quiet(steps, update):
    model = looping(update, lambda first: first.to(torch.promote_types(first.dtype, torch.float32)))
    assert error_of(model, steps) < 0.01


@pytest.mark.parametrize("batch", [(4,), (1, 4), (4, 1), (1, 4, 1)])
def test_a_small_gated_state_needs_no_cure(batch):
    assert error_of(looping(UPDATES["gate"][1]), 80, batch=batch) < 0.01


def test_fp16_allows_a_longer_loop():
    assert error_of(looping(UPDATES["sum"][1]), 300, "fp16") < 0.01


@pytest.mark.parametrize(
    ("steps", "choose"),
    [(200, lambda mask, new, old: mask * new + ~mask * old), (600, torch.where)],
)
def test_a_padding_mask_rounds_nothing(steps, choose):
    mask = torch.tensor([[True], [False]])
    assert error_of(looping(lambda state, term, gate: choose(mask, term, state)), steps) < 0.01


def test_a_loop_that_grows_later_warns_once():
    run = with_sgd(model := looping(UPDATES["sum"][1]), "bf16")
    with pytest.warns(UserWarning, match="a loop updates") as caught:
        for steps in (3, 3, 3, *[300] * 5):
            run.backward(model(torch.rand(steps, 8)).sum())
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["Llama", "Olmo2"])
def test_the_residual_stream_of_a_deep_transformer_is_no_such_loop(name):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = getattr(transformers, f"{name}Config")(num_hidden_layers=100, **sizes, **heads, **ids)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(32, (1, 4))
    run = with_sgd(model, "bf16")
    run.backward(model(tokens, labels=tokens).loss)  # a warning is an error
    assert run.step().applied
