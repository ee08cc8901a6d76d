"""The report and a budget count the temporaries of torch's backward formulas."""

import pytest
import torch
import torch.nn.functional as F
from memory.watching import allocator_peak, asked_for
from support import Calls, with_sgd
from torch import nn, special

from halfstep.memory import formulas
from halfstep.weights import fp32_sums

SHAPE = 512, 128
UNIT = 4 * 512 * 128  # the bytes of an operand
INDEX = torch.arange(SHAPE[0]) // 2


def second(function):
    """Its gradient, as a penalty on that takes it."""

    def gradient(x, y):
        result = function(x)
        given = y if result.ndim else y[0, 0]
        return torch.autograd.grad(result, x, given, create_graph=True)[0]

    return gradient


def of_first(function):
    return lambda x, y: function(x)


def pairs(x):
    return torch.view_as_complex(x.view(len(x), -1, 2))


UNARY = (
    "acos asin asinh atan atanh cos erf erfc erfinv max min median nanmedian nan_to_num nansum "
    "reciprocal rsqrt sinc square tan"
)
ALONG_ROWS = "amax amin cumprod cumsum logcumsumexp logsumexp"
SPECIAL = "entr erfcx i0e log_ndtr ndtri"
BINARY = "atan2 copysign div fmax fmin fmod hypot ldexp logaddexp maximum minimum mul pow remainder"
BINARY += " sub xlogy"
TWICE = "elu gelu logsigmoid sigmoid softplus"
CASES = {
    **{name: of_first(getattr(torch, name)) for name in UNARY.split()},
    **{name: lambda x, y, f=name: getattr(x, f)(1) for name in ALONG_ROWS.split()},
    **{name: of_first(getattr(special, name)) for name in SPECIAL.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"{name}, a row": lambda x, y, f=name: getattr(x, f)(y[0]) for name in BINARY.split()},
    **{f"{name}, twice": second(getattr(F, name)) for name in TWICE.split()},
    "acosh": lambda x, y: (x + 1).acosh(),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y),
    "addcmul": lambda x, y: torch.addcmul(x, x, y[0]),
    "div, by a number": lambda x, y: x / 3,
    "index_reduce": lambda x, y: x.index_reduce(0, INDEX, y, "amax"),
    "max, along rows": lambda x, y: x.max(1).values,
    **{f"norm {p}": lambda x, y, p=p: x.norm(p, 1) for p in (1, 2, 3, torch.inf)},
    "renorm": lambda x, y: x.renorm(2, 0, 1),
    "roll": lambda x, y: x.roll((1, 1), (0, 1)),
    "scatter_reduce": lambda x, y: x.scatter_reduce(0, INDEX[:, None].expand(SHAPE), y, "amax"),
    "soft_margin_loss": lambda x, y: F.soft_margin_loss(x, y.detach()),
    "std_mean": lambda x, y: sum(torch.std_mean(x, 1)),
    "var_mean": lambda x, y: sum(torch.var_mean(x, 1)),
    "where": lambda x, y: torch.where(x > 0.5, x, y[0]),
    "xlog1py": special.xlog1py,
    "a mask of elements": lambda x, y: x[x > 0],
    "a mask of rows": lambda x, y: x[x[:, 0] > 0],
    "put under a mask": lambda x, y: x.index_put((x > 0,), y.flatten()),
    "masked_scatter": lambda x, y: x.masked_scatter(x[:, :1] > 0, y),
    "rfft": lambda x, y: torch.view_as_real(torch.fft.rfft(x)),
    "polar": lambda x, y: torch.view_as_real(torch.polar(x, y)),
    "complex product": lambda x, y: torch.view_as_real(pairs(x) * pairs(y)),
    "complex abs": lambda x, y: pairs(x).abs(),
    "complex angle": lambda x, y: pairs(x).angle(),
    "batch_norm, twice": second(lambda x: F.batch_norm(x, None, None, training=True)),
    "binary_cross_entropy, twice": second(lambda x: F.binary_cross_entropy(x, x.detach())),
    "gelu with tanh, twice": second(lambda x: F.gelu(x, approximate="tanh")),
    "glu, twice": second(lambda x: F.glu(x.repeat(1, 2))),
    "layer_norm, twice": second(lambda x: F.layer_norm(x, SHAPE[1:])),
    "log_softmax, twice": second(lambda x: x.log_softmax(1)),
    "mse_loss, twice": second(lambda x: F.mse_loss(x, x.detach())),
    "softmax, twice": second(lambda x: x.softmax(1)),
}
NEWER = {"Aminmax"} if torch.__version__ < "2.13" else set()  # formulas that this torch may lack
if not NEWER:
    CASES["aminmax"] = lambda x, y: sum(x.aminmax(dim=1))
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def model_of(function):
    torch.manual_seed(0)
    operands = nn.ParameterList(0.1 + 0.8 * torch.rand(SHAPE) for _ in range(2))
    return Calls(lambda m: function(*m.operands).mean(), operands=operands)


@pytest.mark.parametrize("name", CASES)
def test_the_report_has_the_peak_of_backward(name):
    model, losses = model_of(CASES[name]), []
    forward = allocator_peak(model)
    peak = allocator_peak(lambda: (losses.append(model()), losses.pop().backward()))
    model.zero_grad()
    run = with_sgd(model, "fp32")
    run.backward(model())
    counted = run.report().measured_peak - 2 * UNIT
    assert peak - UNIT / 8 <= max(counted, forward)
    assert counted <= peak + 2.1 * UNIT


def test_each_listed_formula_is_tried():
    nodes = [node for case in CASES.values() for node in fp32_sums.graph_of(model_of(case)())]
    tried = {"".join(formulas.kind_of(node)) for node in nodes}
    assert {*formulas._COUNTS, *formulas._BROADCASTING} - tried == NEWER


def doubled_under_a_mask(h):
    out, mask = torch.zeros_like(h), h > -1
    out[mask] = 2 * h[mask]
    return out


def by_scalar(function):
    return lambda h: h * function(h).real.float().mean().to(h.dtype)


HUNGRY = {
    "masks": doubled_under_a_mask,
    "masked_select": by_scalar(lambda h: h.masked_select(h[:, :1] > 1)),
    "masked_scatter": lambda h: h.masked_scatter(h[:, :1] > 0, h),
    "unique": by_scalar(lambda h: h.detach().unique()),
    "kthvalue": by_scalar(lambda h: h.kthvalue(5, 1).values),
    "median": lambda h: h - h.median(),
    "gather": lambda h: h.gather(1, torch.arange(512).flip(0).expand_as(h)),
    "isin": lambda h: h * ~torch.isin(h.detach(), torch.arange(100.0)),
    "multinomial": by_scalar(lambda h: h.detach().float().sigmoid_().add_(1).multinomial(1)),
    "fft": lambda h: torch.fft.irfft2(torch.fft.rfft2(h.float(), norm="ortho") * 2).to(h.dtype),
}


@pytest.mark.parametrize("name", HUNGRY)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_least_budget_holds_kernels_with_temporaries(name, precision):
    def block(m, x):
        return m.down(HUNGRY[name](m.up(x)))

    def peak_under(memory):
        torch.manual_seed(0)
        layers = (Calls(block, up=nn.Linear(8, 512), down=nn.Linear(512, 8)) for _ in range(2))
        model, x = nn.Sequential(*layers), torch.randn(512, 8)
        run = with_sgd(model, precision, memory=memory)
        return allocator_peak(lambda: [(run.backward(model(x).sum()), run.step()) for _ in "12"])

    with pytest.raises(torch.OutOfMemoryError) as refusal:
        peak_under("1MiB")
    least = asked_for(refusal)
    assert 0.65 * least <= peak_under(int(least)) <= 1.02 * least


def test_the_least_budget_holds_a_loss_with_temporaries():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    def step(run):
        features = model(torch.randn(1024, 8))
        run.backward((features @ features.T).logsumexp(1).mean())
        run.step()

    run = with_sgd(model, "fp32", memory="1MiB")
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        step(run)
    least = asked_for(refusal)
    run.detach()
    run = with_sgd(model, "fp32", memory=int(least))
    assert 0.9 * least <= allocator_peak(lambda: step(run)) <= least
