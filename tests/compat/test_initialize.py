"""`amp.initialize`: its options, its checks and what it does to a model."""

import copy
import inspect
import pickle
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from precision.containers import KINDS
from support import Calls, on_hooks, probe, relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep.compat.apex import amp
from halfstep.compat.apex.amp import _amp_state
from halfstep.compat.apex.fp16_utils import FP16_Optimizer

HALF, FLOAT = torch.float16, torch.float32
Pair = namedtuple("Pair", "first second")


def start(level, model=None, **options):
    model = nn.Linear(2, 2) if model is None else model
    return amp.initialize(model, opt_level=level, **{"verbosity": 0, **options})


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("level", "values"),
    [
        ("O0", (FLOAT, False, None, False, 1.0)),
        ("O1", (None, True, None, None, "dynamic")),
        ("O2", (HALF, False, True, True, "dynamic")),
        ("O3", (HALF, False, False, False, 1.0)),
    ],
)
def test_the_properties_of_each_level(level, values):
    assert not any(hasattr(_amp_state, name) for name in ("opt_properties", "loss_scalers"))
    start(level)
    names = "cast_model_type patch_torch_functions keep_batchnorm_fp32 master_weights loss_scale"
    expected = {
        "enabled": True,
        "opt_level": level,
        **dict(zip(names.split(), values, strict=True)),
    }
    assert _amp_state.opt_properties.options == expected
    assert _amp_state.opt_properties.loss_scale == values[-1]
    assert hasattr(_amp_state, "handle") == (level == "O1")


def test_overrides_are_parsed_and_shown(capsys):
    with pytest.warns(FutureWarning):
        start("O2", keep_batchnorm_fp32="False", loss_scale="128.0", verbosity=1)
    assert _amp_state.opt_properties.keep_batchnorm_fp32 is False
    assert _amp_state.loss_scalers[0].loss_scale() == 128.0
    lines = [line for line in capsys.readouterr().out.splitlines() if line[22:25] == " : "]
    assert len(lines) == 14
    assert (lines[6], lines[13]) == (f"{'loss_scale':22} : dynamic", f"{'loss_scale':22} : 128.0")


@pytest.mark.parametrize(
    ("level", "options"),
    [
        ("O1", {"cast_model_type": HALF}),
        ("O1", {"keep_batchnorm_fp32": False}),
        ("O1", {"master_weights": False}),
        ("O2", {"patch_torch_functions": True}),
        ("O2", {"model": nn.Linear(1, 1).half()}),
        ("O0", {"model": nn.Linear(1, 1, device="meta")}),
    ],
)
def test_what_a_hard_override_allows(level, options, capsys):
    with pytest.raises(RuntimeError):
        start(level, **options)
    _amp_state.hard_override = True
    start(level, **options)
    assert "Warning" in capsys.readouterr().out


def test_bad_arguments_change_nothing():
    model = nn.Linear(2, 2)
    used = amp.initialize([], sgd(model), opt_level="O0", verbosity=0)[1]
    for error, options in [
        (RuntimeError, {"opt_level": "01"}),
        (AssertionError, {"keep_batchnorm_fp32": "yes"}),
        (ValueError, {"loss_scale": "high"}),
        (TypeError, {"models": (model,)}),
        (TypeError, {"optimizers": (sgd(model),)}),
        (TypeError, {"cast_model_type": "half"}),
        (RuntimeError, {"models": nn.DataParallel(model)}),
        (RuntimeError, {"optimizers": used}),
        (RuntimeError, {"optimizers": FP16_Optimizer(sgd(model))}),
    ]:
        with pytest.raises(error):
            amp.initialize(**{"models": model, "opt_level": "O2", "verbosity": 0, **options})
    with torch.backends.cudnn.flags(enabled=False), pytest.raises(RuntimeError, match="cudnn"):
        start("O2", model)
    assert model.weight.dtype is FLOAT
    assert _amp_state.opt_properties.opt_level == "O0"


def test_the_result_has_the_shape_of_the_arguments():
    model = nn.Linear(2, 2)
    models, one, several = [model], sgd(model), [sgd(model)]
    assert start("O0", model) is model
    assert start("O0", models, optimizers=one) == (models, one)
    assert start("O0", model, optimizers=several)[1] is several
    assert start("O0", model, optimizers=[]) == (model, [])


def test_disabled_amp_checks_and_alters_nothing():
    assert amp.initialize("model", "optimizer", False, "O9") == ("model", "optimizer")
    loss = torch.ones(())
    with amp.scale_loss(loss, None) as scaled:
        assert scaled is loss
    assert amp.state_dict() == {}
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}})


def test_o1_without_patches_only_scales():
    model = start("O1", patch_torch_functions=False, cast_model_type=FLOAT)
    assert model(torch.ones(2)).dtype is FLOAT
    assert _amp_state.loss_scalers[0].dynamic


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_weights_gradients_and_buffers_are_converted_in_place(level):
    norms = (nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False), nn.LayerNorm(2))
    model = nn.Sequential(nn.Linear(2, 2), *norms, nn.InstanceNorm1d(2, affine=True))
    weight, keys = model[0].weight, list(model.state_dict())
    weight.grad, exact = torch.ones(2, 2), weight.detach().clone()
    start(level, model)
    assert model[0].weight is weight
    assert weight.dtype is weight.grad.dtype is model[2].running_mean.dtype is HALF
    assert model[3].weight.dtype is model[4].weight.dtype is HALF
    assert model[1].weight.dtype is model[1].running_var.dtype is (FLOAT if level == "O2" else HALF)
    assert list(model.state_dict()) == keys
    assert {value.dtype for value in model.state_dict().values()} == {FLOAT, torch.int64}
    torch.testing.assert_close(
        model[0].state_dict()["weight"], exact.half().float(), rtol=0, atol=0
    )


class Echo(nn.Module):
    def forward(self, value=None, other=None):
        self.seen = value
        return value


class Batch:
    def to(self, dtype):
        return dtype


def test_the_cast_walk():
    model, x = start("O2", Echo()), torch.ones(1)
    array, index = np.ones(1), torch.ones(1, dtype=torch.long)
    given = Pair(OrderedDict(a=[x, index, "text", array]), (deque([x]), defaultdict(list, b=x)))
    result = model(value=given)
    for found, dtype in ((model.seen, HALF), (result, FLOAT)):
        assert (type(found), type(found.first)) == (Pair, OrderedDict)
        assert found.first["a"][0].dtype is found.second[0][0].dtype is dtype
        assert (found.second[1]["b"].dtype, found.second[1].default_factory) == (dtype, list)
        assert all(a is b for a, b in zip(found.first["a"][1:], given.first["a"][1:], strict=True))
    assert given.first["a"][0] is x
    assert model.forward(Batch()) is HALF
    model({x: 1})
    assert [key.dtype for key in model.seen] == [HALF]
    assert list(inspect.signature(model.forward).parameters) == ["value", "other"]


@pytest.mark.parametrize(
    "kind", sorted(KINDS.keys() - {"forwarding", "list", "slots", "unfinished"})
)
def test_an_entry_and_its_attribute_are_cast_together(kind):
    (make, read), model = KINDS[kind], start("O2", Echo())
    result = model(make(torch.ones(1)))
    for found, dtype in ((model.seen, HALF), (result, FLOAT)):
        *tensors, tag = read(found)
        assert (tag, tensors[0].dtype) == ("kept", dtype)
        assert all(each is tensors[0] for each in tensors)
    if kind == "own attributes":
        result.y = result.y + 10
        assert result["y"] is result.y


def test_only_the_top_forward_casts():
    model = start("O2", nn.Sequential(nn.Linear(2, 2)))
    assert model[0](torch.ones(2).half()).dtype is HALF
    with pytest.raises(RuntimeError, match="dtype"):
        model[0](torch.ones(2))
    assert start("O0")(torch.ones(2).double()).dtype is FLOAT


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_output_casts_with_and_without_a_converted_model(level):
    x = torch.ones(2)
    assert start(level, cast_model_outputs=torch.float64)(x).dtype is torch.float64
    model = start(level, cast_model_type=False, cast_model_outputs=torch.float64)
    assert (model.weight.dtype, model(x).dtype) == (FLOAT, torch.float64)


def replicate(model):
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = model.weight.clone(), model.bias.clone()
    return replica


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), replicate]
)
def test_a_copy_runs_its_own_weights(clone, arithmetic):
    model, x = start("O2"), torch.ones(2)
    copied, before = clone(model), model(x)
    copied.weight.data.zero_()
    assert torch.equal(copied(x), copied.bias.float())
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_attention_has_the_gradients_of_fp32(level, reentrant, arithmetic):
    def forward(self, x):
        def block(x):
            x = self.attention(x, x, x, need_weights=False)[0]
            return x @ x.mT @ x

        return checkpoint(block, self.first(x), use_reentrant=reentrant)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.attention = nn.Linear(8, 8), nn.MultiheadAttention(8, 2)

    Model.forward = forward
    model, x = Model(), torch.randn(5, 3, 8)
    reference = copy.deepcopy(model)
    reference(x).sum().backward()
    _, optimizer = start(level, model, optimizers=sgd(model), loss_scale=8)
    with amp.scale_loss(model(x).sum(), optimizer) as scaled:
        scaled.backward()
    found = torch.cat([p.grad.float().flatten() for p in amp.master_params(optimizer)])
    expected = torch.cat([p.grad.flatten() for p in reference.parameters()])
    assert (found - expected).norm() < 0.01 * expected.norm()


def stock_checkpoint(function, x):
    return checkpoint(function, x, use_reentrant=False)


@pytest.mark.parametrize("wrap", [stock_checkpoint, on_hooks])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_replays_products_in_their_first_arithmetic(wrap, is_inside, arithmetic):
    def body(model, x):
        x = nn.functional.linear(model.first(x), model.w)
        x = x.view(1, 1, 8, 8)
        return nn.functional.scaled_dot_product_attention(x, x.mT @ x / 8, x)

    def found(wrap):
        torch.manual_seed(0)
        call = lambda model, x: wrap(lambda x: body(model, x), x)  # noqa: E731
        model = Calls(call, first=nn.Linear(8, 8), w=torch.randn(8, 8) / 4)
        _, optimizer = start("O2", model, optimizers=sgd(model), loss_scale=8)
        x = torch.randn(8, 8).half()
        output = model(x) if is_inside else call(model, x)
        with amp.scale_loss(probe(output.float()), optimizer) as scaled:
            scaled.backward()
        return [weight.grad for weight in amp.master_params(optimizer)]

    assert relative_error(found(wrap), found(lambda function, x: function(x))) < 2**-9


@pytest.mark.parametrize("arithmetic", ["wide"], indirect=True)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_gradients_of_rows_and_of_a_norm_add_up_beyond_2048(kind, arithmetic):
    model = Calls(lambda m, i: m.rows(i) + m.norm(m.rows(i).detach()), rows=kind(3, 4))
    model.norm = nn.LayerNorm(4)
    _, optimizer = start("O2", model, optimizers=sgd(model), loss_scale=1)
    with amp.scale_loss(model(torch.zeros(10_000, 1).long()).sum(), optimizer) as scaled:
        scaled.backward()
    rows, _, bias = amp.master_params(optimizer)
    assert rows.grad[0].eq(10_000).all() and bias.grad.eq(10_000).all()


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_wide_arithmetic_keeps_fp16_from_the_matrix_kernels(level, arithmetic):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(part in func.__name__ for part in ("mm", "attention", "convolution")):
                seen.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0)
    model = start(level, nn.Sequential(nn.Conv1d(3, 3, 1), layer))
    with Spy():
        model(torch.randn(2, 3, 8)).sum().backward()
    assert seen == {FLOAT if arithmetic == "wide" else HALF}
