"""Losses on deferred logits never make them whole, and learn what real logits do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from logits.heads import (
    BATCH,
    CLASSES,
    LENGTH,
    NEVER_WHOLE,
    WIDTH,
    Language,
    assert_as_exact_as_real_logits,
    shrink,
    tokens,
    verdict,
    with_and_without,
)
from support import NARROW, Calls, assert_same, gradients, prepare, relative_error, true_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import halfstep
from halfstep.ops import sums
from halfstep.weights.fp32_sums import graph_of

IDS, TARGET = tokens(), tokens(1)
PADDED = TARGET.masked_fill(tokens(2) < 20, -100)
KEPT = PADDED >= 0
SHARES = tokens(3).float() / CLASSES
PLACES = torch.arange(BATCH)[:, None], torch.arange(LENGTH)
BY_CLASS = torch.linspace(0.5, 2, CLASSES)
SOFT = (tokens(4, (BATCH, LENGTH, CLASSES)) / 20).softmax(-1)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch)


def entropy_of(logits, target=PADDED, **options):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(0, 1), **options)


def chosen(logits, target=TARGET):
    return logits.gather(-1, target[..., None])[..., 0]


def in_place(x):
    x = x.float() if x.dtype is torch.bfloat16 else x.clone()
    x /= 2
    x.masked_fill_(torch.arange(CLASSES) == 5, -30)
    return entropy_of(x)


def entropy_in_chunks(x):
    parts = [part.log_softmax(-1) for part in x.reshape(-1, CLASSES).split(10)]
    return -torch.cat([(part.exp() * part).sum(-1) for part in parts]).mean()


def smoothed_by_hand(x):
    losses = -x.log_softmax(-1)
    spread = losses.sum(dim=-1, keepdim=True, dtype=losses.dtype)
    return chosen(losses).mean() + spread.masked_fill_(~KEPT[..., None], 0).mean() / CLASSES


LOSSES = {
    "mean": entropy_of,
    "sum": lambda x: entropy_of(x, reduction="sum") / 7,
    "by token": lambda x: (entropy_of(x, reduction="none") * SHARES.flatten()).mean(),
    "options": lambda x: entropy_of(
        x, TARGET, weight=BY_CLASS.to(x.dtype), ignore_index=int(TARGET[0, 0]), label_smoothing=0.1
    ),
    "weighted": lambda x: entropy_of(x, weight=BY_CLASS.to(x.dtype)),
    "soft": lambda x: entropy_of(x, SOFT.to(x.dtype), label_smoothing=0.1),
    "classes second": lambda x: nn.CrossEntropyLoss()(x.transpose(1, 2), PADDED),
    "shifted": lambda x: entropy_of(x[:, :-1].contiguous(), PADDED[:, 1:]),
    "one part": lambda x: entropy_of(x.split(2)[0], PADDED[:2]),
    "one sequence": lambda x: F.cross_entropy(x.unbind()[1], PADDED[1]),
    "masked": lambda x: F.cross_entropy(x[KEPT], TARGET[KEPT]),
    "time first": lambda x: entropy_of(x.transpose(0, 1), PADDED.t()),
    "fewer classes": lambda x: entropy_of(x[..., 3:90], TARGET % 87),
    "soft cap": lambda x: entropy_of(torch.tanh(x / 2) * 2),
    "offset": lambda x: entropy_of(x - BY_CLASS),
    "by row": lambda x: entropy_of(x * (SHARES[..., None] + 1)),
    "in place": in_place,
    "z loss": lambda x: entropy_of(x) + x.logsumexp(-1).square().mean() / 10,
    "twice": lambda x: entropy_of(x) + entropy_of(x, TARGET.flip(1)),
    "nll": lambda x: F.nll_loss(F.log_softmax(x, dim=-1).flatten(0, 1), PADDED.flatten()),
    "preference": lambda x: -F.logsigmoid(chosen(x.log_softmax(-1)).sum(1).diff() / 9).mean(),
    "normalised": lambda x: -(chosen(x - x.logsumexp(-1, keepdim=True)) * SHARES).mean(),
    "by sequence": lambda x: (torch.stack([s.logsumexp(-1) for s in x]) - chosen(x)).mean(),
    "by index": lambda x: -x.log_softmax(2)[*PLACES, TARGET].mean(),
    "entropy": entropy_in_chunks,
    "smoothed by hand": smoothed_by_hand,
    "own target": lambda x: entropy_of(x, (x.detach() * 2).softmax(-1).to(x.dtype)),
    "real teacher": lambda x: F.kl_div(x.log_softmax(-1), SOFT, reduction="batchmean"),
}


@pytest.mark.parametrize("inside", [False, True], ids=["in the loop", "in the model"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sampled
def test_a_loss_learns_the_same_without_whole_logits(name, inside):
    def loss(model):
        return model(IDS, LOSSES[name]) if inside else LOSSES[name](model(IDS))

    assert verdict(assert_as_exact_as_real_logits(Language(bias=True), loss)) == NEVER_WHOLE


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, CLASSES, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 2.0


def language(kind):
    model = Language(tied=kind == "tied", bias=kind == "biased")
    if kind == "frozen":
        model.head.requires_grad_(False)
    elif kind == "only the head":
        model.requires_grad_(False).head.requires_grad_()
    elif kind == "adapted":
        model.head = Adapted(model.head)
    elif kind == "by matmul":
        model.head = Calls(lambda m, x: x @ m.weight.T, weight=model.head.weight)
    elif kind == "learned scale":
        parts = {"linear": model.head, "scale": torch.ones(()), "shift": torch.zeros(CLASSES)}
        model.head = Calls(lambda m, x: m.linear(x) * m.scale + m.shift, **parts)
    return model


KINDS = ("tied", "biased", "frozen", "only the head", "adapted", "by matmul", "learned scale")


@pytest.mark.parametrize("name", ["mean", "by token"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_head(kind, name):
    run = assert_as_exact_as_real_logits(language(kind), lambda m: LOSSES[name](m(IDS)))
    assert verdict(run) == NEVER_WHOLE


@pytest.mark.parametrize("arithmetic", ["wide", "native"])
@pytest.mark.parametrize("precision", NARROW)
def test_every_precision(precision, arithmetic, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", arithmetic)
    model = Language(tied=True, bias=True)
    run = assert_as_exact_as_real_logits(model, lambda m: entropy_of(m(IDS)), precision)
    assert verdict(run) == NEVER_WHOLE


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("name", ["mean", "by token"])
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16"])
def test_a_tied_head_adds_straight_into_its_sum(precision, name, batches, monkeypatch):
    monkeypatch.setattr(sums, "LEAST", 1)
    found, exact = [], Language(tied=True)
    for model, run in with_and_without(exact, precision):
        for seed in range(batches):
            run.backward(loss := LOSSES[name](model(tokens(seed))))
        run.unscale()
        found.append(gradients(model))
        heads = [node for node in graph_of(loss) if "Project" in node.name()]
        assert [len(sums.summed_by(node)) for node in heads] == [1] * (len(found) == 1)
    sum(LOSSES[name](exact.double()(tokens(seed))) for seed in range(batches)).backward()
    ours, real = (relative_error(each, gradients(exact)) for each in found)
    assert ours < 1.25 * real


def test_a_cpu_without_our_kernels(monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "wide")
    monkeypatch.setattr(halfstep.internals, "cpu_suits_our_kernels", lambda: False)
    assert_as_exact_as_real_logits(Language(bias=True), lambda model: entropy_of(model(IDS)))


def test_with_nothing_to_count_the_loss_is_torchs():
    model = Language()
    run = prepare(model)
    run.backward(loss := entropy_of(model(IDS), torch.full_like(TARGET, -100)))
    assert loss.isnan() and not any(grad.any() for grad in gradients(model).values())


DISTANCES = {
    "kl": lambda s, t: F.kl_div((s / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="sum"),
    "logs": lambda s, t: F.kl_div(
        t.log_softmax(-1), s.log_softmax(-1), reduction="none", log_target=True
    )[KEPT].sum(),
    "by hand": lambda s, t: -(t.softmax(-1) * s.log_softmax(-1)).sum(-1).mean(),
    "soft target": lambda s, t: entropy_of(s, t.softmax(-1)),
    "squares": F.mse_loss,
}


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("name", DISTANCES)
def test_distillation_between_two_heads(name, learns):
    def forward(model):
        with torch.set_grad_enabled(learns):
            teacher = model.teacher(IDS)
        return model.student(IDS), teacher

    pair = Calls(forward, student=Language(), teacher=Language(width=12))
    run = assert_as_exact_as_real_logits(pair, lambda model: DISTANCES[name](*model()))
    assert verdict(run) == NEVER_WHOLE


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch lacks it")
def test_linear_cross_entropy_takes_the_same_way():
    def forward(m):
        hidden = m.tokens(IDS).flatten(0, 1)
        return F.linear_cross_entropy(hidden, m.head.weight, PADDED.flatten(), label_smoothing=0.1)

    model = Calls(forward, tokens=nn.Embedding(CLASSES, WIDTH), head=Language().head)
    plain, run = copy.deepcopy(model), prepare(model)
    plain().backward()
    assert relative_error(true_gradients(run, model, model()), gradients(plain)) < 0.01
    assert verdict(run) == NEVER_WHOLE


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_gives_the_same_bits(mode):
    found = []
    for model, run in with_and_without(Language()):
        with mode():
            x = model(IDS)
            last, probabilities = x[:, -1].clone(), x.softmax(-1)
            found.append([
                *(x.argmax(-1), *x.max(-1), *x.topk(3), x.logsumexp(-1), x.isnan().any()),
                *(entropy_of(x, reduction="none"), chosen(probabilities), last + 0, x[..., 7] + 0),
            ])  # fmt: skip
        assert_same(found[0], found[-1])
        assert verdict(run) in (NEVER_WHOLE, None)


@pytest.mark.parametrize(
    ("kind", "name", "products"),
    [
        *[("tied", name, 3) for name in ("mean", "shifted", "soft cap", "nll", "in place")],
        *[("tied", "by token", 4), ("frozen", "sum", 2), ("tied", "classes second", 3)],
    ],
)
def test_a_summed_loss_computes_the_logits_once(kind, name, products, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ARITHMETIC", "native")
    monkeypatch.setattr("halfstep.internals.cpu_suits_our_kernels", lambda: False)  # torch's count
    model = language(kind)
    model.mix = nn.Identity()
    run = prepare(model)
    with FlopCounterMode(display=False) as forward:
        loss = LOSSES[name](model(IDS))
    with torch.profiler.profile(acc_events=True) as backward:  # a dispatch mode would be seen
        run.backward(loss)
    late = sum(event.name == "aten::mm" for event in backward.events())
    early = forward.get_total_flops() / (2 * BATCH * LENGTH * CLASSES * WIDTH)
    assert round(early + late / 3) == products


class Reroute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shown, learned):
        return shown

    @staticmethod
    def backward(ctx, grad):
        return None, grad


def hooked(x):
    loss = entropy_of(x)
    x.register_hook(lambda grad: grad * 3)
    return loss


def edited(x):
    x.register_hook(lambda grad: grad.mul_(3))
    return entropy_of(x)


def hooked_under_vmap(x):
    x.register_hook(torch.vmap(lambda grad: grad * 3))
    return entropy_of(x)


def hooked_with_a_backward(x):
    start = torch.zeros(x.shape, dtype=x.dtype, requires_grad=True)
    end = start * 3
    x.register_hook(lambda grad: torch.autograd.grad(end, start, grad)[0])
    return entropy_of(x)


def straight_through(x):
    later, grads = x[[2, 1, 0]], []
    later.register_hook(grads.append)
    x.register_hook(lambda grad: grads[0])
    return entropy_of(later)


def hooked_at_the_node(x):
    x.grad_fn.register_prehook(torch.vmap(lambda grads: (grads[0] * 3,)))
    return entropy_of(x)


def edited_through_an_alias(x):
    twin = x.clone()
    twin.detach().mul_(0.5)
    return entropy_of(x.detach().requires_grad_() * 3 + twin)


@pytest.mark.parametrize(
    "loss",
    [
        *(hooked, hooked_under_vmap, hooked_with_a_backward, straight_through),
        *(hooked_at_the_node, edited, edited_through_an_alias),
        lambda x: entropy_of(Reroute.apply(x * 3, x)),
        lambda x: entropy_of(x + (x * 3 - x).detach()),
        lambda x: entropy_of(x * x),
        lambda x: entropy_of(x[[0, 0, 1]]),
        lambda x: entropy_of(x) + x.cumsum(-1).square().mean() / 99,
    ],
)
def test_gradients_that_were_made_ahead_are_used_only_if_they_are_right(loss):
    assert_as_exact_as_real_logits(Language(), lambda model: loss(model(IDS)))


def test_a_graph_can_be_kept_and_differentiated_twice():
    def penalised(model):
        loss = entropy_of(model(IDS))
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(slope.double().square().sum() for slope in slopes).to(loss.dtype)

    assert_as_exact_as_real_logits(Language(bias=True), penalised, "bf16-mixed")
    (model, run), (twin, other) = with_and_without(Language(tied=True))
    loss = entropy_of(model(IDS))
    run.backward(loss, retain_graph=True)
    run.backward(loss * 2)
    other.backward(entropy_of(twin(IDS)) * 3)
    assert relative_error(gradients(model), gradients(twin)) < 0.01
    with pytest.raises(RuntimeError, match="a second time"):
        run.backward(loss)


def test_a_batch_of_gradients():
    found = []
    for model, _ in with_and_without(Language()):
        losses, slopes = entropy_of(model(IDS), reduction="none"), torch.eye(2, BATCH * LENGTH)
        found += torch.autograd.grad(losses, model.mix.weight, slopes, is_grads_batched=True)
    assert relative_error(*found) < 0.01


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_a_stock_checkpoint(reentrant):
    def forward(m):
        def tail(hidden):
            return entropy_of(m.head(hidden).tanh())

        return checkpoint(tail, m.tokens(IDS), use_reentrant=reentrant)

    model = Calls(forward, tokens=nn.Embedding(CLASSES, WIDTH), head=Language().head)
    assert verdict(assert_as_exact_as_real_logits(model, lambda m: m())) == NEVER_WHOLE


@pytest.mark.parametrize("name", ["mean", "soft cap", "by token", "z loss"])
def test_memory_changes_no_bit(name):
    start, found = Language(tied=True), []
    for memory, whole in ((None, False), ("min", False), ("1GiB", False), ("1GiB", True)):
        model = copy.deepcopy(start)
        if whole:
            halfstep.recompute(model)
        run = prepare(model, torch.optim.AdamW(model.parameters()), memory=memory)
        for _ in range(3):
            run.backward(model(IDS, LOSSES[name]).square())
            run.step()
        found.append(run.export())
        assert_same(found[-1], found[0])
        assert verdict(run) == NEVER_WHOLE
