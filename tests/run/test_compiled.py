"""torch.compile, before or after `prepare`: whole graphs, right gradients, compiled once."""

import copy
from collections import OrderedDict, UserDict

import pytest
import torch
import torch.nn.functional as F
from problem import Net, joined_loss
from support import (
    COMPILES,
    Calls,
    assert_learns_like_fp32,
    assert_same,
    gradients,
    loss_of,
    mlp,
    relative_error,
    tolerance,
    true_gradients,
    with_sgd,
)
from torch import nn

import halfstep

pytestmark = COMPILES


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu")  # a rounding could flip a ReLU
    return nn.Sequential(nn.Linear(8, 16), layer, nn.Linear(16, 4))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    )


def text_loss(model, seed):
    tokens = torch.randint(50, (2, 8), generator=torch.Generator().manual_seed(seed))
    return model(input_ids=tokens, labels=tokens).loss


@pytest.mark.parametrize(
    ("make", "loss", "precision", "arithmetic", "memory", "compile_first"),
    [
        (lambda: mlp(norm=True), loss_of, "fp16", "wide", None, False),
        (lambda: mlp(norm=True), loss_of, "bf16-mixed", "native", "min", True),
        (encoder, loss_of, "bf16", "native", "min", False),
        (Net, joined_loss, "fp32", "native", "min", True),
        (llama, text_loss, "bf16", "wide", None, False),
    ],
    indirect=["arithmetic"],
)
def test_one_whole_graph(make, loss, precision, arithmetic, memory, compile_first, backend):
    model = make()
    if compile_first:
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        run = with_sgd(compiled, precision, memory=memory)
    else:
        run = with_sgd(model, precision, memory=memory)
        compiled = torch.compile(model, backend=backend, fullgraph=True)
    for seed in range(3):
        plain = copy.deepcopy(model)
        loss(plain, seed).backward()
        value = loss(compiled, seed)
        assert value.dtype is torch.float32
        run.backward(value)
        run.unscale()
        assert relative_error(gradients(model), gradients(plain)) < tolerance(precision)
        assert run.step().applied
    assert backend.frame_count == 1
    assert run.export().keys() == plain.state_dict().keys()


class Entries(dict):
    """A model's own kind of output."""


UNTRACED = pytest.mark.xfail(
    torch.__version__ < "2.12", reason="it cannot trace `copy`", strict=True
)


@pytest.mark.parametrize(
    "kind", [OrderedDict, pytest.param(Entries, marks=UNTRACED), "CausalLMOutput"]
)
def test_widening_an_output_keeps_its_other_entries(kind):
    if isinstance(kind, str):
        kind = getattr(pytest.importorskip("transformers.modeling_outputs"), kind)
    model = Calls(lambda m, x: kind(loss=x.sum(), logits=m.layer(x)), layer=nn.Linear(2, 2))
    with_sgd(model, "bf16")
    found = torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2))
    assert type(found) is kind and list(found) == ["loss", "logits"]
    assert found["loss"] == 2 and found["logits"].dtype is torch.float32


@pytest.mark.parametrize("memory", [None, "min"])
def test_the_compiled_policy_is_the_eager_one(memory, backend):
    def block(module, x):  # autocast alone would leave the softmax in 16 bits
        return module.second(module.first(x).softmax(-1).log())

    inner = Calls(block, first=nn.Linear(8, 16), second=nn.Linear(16, 16))
    model = nn.Sequential(inner, nn.Linear(16, 4))
    run = with_sgd(model, halfstep.Policy("bf16", "bf16", modules={"1": "fp32"}), memory=memory)
    expected = true_gradients(run, model, loss_of(model))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_same(true_gradients(run, model, loss_of(compiled)), expected)


def test_it_compiles_where_torch_knows_a_second_kind_of_device(backend, monkeypatch):
    model = mlp()
    with monkeypatch.context() as patch:  # as on a CUDA build, with or without a GPU
        patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        run = with_sgd(model, "bf16")
    expected = true_gradients(run, model, loss_of(model))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    found = true_gradients(run, model, loss_of(compiled))
    assert relative_error(found, expected) < tolerance("bf16")


def test_a_skipped_step_restores_statistics(backend):
    model = mlp(norm=True)
    run = with_sgd(model, "bf16")
    compiled, before = torch.compile(model, backend=backend, fullgraph=True), run.export()
    run.backward(loss_of(compiled) * torch.inf)
    assert not run.step().applied
    assert_same(run.export(), before)


def test_a_graph_break_of_the_users_own(backend):
    class Broken(Net):
        def forward(self, x):
            x = self.blocks[0](self.stem(x))
            torch._dynamo.graph_break()
            return self.head(self.blocks[1](x))

    model = Broken()
    run = with_sgd(model, "bf16")
    expected = true_gradients(run, model, joined_loss(model, 0))
    compiled, counts = torch.compile(model, backend=backend), []
    for _ in range(2):
        found = true_gradients(run, model, joined_loss(compiled, 0))
        assert relative_error(found, expected) < 1e-2
        counts.append(backend.frame_count)
    assert 0 < counts[0] == counts[1]


def kept_for_backward(model):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(torch.randn(2048, 8))
    return sum(sizes.values())


def flat():
    return nn.Sequential(*(each for _ in range(18) for each in (nn.Linear(8, 8), nn.Tanh())))


@pytest.mark.parametrize("make", [Net, flat])
def test_memory_min_still_saves(make, backend):
    sizes = []
    for memory in (None, "min"):
        model = make()
        with_sgd(model, "fp32", memory=memory)
        sizes.append(kept_for_backward(torch.compile(model, backend=backend, fullgraph=True)))
    assert 0 < sizes[1] < 0.45 * sizes[0]


def test_a_regions_side_effects_happen_once_and_break_no_graph(backend):
    def block(module, x, cache):
        cache.append(module.first(x).tanh())
        return module.second(cache[-1])

    def forward(model, x):
        cache = []
        for layer in model.layers:
            x = layer(x, cache)
        return x + sum(cache), len(cache)

    layers = [Calls(block, first=nn.Linear(8, 8), second=nn.Linear(8, 8)) for _ in range(2)]
    model, x = Calls(forward, layers=nn.ModuleList(layers)), torch.randn(4, 8)
    run = with_sgd(model, "fp32", memory="min")
    expected = true_gradients(run, model, model(x)[0].square().sum())
    out, count = torch.compile(model, backend=backend, fullgraph=True)(x)
    assert count == 2
    assert relative_error(true_gradients(run, model, out.square().sum()), expected) < 1e-6


def test_blocks_compiled_one_by_one(backend):
    model = Net()
    model.blocks[0].register_forward_hook(lambda module, inputs, output: output * 2)
    run = with_sgd(model, "bf16", memory="min")
    expected = true_gradients(run, model, joined_loss(model, 0))
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    assert relative_error(true_gradients(run, model, joined_loss(model, 0)), expected) < 1e-2
    assert 0 < backend.frame_count <= len(model.blocks)


def test_a_compiled_part_of_a_region_is_not_uncompiled_in_silence(backend):
    model = Net()
    model.blocks[0].up.compile(backend=backend)
    run = with_sgd(model, "bf16", memory="min")
    with pytest.warns(UserWarning, match="runs uncompiled"):
        run.backward(joined_loss(model, 0))
    joined_loss(torch.compile(model, backend=backend), 0)
    assert backend.frame_count == 1


def test_pools_and_patches_break_no_graph_and_sum_in_fp32(backend):
    def forward(model):
        x = model.w
        return (
            F.avg_pool2d(x, 21, 1, 10).sum()
            + F.max_pool2d(x, 2).sum()
            + F.adaptive_avg_pool2d(x, 1).sum()
            + F.adaptive_max_pool1d(x[0], 4).sum()
            + F.fold(F.unfold(x, 3), 24, 3).mean()
            + x.unfold(2, 4, 4).mean()
        )

    torch.manual_seed(0)
    model = Calls(forward, w=torch.randperm(144).view(1, 1, 12, 12).repeat(1, 1, 2, 2).float())
    compiled = lambda model: torch.compile(model, backend=backend, fullgraph=True)()  # noqa: E731
    assert_learns_like_fp32(model, compiled, "bf16", 0.2)


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_outputs_that_are_added_to_the_batch_leave_a_graph_in_fp32(kind):
    def forward(model, batch):
        batch["sentence_embedding"] = model.layer(batch["x"])
        return batch

    with_sgd(model := Calls(forward, layer=nn.Linear(2, 2)), "bf16")
    batch, compiled = kind(x=torch.ones(2)), torch.compile(model, backend="eager", fullgraph=True)
    assert compiled(batch) is batch
    assert_same(batch["sentence_embedding"], model.layer(batch["x"]))


def test_a_new_dict_of_outputs_breaks_no_graph():
    with_sgd(model := Calls(lambda m, x: {"y": [m.layer(x)]}, layer=nn.Linear(2, 2)), "bf16")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_same(compiled(torch.ones(2)), model(torch.ones(2)))
