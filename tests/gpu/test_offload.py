"""An offloaded run has the bits of the one that is held whole on the device, in less of it."""

import copy
import gc

import pytest
import simulated
import torch
import torch.nn.functional as F
from support import PRECISIONS, assert_same, prepare
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import internals
from halfstep.devices.pinned import Lane
from halfstep.run.api import engine_of

pytestmark = pytest.mark.skipif(not internals.can_swap_memory(), reason="needs a newer torch")

WIDTH, DEPTH, WORDS = 192, 14, 64
IN_FP32 = 4 * DEPTH * 4 * WIDTH**2  # the bytes of the blocks' matrices


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1, self.training)


class Model(nn.Module):
    """Its head is the embedding's weight, used outside that module."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            x = self.apply_block(block, x)
        return F.linear(x, self.words.weight) / WIDTH

    def apply_block(self, block, x):
        return block(x)


def loss_of(model, seed):
    tokens = torch.randint(WORDS, (16,), generator=torch.Generator().manual_seed(seed))
    tokens = tokens.to("cuda", non_blocking=True)
    return F.cross_entropy(model(tokens).float(), tokens.roll(1))


def start(model=None, precision="bf16", kind=torch.optim.AdamW, **options):
    model = model or Model()
    if "offload" in options:
        options["device"] = "cuda"
    else:
        model.cuda()
    options.setdefault("clip_norm", 0.1)
    optimizer = kind([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    torch.manual_seed(1)
    return prepare(model, optimizer, precision, **options), model, optimizer


def train(run, model, steps=range(3), batches=1):
    seen = []
    for step in steps:
        for batch in range(batches):
            run.backward(loss := loss_of(model, 10 * step + batch))
        result = run.step()
        seen.append((loss.item(), float(result.grad_norm), bool(result.applied)))
    return seen


def learned(run):
    state = run.state_dict()
    return state["models"], state["remainders"], state["optimizers"][0]["state"]["state"]


def compare(work, where="cpu", build=Model, **options):
    """`work(run, model)` gives and leaves the same in both runs. Returns the offloaded peak."""
    outcomes, peaks = [], []
    for own in ({"memory": None}, {"offload": where}):
        with simulated.counting() as counted:
            run, model, _ = start(build(), **{**options, **own})
            outcomes.append((work(run, model), learned(run)))
        assert counted.races == 0
        peaks.append(counted.peak)
        del run, model, _
        gc.collect()
    assert_same(outcomes[1], outcomes[0])
    assert peaks[1] < peaks[0]
    return peaks[1]


@pytest.fixture(params=["cpu", "folder"])
def where(request, tmp_path):
    return "cpu" if request.param == "cpu" else tmp_path


@pytest.mark.long
@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize(
    ("precision", "state"),
    [*((each, "exact") for each in PRECISIONS), ("bf16", "compact"), ("fp16", "compact")],
)
def test_the_model_is_never_whole_on_the_device(precision, state, batches, where):
    def work(run, model):
        return train(run, model, range(2), batches)

    weights = IN_FP32 // 2 if precision in ("bf16", "fp16") else IN_FP32
    assert compare(work, where, precision=precision, state=state) < weights


@pytest.mark.parametrize("batches", [1, 2])
def test_a_step_does_not_wait_and_its_passes_use_copies_on_the_device(batches):
    run, model, _ = start(offload="cpu")
    train(run, model, range(2), batches)
    with simulated.never_waiting():
        with simulated.counting() as counted:
            for batch in range(batches):
                run.backward(loss_of(model, batch))
        run.step()
    assert counted.across < IN_FP32 * 0.05  # the head uses the embedding outside its module


def test_a_folder_takes_the_moments_from_the_hosts_memory(tmp_path):
    pinned = []
    for target in ("cpu", tmp_path):
        gc.collect()
        with simulated.counting() as counted:
            run, model, optimizer = start(offload=target)
            train(run, model)
        pinned.append(counted.pinned)
        moment = optimizer.state[model.blocks[0].up.weight]["exp_avg"]
        assert moment.is_cpu == (target is tmp_path)
        del run, model, optimizer, moment
    assert pinned[1] < 2 * IN_FP32 < 3.5 * IN_FP32 < pinned[0] < 4.5 * IN_FP32


@pytest.mark.long
@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("share", [1, 2.5, 3.5])
def test_a_budget_is_held_and_used(share, batches, where):
    def work(run, model):
        return train(run, model, range(4), batches)

    budget = int(share * IN_FP32)
    assert 0.5 * budget < compare(work, where, memory=budget) <= budget


@pytest.mark.long
def test_a_roomy_budget_moves_nothing(where):
    with simulated.counting() as counted:
        run, model, _ = start(offload=where, memory="1GiB")
        train(run, model)
    assert counted.pinned < 0.05 * IN_FP32


def skipping(run, model):
    seen = []
    for step, factor in enumerate([torch.inf, 1, torch.nan, 1]):
        run.backward(loss_of(model, step) * factor)
        seen.append(bool(run.step().applied))
    assert seen == [False, True, False, True]


def evaluating(run, model):
    seen = []
    for step, mode in enumerate([torch.inference_mode, torch.no_grad]):
        with mode():
            seen.append(loss_of(model.eval(), 7).item())
        seen += train(run, model.train(), [step])
    return seen


def reading(run, model):
    """Also the weights and gradients that are on their way."""
    seen, matrices = [], [block.up.weight for block in model.blocks]

    def read(*_):
        for weight in matrices:
            seen.extend(each.detach().cpu() for each in (weight, weight.grad) if each is not None)

    model.blocks[3].up.register_forward_hook(read)
    model.blocks[5].register_forward_pre_hook(read)
    matrices[6].register_post_accumulate_grad_hook(read)
    for step in range(2):
        for batch in range(2):
            read(loss := loss_of(model, batch + step))
            read(run.backward(loss))
        read(run.step())
    return seen


def editing(run, model):
    """Through `.data`, which no version counter shows."""
    blocks = model.blocks

    def shrink(weight):
        return lambda *_: weight.data.mul_(0.5) is None or None

    blocks[2].register_forward_pre_hook(shrink(blocks[2].up.weight))
    blocks[4].register_forward_hook(shrink(blocks[4].down.weight))
    blocks[6].norm.register_forward_hook(shrink(blocks[7].up.weight))
    with torch.no_grad():
        seen = [loss_of(model, seed).item() for seed in range(2)]
        blocks[-1].up.weight.data.neg_()
        return seen, loss_of(model, 0).item()


def clipping_by_hand(run, model):
    for step in range(2):
        run.backward(loss_of(model, step))
        run.unscale()
        nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        run.step()


def failing(run, model):
    def fail(*_):
        raise ZeroDivisionError

    block = model.blocks[5]
    for hook in (block.register_forward_hook, block.up.weight.register_hook):
        with hook(fail), pytest.raises(ZeroDivisionError):
            run.backward(loss_of(model, 0))
        model.zero_grad()
    return train(run, model, range(2))


def on_two_streams(run, model):
    side = torch.cuda.Stream()
    for block in model.blocks:  # the simulated device cannot put off a batch norm
        block.norm = nn.Identity()

    def apply_block(block, x):
        if block not in model.blocks[::3]:
            return block(x)
        side.wait_stream(main := torch.cuda.current_stream())
        x.record_stream(side)
        with torch.cuda.stream(side):
            x = block(x)
        main.wait_stream(side)
        x.record_stream(main)
        return x

    model.apply_block = apply_block
    with torch.no_grad():
        return [loss_of(model.eval(), seed).item() for seed in range(2)]


def checkpointed(run, model):
    for block in model.blocks:  # or the checkpoint's replay would move their statistics again
        block.norm.eval()
    model.apply_block = lambda block, x: checkpoint(block, x, use_reentrant=False)
    return train(run, model, range(2))


def with_a_hooked_optimizer(run, model):
    seen = train(run, model, [0])
    optimizer = engine_of(run).optimizers[0].optimizer
    with optimizer.register_step_post_hook(lambda *_: None):  # its own code steps meanwhile
        seen += train(run, model, [1])
    return seen + train(run, model, [2])


def test_clipping_skipping_and_accumulation_have_the_same_bits(where):
    def work(run, model):
        run.backward(loss_of(model, 0) * torch.inf)
        return bool(run.step().applied), train(run, model, range(2), batches=2)

    assert compare(work, where, precision="fp16") < IN_FP32 // 2


def test_no_edit_of_a_weight_is_lost():
    compare(editing)


def losses_with_writes_ahead(first, through_data, **options):
    """From that pass on, one block writes to all that follow, and some are then on their way."""
    _, model, _ = start(**options)

    def write(*_):
        for weight in (block.up.weight for block in model.blocks[3:]):
            (weight.data if through_data else weight).neg_()

    with torch.no_grad():
        losses = [loss_of(model, seed).item() for seed in range(first)]
        model.blocks[2].norm.register_forward_hook(write)
        return losses + [loss_of(model, seed).item() for seed in range(6 - first + 2)]


@pytest.mark.long
@pytest.mark.parametrize(("first", "through_data"), [(0, True), (6, False)])
def test_a_write_that_overtakes_a_copy_is_followed(first, through_data):
    found = losses_with_writes_ahead(first, through_data, offload="cpu")
    assert found == losses_with_writes_ahead(first, through_data)


@pytest.mark.long
@pytest.mark.simulated
def test_one_that_starts_late_and_moves_no_version_is_an_error():
    with pytest.raises(RuntimeError, match="used the old values"):
        losses_with_writes_ahead(5, True, offload="cpu")


@pytest.mark.long
@pytest.mark.simulated
def test_the_comparison_notices_a_missing_event(monkeypatch):
    monkeypatch.setattr(Lane, "wait", lambda *_: None)
    with pytest.raises(AssertionError):
        compare(lambda run, model: loss_of(model, 0).item())


@pytest.mark.long
@pytest.mark.parametrize(
    "work",
    [skipping, evaluating, reading, clipping_by_hand, failing, on_two_streams,
     checkpointed, with_a_hooked_optimizer],
)  # fmt: skip
def test_other_loops_have_the_same_bits(work, where):
    compare(work, where, precision="fp16" if work in (skipping, clipping_by_hand) else "bf16")


class Adapted(Model):
    """Frozen, in 16 bits and in one flat buffer, as a checkpoint may be."""

    def __init__(self):
        super().__init__()
        matrices = [weight for weight in self.bfloat16().parameters() if weight.ndim == 2]
        flat = nn.utils.parameters_to_vector(matrices).detach()
        nn.utils.vector_to_parameters(flat, [each.requires_grad_(False) for each in matrices])


@pytest.mark.long
def test_a_frozen_base_is_only_read():
    assert compare(train, build=Adapted) < IN_FP32 * 0.3


@pytest.mark.long
@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_it_saves_loads_and_exports_in_as_little_memory(precision, state, where, tmp_path):
    options = {"precision": "fp16" if (precision, state) == ("fp32", "compact") else precision}
    run, model, _ = start(state=state, **options)
    train(run, model, range(1))
    run.save(tmp_path / "resident.pt")
    train(run, model, range(1, 3))
    expected = copy.deepcopy((learned(run), run.export()))
    with simulated.counting() as counted:
        run, model, _ = start(state=state, offload=where, **options)
        run.load(tmp_path / "resident.pt")
        train(run, model, range(1, 2))
        run.save(tmp_path / "offloaded.pt")
    assert counted.peak < IN_FP32 * (0.8 if precision == "fp32" else 0.5) and not counted.races
    for own in ({"offload": where}, {}):
        run, model, _ = start(state=state, **own, **options)
        run.load(tmp_path / "offloaded.pt")
        train(run, model, range(2, 3))
        assert_same((learned(run), run.export()), expected)


@pytest.mark.long
def test_detaching_leaves_a_plain_model_on_the_device(where):
    found = []
    for own in ({}, {"offload": where}):
        run, model, optimizer = start(**own)
        train(run, model, range(2))
        run.detach()
        with simulated.counting() as counted:
            loss_of(model, 5).backward()
            optimizer.step()
        assert not counted.across
        found.append(model.state_dict())
    assert_same(*found)


def test_weights_outlive_their_run_and_their_model():
    run, model, _ = start(offload="cpu")
    weights, expected = model.state_dict(), copy.deepcopy(model.state_dict())
    del run, model, _
    gc.collect()
    train(*start(offload="cpu")[:2], range(1))
    assert_same(weights, expected)


@pytest.mark.simulated
def test_a_device_that_is_smaller_than_the_model_trains_it():
    with simulated.limited_to(torch.cuda.memory_allocated() + IN_FP32 // 3):
        with pytest.raises(torch.OutOfMemoryError):
            start()
        gc.collect()
        assert all(applied for *_, applied in train(*start(offload="cpu")[:2]))


@pytest.mark.simulated
@pytest.mark.long
def test_the_triton_kernels_step_what_is_on_the_host(where):
    found = []
    for own in ({}, {"offload": where}):
        torch.manual_seed(0)
        with simulated.triton():
            run, model, _ = start(nn.Sequential(nn.Linear(64, 64, bias=False)), **own)
            run.backward(model(torch.eye(64, device="cuda")).square().sum())
            run.step()
        found.append(learned(run))
    assert_same(*found)


@pytest.mark.two_gpus
@pytest.mark.long
def test_it_serves_one_device_which_need_not_be_the_current_one():
    model = Model().cuda()
    model.blocks[0].to("cuda:1")
    with pytest.raises(ValueError, match="serves one device"):
        halfstep.prepare(model, offload="cpu")
    found = []
    for own in ({}, {"offload": "cpu"}):
        model = Model()
        run = prepare(model, torch.optim.AdamW(model.parameters()), device="cuda:1", **own)
        for _ in range(2):
            run.backward(model(torch.arange(8, device="cuda:1")).square().mean())
            run.step()
        found.append(run.export())
    assert_same(*found)
