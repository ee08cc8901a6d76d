"""Parameters that stay in fp32 because the model's code or its class asks for it."""

import pytest
import torch
import torch.nn.functional as F
from support import Calls, prepare, probe, relative_error, with_sgd
from torch import nn

import halfstep


def wide(model):
    return {name for name, weight in model.named_parameters() if weight.dtype is torch.float32}


def decayed(rate, x):
    return x * torch.exp(-torch.exp(rate))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("rate", "offset", "hertz", "memory", "base", "log_std", "gain", "token"):
            setattr(self, name, nn.Parameter(torch.rand(8) + 0.5))
        self.hertz.requires_grad_(False).mul_(300)
        self.experts, self.shift = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))
        self.step = nn.Linear(8, 8)
        self.scales = nn.ParameterList([torch.ones(8)])

    @property
    def kept(self):
        return self.memory.sigmoid()

    def forward(self, x):
        angles = x * self.hertz.float()
        h = self.step(x * self.gain + self.token)
        dt = F.softplus(h + self.offset + self.step.bias)
        gate = torch.sigmoid(x @ self.experts + self.shift) * self.gain**2
        terms = angles.sin() + decayed(self.rate, dt) + self.base**x + self.kept
        return terms + gate * self.scales[0].exp().to(self.token.dtype)


def test_parameters_that_feed_an_amplifying_function_stay_in_fp32(stored):
    model, x = Mixer(), torch.rand(16, 8)
    expected = model(x)
    with_sgd(model, stored)
    amplified = {"rate", "offset", "hertz", "memory", "base", "log_std", "step.bias", "scales.0"}
    assert wide(model) == amplified
    assert relative_error(model(x), expected) < 0.01


class Chooser(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.scores = nn.Parameter(1 + torch.arange(8) * 1e-4)  # all equal in 16 bits

    def favourite(self):
        return self.bias.argmax()

    def forward(self, x):
        pruned = self.weight.abs().argmin()
        routed = (x + self.bias).argmax()
        return self.scores.argsort(descending=True, stable=True), pruned, routed


def test_scores_that_the_model_ranks_stay_in_fp32(stored):
    with_sgd(model := Chooser(), stored)
    assert wide(model) == {"scores"}
    assert model(torch.ones(8))[0].tolist() == list(reversed(range(8)))


def test_a_class_without_source_is_judged_by_its_names():
    scope = {"nn": nn}
    exec("class Scale(nn.Linear):\n def forward(self, x): return x * self.bias.exp()", scope)
    model = scope["Scale"](2, 2)
    prepare(model)
    assert wide(model) == {"bias"}


def test_a_parameter_that_was_not_foreseen_is_named():
    model = Calls(lambda m: m.heat[0].exp(), heat=torch.tensor([4.6]))
    with_sgd(model, "bf16")
    with pytest.warns(UserWarning, match="'heat'.*exp.*-mixed"):
        model()
    model()


@pytest.mark.parametrize("state", ["exact", "compact"])
def test_a_run_that_stored_them_in_16_bits_still_loads(state):
    def start(precision):
        model = Mixer()
        model.log_std = nn.Parameter(torch.randn(4096))
        optimizer = torch.optim.AdamW(model.parameters())
        return model, prepare(model, optimizer, precision, state=state)

    model, run = start(halfstep.Policy("bf16", "bf16", modules={"": "bf16"}))
    assert not wide(model)
    run.backward(probe(model(torch.rand(4, 8))) + model.log_std.sum())
    run.step()
    other, resumed = start("bf16")
    resumed.load_state_dict(run.state_dict())
    for name in wide(other) - {"hertz"}:
        assert torch.equal(resumed.export()[name], run.export()[name]), name
    resumed.backward(probe(other(torch.rand(4, 8))) + other.log_std.sum())
    assert resumed.step().applied


class Routed(nn.Module):
    _keep_in_fp32_modules = ("out",)
    _keep_in_fp32_modules_strict = ("gate.weight", "sinks")

    def __init__(self):
        super().__init__()
        self.gate, self.body, self.out = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.sinks = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        self.dtypes = [layer(x).dtype for layer in (self.gate, self.body, self.out)]
        return self.gate(x)


def test_pins_hold_for_storage_and_compute(narrow):
    model, x = nn.Sequential(Routed()), torch.randn(4, 8)
    expected, in_fp16 = model(x), narrow.startswith("fp16")
    with_sgd(model, narrow)
    assert torch.equal(model(x), expected)
    assert [dtype is torch.float32 for dtype in model[0].dtypes] == [True, False, in_fp16]
    if "mixed" not in narrow:
        assert wide(model[0]) == {"gate.weight", "sinks", *["out.weight"] * in_fp16}


def test_the_policy_overrides_a_pin():
    model = Routed()
    prepare(model, None, halfstep.Policy("bf16", "bf16", modules={"gate": "bf16"}))
    model(torch.ones(8))
    assert wide(model) == {"sinks"} and model.dtypes[0] is torch.bfloat16


def test_a_pin_reaches_through_peft():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(Routed(), peft.LoraConfig(target_modules=["gate", "body"]))
    x = torch.randn(4, 8)
    expected = model(x)
    with_sgd(model, "bf16")
    assert torch.equal(model(x), expected)
    assert wide(model.base_model.model) == {"gate.base_layer.weight", "sinks"}


def test_published_architectures_keep_only_what_they_need(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2}
    mamba = transformers.Mamba2Config(num_heads=4, head_dim=8, n_groups=1, state_size=4, **sizes)
    for model, expected in (
        (transformers.Mamba2Model(mamba), {"A_log", "dt_bias"}),
        (transformers.RwkvModel(transformers.RwkvConfig(**sizes)), {"time_decay", "time_first"}),
        (transformers.LlamaModel(transformers.LlamaConfig(num_attention_heads=2, **sizes)), set()),
    ):
        prepare(model)
        assert {name.rpartition(".")[2] for name in wide(model)} == expected
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(d_kv=8, d_ff=16, d_model=16, num_layers=1, vocab_size=32)
    )
    t5.save_pretrained(tmp_path)
    prepare(t5, None, "fp16")
    assert wide(t5) == wide(type(t5).from_pretrained(tmp_path, dtype=torch.float16)) != set()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_frozen_table_that_forward_renorms_is_not_rounded(kind):
    ours, stock = (
        kind.from_pretrained(torch.linspace(1, 2, 40).view(5, 8), max_norm=1) for _ in "ab"
    )
    halfstep.prepare(ours, precision="bf16")
    for table in (ours, stock):
        table(torch.tensor([[0, 3]]))
    assert torch.equal(ours.weight, stock.weight) and stock.weight[0].norm() < 1.01


@pytest.mark.parametrize("keep", [setattr, nn.Module.register_buffer])
def test_a_view_of_a_weight_goes_on_following_it(keep):
    normed = nn.utils.spectral_norm(nn.Linear(4, 4))
    model = Calls(lambda m, x: m.layer(x) + x @ m.view, layer=nn.Linear(4, 4), normed=normed)
    keep(model, "view", model.layer.weight.detach().T)
    run, before = with_sgd(model, "bf16"), model.view.clone()
    run.backward(probe(model(torch.randn(3, 4))))
    run.step()
    assert wide(model) == {"layer.weight"} and not torch.equal(model.view, before)
    assert torch.equal(model.view.T, run.export()["layer.weight"])
