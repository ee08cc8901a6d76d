"""O1's casts, and the handle that owns them."""

import copy
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from support import python
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from halfstep.compat.apex import amp

HALF, FLOAT = torch.float16, torch.float32


def ones(dtype=FLOAT):
    return torch.ones(2, 2, dtype=dtype)


def is_casting():
    return (ones() @ ones()).dtype is HALF


def spellings(name):
    return [getattr(space, name) for space in (torch, torch.Tensor) if hasattr(space, name)]


@pytest.mark.parametrize("dtype", [HALF, FLOAT, torch.bfloat16, torch.float64])
def test_fp16_operations(dtype, arithmetic):
    amp.init()
    vector, matrix, batch = (3,), (3, 3), (3, 3, 3)
    shapes = {
        **dict.fromkeys(("mm", "matmul", "__matmul__", "linear"), (matrix, matrix)),
        **{f"conv{t}{n}d": [(3,) * (n + 2)] * 2 for n in (1, 2, 3) for t in ("", "_transpose")},
        "conv_tbc": (batch, batch, vector),
        "mv": (matrix, vector),
        "bmm": (batch, batch),
        "addmm": (matrix, matrix, matrix),
        "addmv": (vector, matrix, vector),
        "addr": (matrix, vector, vector),
        "addbmm": (matrix, batch, batch),
        "baddbmm": (batch, batch, batch),
        "prelu": (matrix, vector),
    }
    for name, sizes in shapes.items():
        functions = spellings(name) + ([getattr(F, name)] if name[:4] in ("conv", "line") else [])
        assert functions
        for function in functions:
            inputs = [torch.rand(size, dtype=dtype, requires_grad=True) for size in sizes]
            result = function(*inputs)
            result.sum().backward()
            assert (result.dtype, inputs[0].grad.dtype) == (HALF, dtype), name
            with amp.disable_casts():
                exact = function(*(x.double() for x in inputs))
                torch.testing.assert_close(result.double(), exact, rtol=0.01, atol=0.01)


def test_fp32_operations():
    amp.init()
    x, labels = torch.rand(2, 2).half(), torch.zeros(2, dtype=torch.long)
    unary = "acos asin cosh erfinv exp expm1 log log10 log2 reciprocal rsqrt sinh tan norm prod std"
    calls = dict.fromkeys(f"{unary} sum var".split(), ())
    calls |= {"pow": (2,), "cumprod": (0,), "cumsum": (0,), "dist": (x,), "renorm": (2, 0, 1)}
    results = {(n, f): f(x, *rest) for n, rest in calls.items() for f in spellings(n)}
    pairs = "poisson_nll hinge_embedding l1 mse multilabel_soft_margin smooth_l1 soft_margin"
    calls = dict.fromkeys((f"{name}_loss" for name in pairs.split()), (x, x))
    calls |= dict.fromkeys(("cosine_similarity", "binary_cross_entropy_with_logits"), (x, x))
    calls |= dict.fromkeys(("cross_entropy", "nll_loss", "multi_margin_loss"), (x, labels))
    calls |= dict.fromkeys(("softplus", "gelu", "normalize"), (x,))
    calls |= dict.fromkeys(("softmin", "softmax", "log_softmax", "group_norm"), (x, 1))
    calls |= dict.fromkeys(("margin_ranking_loss", "triplet_margin_loss"), (x, x, x))
    calls |= dict.fromkeys(("interpolate", "local_response_norm"), (x[None], 2))
    calls |= {
        "layer_norm": (x, [2]),
        "grid_sample": (x[None, None], x[None, None], "bilinear", "zeros", False),
        "kl_div": (x, x, None, None, "sum"),
        "cosine_embedding_loss": (x, x, x[0]),
        "multilabel_margin_loss": (x, labels.expand(2, 2)),
        "ctc_loss": (x[:, None], labels[None, :1] + 1, [2], [1]),
    }
    results |= {name: getattr(F, name)(*arguments) for name, arguments in calls.items()}
    results |= {"**": x**2, "r**": 2**x, "cpu": x.cpu(), "keyword": torch.exp(input=x)}
    assert [name for name, result in results.items() if result.dtype is not FLOAT] == []


def test_unlisted_operations_and_integers_follow_their_inputs(arithmetic):
    amp.init()
    for x in (ones(HALF), ones()):
        results = [x.relu(), x.sigmoid(), x.mean(), x.log1p(), x.softmax(0), nn.BatchNorm1d(2)(x)]
        assert {y.dtype for y in (*results, torch.einsum("ij,jk", x, x), x * 2)} == {x.dtype}
    assert (ones(torch.long) @ ones(torch.long)).sum().dtype is torch.long


def test_promotion():
    amp.init()
    half, scalar = ones(HALF), torch.tensor(1.0001)
    results = [half + scalar, half - scalar, half * scalar, scalar / half, half.atan2(scalar)]
    results += [torch.dot(half[0], ones()[0]), torch.cat([half, ones()]), torch.add(half, scalar)]
    results += [torch.addcmul(half, half, scalar), F.bilinear(half.float(), ones(), ones()[None])]
    assert {result.dtype for result in results} == {FLOAT}
    assert (half < scalar).all()  # plain torch would round the scalar to 1
    assert not torch.eq(half, scalar).any()
    assert torch.stack((half, half)).dtype is HALF
    assert (half + ones(torch.float64)).dtype is torch.float64


def test_binary_cross_entropy_is_banned_in_fp16():
    amp.init()
    half = ones(HALF) / 2
    with pytest.raises(NotImplementedError, match=r"BCEWithLogitsLoss.*sigmoid.*allow_banned"):
        nn.BCELoss()(half, half)
    assert F.binary_cross_entropy(half.float(), half.float()).dtype is FLOAT
    with amp.disable_casts():
        assert F.binary_cross_entropy(half, half).dtype is HALF
    amp.init(allow_banned=True)
    assert F.binary_cross_entropy(half, half).dtype is FLOAT


def test_writes_reach_the_callers_tensor(arithmetic):
    amp.init()
    for refused in (lambda: ones(HALF).exp_(), lambda: torch.exp_(ones(HALF))):
        with pytest.raises(NotImplementedError):
            refused()
    assert ones().pow_(ones(HALF)).dtype is FLOAT
    assert torch.equal(ones().addmm_(ones(HALF), ones()), ones() * 3)
    half = alias = ones(HALF)
    half.add_(ones())
    half += ones()
    half **= 2
    assert half is alias
    assert torch.equal(alias, ones(HALF) * 9)
    for out in (torch.empty(0), torch.empty(2, 2).half()):
        assert torch.mm(ones(), ones(), out=out) is out
        assert (out == 2).all()
        assert torch.add(ones(HALF), ones() * 2, out=out) is out
        assert (out == 3).all()


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", [FLOAT, torch.float64])
@pytest.mark.parametrize(
    ("name", "start", "operands"),
    [
        ("div_", 1000, [1e5]),
        ("mul_", 1e-3, [1e5]),
        ("mul_", 1e4, [1e-8]),
        ("add_", -6e4, [1e5]),
        ("addcmul_", 1, [1e5, 1e-4]),
        ("addcdiv_", 1, [1e-8, 1e-9]),
        ("atan2_", 6e4, [1e5]),
        ("lt_", 1, [1.0001]),
        ("eq_", 1, [1.0001]),
    ],
)
def test_an_in_place_operation_rounds_only_its_result(name, start, operands, dtype, shape):
    half = torch.tensor([start], dtype=HALF)
    others = [torch.full(shape, value, dtype=dtype) for value in operands]
    expected = getattr(half.float(), name)(*others).half()
    amp.init()
    assert getattr(half, name)(*others) is half
    torch.testing.assert_close(half, expected, rtol=0, atol=0)


def test_an_in_place_operation_has_gradients_and_takes_a_sparse_tensor():
    amp.init()
    leaf, divisor = ones(HALF).requires_grad_(), torch.tensor(2.0**17, requires_grad=True)
    (leaf * 1024).div_(divisor).sum().backward()
    assert (leaf.grad == 2**-7).all()
    assert divisor.grad.item() == -(2**-22)
    sparse = (ones(HALF) * 1024).to_sparse()
    sparse.div_(divisor.detach())
    assert (sparse.to_dense() == 2**-7).all()


def test_a_factor_that_is_a_tensor_is_not_rounded(arithmetic):
    small, factor = ones(HALF) / 64, torch.tensor(2.0**17)
    amp.init()
    assert (torch.addmm(small, small, small, beta=factor, alpha=factor) == 2048 + 64).all()
    assert (ones(HALF).addmm_(small, small, alpha=factor) == 1 + 64).all()
    assert amp.half_function(lambda alpha: alpha)(alpha=factor).dtype is HALF


def test_a_weight_is_never_served_stale(arithmetic):
    handle, layer = amp.init(), nn.Linear(2, 2, bias=False)
    for value in (1.0, 2.0):
        layer.weight.data.fill_(value)
        with torch.no_grad():
            assert (layer(ones()) == 2 * value).all()
        layer.zero_grad()
        layer(layer(ones())).sum().backward()
        assert (layer.weight.grad == 8 * value).all()
    assert handle.cache == {}


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtype", [HALF, FLOAT])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers(kind, dtype, packed, arithmetic):
    layer, x = kind(4, 4, 2, bidirectional=True), torch.randn(5, 3, 4)

    def run(layer, x):
        hidden = torch.zeros(4, 3, 4, dtype=x.dtype)
        given = pack_padded_sequence(x, [5, 4, 2]) if packed else x
        output, state = layer(given, (hidden, hidden) if kind is nn.LSTM else hidden)
        output = output.data if packed else output
        output.sum().backward()
        return output, state[0]

    reference = copy.deepcopy(layer)
    expected, _ = run(reference, x)
    amp.init()
    x = x.to(dtype).requires_grad_()
    output, state = run(layer, x)
    assert (output.dtype, state.dtype, x.grad.dtype) == (HALF, HALF, dtype)
    torch.testing.assert_close(output.float(), expected, rtol=0.01, atol=0.01)
    for ours, theirs in zip(layer.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0.02, atol=0.03)
    with pytest.raises(RuntimeError, match="input_size"):
        layer(torch.randn(5, 3, 7).half())


def test_a_transformer_layer_infers_on_fp16_input():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 8)
    expected = layer(x)
    amp.init()
    with torch.no_grad():
        torch.testing.assert_close(layer(x.half()), expected, rtol=0.01, atol=0.01)


def test_recurrent_cells(arithmetic):
    amp.init()
    for cell in (nn.RNNCell(2, 2), nn.RNNCell(2, 2, nonlinearity="relu"), nn.GRUCell(2, 2)):
        assert cell(ones(), ones(HALF)).dtype is HALF
    assert {y.dtype for y in nn.LSTMCell(2, 2)(ones(HALF), (ones(), ones(HALF)))} == {HALF}


def test_casts_are_on_in_all_threads_and_off_in_one():
    with amp.disable_casts():  # before there are any
        assert not is_casting()
    handle, seen = amp.init(), []
    with pytest.raises(KeyError), amp.disable_casts():
        with handle._disable_casts():
            thread = threading.Thread(target=lambda: seen.append(is_casting()))
            thread.start()
            thread.join()
        seen += [is_casting(), handle.is_active(), ones(HALF).exp_().dtype]
        raise KeyError
    assert seen == [True, False, False, HALF]
    assert is_casting()


def test_decorators_cast_only_while_o1_is_on():
    def dtypes(a, b):
        return a.dtype, b.dtype

    wrapped = [d(dtypes) for d in (amp.half_function, amp.float_function, amp.promote_function)]

    def call_all():
        return [function(ones(HALF), b=ones()) for function in wrapped]

    assert call_all() == [(HALF, FLOAT)] * 3
    handle = amp.init()
    assert call_all() == [(HALF, HALF), (FLOAT, FLOAT), (FLOAT, FLOAT)]
    assert amp.float_function(lambda x: x @ x)(ones()).dtype is HALF
    assert amp.half_function(lambda xs: xs[0])([nn.Parameter(ones())]).dtype is HALF
    handle._deactivate()
    assert call_all() == [(HALF, FLOAT)] * 3


def test_registrations_apply_once_and_outrank_the_lists(arithmetic):
    class Own:
        static = staticmethod(lambda x: x)

    space = types.SimpleNamespace(linear=lambda x: x.dtype)
    with pytest.raises(ValueError, match="nothing"):
        amp.register_half_function(torch, "nothing")
    amp.register_half_function(torch, "einsum")
    amp.register_float_function(torch, "mm")
    amp.register_float_function(Own, "static")
    amp.register_half_function(space, "linear")
    assert space.linear(ones()) is FLOAT
    handle = amp.init()
    assert torch.einsum("ij,jk", ones(), ones()).dtype is space.linear(ones()) is HALF
    assert torch.mm(ones(HALF), ones(HALF)).dtype is Own().static(ones(HALF)).dtype is FLOAT
    handle._deactivate()
    amp.init()
    assert torch.mm(ones(), ones()).dtype is Own().static(ones(HALF)).dtype is HALF


def test_the_lists_can_be_edited(monkeypatch):
    lists = amp.lists.functional_overrides
    monkeypatch.setattr(lists, "FP32_FUNCS", [n for n in lists.FP32_FUNCS if n != "softmax"])
    monkeypatch.setattr(lists, "FP16_FUNCS", [*lists.FP16_FUNCS, "softmax"])
    amp.init()
    assert F.softmax(ones(), 0).dtype is HALF


def test_verbosity_2_names_each_cast(capsys):
    model = amp.initialize(nn.Linear(2, 2, bias=False), verbosity=2)
    capsys.readouterr()
    model(ones(HALF)).exp()
    assert capsys.readouterr().out == "Float->Half (linear)\nHalf->Float (exp)\n"


def test_the_handle():
    inert, loss = amp.init(enabled=False), ones()
    with inert.scale_loss(loss, None) as scaled:
        assert scaled is loss
    assert not (inert.is_active() or inert.has_cache or hasattr(amp._amp_state, "handle"))
    handle = amp.init()
    assert handle is amp._amp_state.handle
    assert (handle.is_active(), handle.has_cache, handle.verbose) == (True, True, False)
    with pytest.raises(RuntimeError, match=r"amp\.initialize"):
        handle.scale_loss(loss, None)
    with pytest.raises(RuntimeError, match=r"amp\.initialize"), amp.scale_loss(loss, []):
        pass
    with pytest.raises(AttributeError, match=r"halfstep replaces.*num_losses"):
        handle.wrap_optimizer(None)


def test_deactivating_leaves_torch_exactly_as_it_was(arithmetic):
    spaces = (torch, torch.Tensor, F, torch._VF, torch.backends.mha, nn.RNNBase, nn.modules.rnn)
    before = [dict(vars(space)) for space in spaces]
    builtins = dict(torch.jit._builtins._get_builtin_table())
    first = amp.init()
    captured = torch.mm
    amp.initialize(nn.Linear(1, 1), verbosity=0)
    amp.initialize(nn.Linear(1, 1), opt_level="O2", verbosity=0)
    assert is_casting()
    for handle in (amp._amp_state.handle, amp._amp_state.handle, first):
        handle._deactivate()
    for space, old in zip(spaces, before, strict=True):
        assert vars(space).keys() == old.keys()
        assert all(vars(space)[name] is value for name, value in old.items())
    assert torch.jit._builtins._get_builtin_table() == builtins
    assert captured(ones(), ones()).dtype is FLOAT


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_escapes_the_casts():
    amp.init()

    def function(x):
        return F.softmax(F.linear(torch.mm(x, x), x), 0) @ F.interpolate(x[None], size=2)

    assert torch.jit.script(function)(ones()).dtype is FLOAT
    assert torch.jit.script(nn.Sequential(nn.GELU(), nn.LSTM(2, 2)))(ones())[0].dtype is FLOAT


@pytest.mark.slow
def test_torchs_lazy_imports_and_its_compiler_work_under_the_patches():
    python("""
        import torch
        from halfstep.compat.apex import amp

        handle = amp.init()
        layer = torch.nn.Linear(2, 2)
        torch.optim.Adam(layer.parameters())
        compiled = torch.compile(lambda x: layer(x).relu() * 2, backend="eager")
        assert compiled(torch.ones(2)).dtype is torch.float16
        handle._deactivate()
        assert compiled(torch.ones(2)).dtype is torch.float32
        model = amp.initialize(torch.nn.Sequential(layer), opt_level="O2")
        compiled = torch.compile(model, backend="eager")
        assert torch.equal(compiled(torch.ones(2)), model(torch.ones(2)))
    """)
