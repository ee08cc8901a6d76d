"""Quantised weights keep their bits: peft on bitsandbytes, and layers that pack their own."""

import copy

import pytest
import torch
from integrations.small_models import bits, qlora
from language import loss_on, texts
from support import Calls, assert_same, prepare, relative_error
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::bitsandbytes")


def base_of(state):
    return bits(state, lambda key: "base_layer" in key and "bias" not in key)


def step(run, model):
    run.backward(loss_on(model, texts(2)))
    assert run.step().applied


@pytest.mark.parametrize(
    ("storage", "precision", "memory"),
    [
        ("uint8", "bf16", "min"),
        ("float32", "bf16", None),
        ("float32", "fp16", None),
        ("bfloat16", "fp32", None),
        ("bfloat16", "bf16", None),
        ("float16", "bf16-mixed", None),
        ("8-bit", "bf16", None),
        ("8-bit", "fp16-mixed", "min"),
    ],
)
def test_qlora_learns_as_stock_and_resumes(storage, precision, memory, tmp_path):
    stock, optimizer = qlora(tmp_path, storage)
    codes = base_of(stock.state_dict())
    for _ in range(2):
        loss_on(stock, texts(2)).backward()
        optimizer.step()
        optimizer.zero_grad()

    model, optimizer = qlora(tmp_path, storage)
    run = prepare(model, optimizer, precision, memory=memory)
    assert base_of(copy.deepcopy(model.model).state_dict(prefix="base_model.model.")) == codes
    step(run, model)
    run.save(tmp_path / "run.pt")
    step(run, model)
    end = run.export()
    learnt = [{k: v for k, v in s.items() if "lora_B" in k} for s in (end, stock.state_dict())]
    assert relative_error(*learnt) < (1e-5 if precision == "fp32" else 0.06)

    fresh = qlora(tmp_path, storage)
    for again, its_model in ((run, model), (prepare(*fresh, precision), fresh[0])):
        again.load(tmp_path / "run.pt")
        step(again, its_model)
        assert bits(again.export()) == bits(end)
    assert base_of(end) == base_of(run.detach()[0].state_dict()) == codes


@pytest.mark.parametrize("storage", ["float32", "8-bit"])
def test_the_file_of_another_base_is_refused(storage, tmp_path):
    model, optimizer = qlora(tmp_path, storage, factor=2.0)  # the same codes, with other scales
    step(run := prepare(model, optimizer), model)
    run.save(tmp_path / "run.pt")
    model, optimizer = qlora(tmp_path, storage)
    run = prepare(model, optimizer)
    before = bits(run.export())
    with pytest.raises(ValueError, match=r"another quantised model.*q_proj.*same weights"):
        run.load(tmp_path / "run.pt")
    assert bits(run.export()) == before
    assert not optimizer.state


def test_a_bias_that_the_layer_keeps_in_fp32_is_not_rounded(tmp_path):
    model, optimizer = qlora(tmp_path, "uint8", bias="all")
    bias = model.model.model.layers[0].self_attn.q_proj.base_layer.bias
    before = bias.data.normal_().clone()
    prepare(model, optimizer)
    loss_on(model, texts(2))
    assert bias.requires_grad and torch.equal(bias, before)


def packed(codes, dtype, as_buffer=False):
    """A layer whose bytes are stored as `dtype`, and then one that is trained."""

    def forward(layer, x):
        return x @ (layer.codes.view(torch.int8) * layer.steps).T

    layer = Calls(forward)
    layer.steps = nn.Parameter(torch.rand(16, 1) / 100, False)
    stored = codes.to(torch.uint8).view(dtype)
    if as_buffer:
        layer.register_buffer("codes", stored)
    else:
        layer.codes = nn.Parameter(stored, False)
    model = nn.Sequential(layer, nn.Linear(16, 1))
    return model, torch.optim.SGD(model[1].parameters(), 0.1)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "as_buffer"),
    [
        (torch.float32, 0, 256, False),
        (torch.float32, 0, 120, False),  # no NaN
        (torch.float32, 0, 16, False),  # all tiny
        (torch.bfloat16, 0, 256, False),
        (torch.float16, 0, 256, False),
        (torch.int8, 0, 256, False),
        (torch.int32, 0, 256, True),
        (torch.float8_e4m3fn, 0, 120, False),
        (torch.float8_e4m3fn, 0, 120, True),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_packed_codes_and_their_scales_are_kept(dtype, low, high, as_buffer, precision):
    model, optimizer = packed(torch.randint(low, high, (16, 64)), dtype, as_buffer)
    before, x = bits(model[0].state_dict(prefix="0.")), torch.randn(4, 64)
    run = prepare(model, optimizer, precision)
    run.backward(model(x).mean())
    assert run.step().applied
    saved = run.state_dict()
    run.load_state_dict(saved)
    copied = copy.deepcopy(model).state_dict()
    for state in (saved["models"][0], copied, run.export(), run.detach()[0].state_dict()):
        assert bits(state, lambda key: key.startswith("0.")) == before


def test_other_frozen_weights_are_still_stored_in_16_bits():
    mask = torch.full((4, 4), -torch.inf).triu(1)
    model = Calls(None, mask=mask, zeros=torch.zeros(4), norm=nn.BatchNorm1d(4), w=torch.randn(4))
    model.register_buffer("positions", torch.arange(4))
    prepare(model.requires_grad_(False))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_codes_are_not_loaded_into_a_weight_that_has_been_cast():
    saved = prepare(*packed(torch.randint(256, (16, 64)), torch.float32)).state_dict()
    run = prepare(*packed(torch.zeros(16, 64), torch.float32))
    before = run.export()
    with pytest.raises(ValueError, match=r"'0\.codes' holds packed codes.*before halfstep"):
        run.load_state_dict(saved)
    assert_same(run.export(), before)
