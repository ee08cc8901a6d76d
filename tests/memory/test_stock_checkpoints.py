"""A budget and the report count what a stock checkpoint makes again in backward."""

import weakref
from functools import partial

import pytest
import torch
from memory.watching import allocator_peak, asked_for, assert_same, gradients
from support import Calls
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep

MIB = 2**20
WIDE = 16  # times as wide as the stream are the checkpointed blocks
SLACK = 1.4  # a product is counted with a copy of its operands, which these do not need
RANDOM_STATES = 16 * torch.get_rng_state().nbytes  # saved for dropout, and not counted


@pytest.fixture(params=["reentrant", "reentrant, no region", "non-reentrant, no region"])
def stock(request):
    """Checkpoints a block. Its layers, called one by one, are no region."""

    def call(block, x):
        function = nn.Sequential(*block) if "no region" in request.param else block
        return checkpoint(function, x, use_reentrant=request.param.startswith("reentrant"))

    return call


def model_of(stock, calls, width):
    """The blocks of the negative `calls` are checkpointed."""

    def forward(m, x):
        x = m.stem(x)
        for each in calls:
            block = m.blocks[abs(each)]
            x = stock(block, x) if each < 0 else block(x)
        return x.square().mean()

    def block(inner):
        return nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))

    torch.manual_seed(0)
    blocks = [block(width * (WIDE if -i in calls and i else 2)) for i in range(8)]
    return Calls(forward, stem=nn.Linear(width, width), blocks=nn.ModuleList(blocks))


def start(model, memory):
    optimizer = torch.optim.SGD(model.parameters())
    return halfstep.prepare(model, optimizer, precision="fp32", memory=memory)


def train(stock, calls, memory, rows=4096, width=32):
    """The run, and the most that a step after the first has held, with the weights."""
    model = model_of(stock, calls, width)
    run = start(model, memory)

    def step():
        run.backward(model(torch.randn(rows, width)))
        run.step()

    step()
    return run, allocator_peak(step) + sum(each.nbytes for each in model.parameters())


def least_budget(stock, calls, **sizes):
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        train(stock, calls, "8MiB", **sizes)
    return asked_for(refusal)


LAST = (0, 1, 2, 3, 4, 5, 6, -7)


def test_the_plan_leaves_room_for_the_checkpoint(stock):
    budget = 42 * MIB
    (free, whole), (run, peak) = train(stock, LAST, None), train(stock, LAST, f"{budget}B")
    assert train(stock, LAST, "min")[1] < peak <= budget < whole
    assert_same(run.export(), free.export())


@pytest.mark.parametrize(
    ("calls", "sizes"),
    [
        (LAST, {}),
        ((-1, -2, -3, -4, -5, -6, -7), {}),
        ((-1, 1, -1, -1, 2, -1), {"rows": 256, "width": 128}),
    ],
    ids=["one", "all", "shared weights"],
)
def test_the_least_budget_is_what_the_step_takes(stock, calls, sizes):
    peak = train(stock, calls, "min", **sizes)[1]
    assert peak <= least_budget(stock, calls, **sizes) <= SLACK * peak


@pytest.mark.parametrize("memory", [None, "min"])
def test_the_report_has_its_peak(stock, memory):
    run, peak = train(stock, LAST, memory)
    assert peak <= run.report().measured_peak <= SLACK * peak


@pytest.mark.parametrize("memory", [None, "1GiB"])
def test_a_measured_pass_frees_the_inputs_as_it_goes(stock, memory):
    model, inputs, held = model_of(stock, (-1, -2, -3), 32), [], []
    run = start(model, memory)

    def note_input(module, args):
        if len(inputs) < 3:
            inputs.append(weakref.ref(args[0].untyped_storage()))

    for block in model.blocks[1:4]:
        block[0].register_forward_pre_hook(note_input)
    model.stem.weight.register_hook(lambda _: held.extend(each() for each in inputs))
    run.backward(model(torch.randn(64, 32)))
    assert held == [None] * 3


def test_a_retained_graph_is_left_as_it_was(stock):
    found = []
    for memory in (None, "1GiB"):
        model = model_of(stock, LAST, 32)
        run, loss = start(model, memory), model(torch.randn(64, 32))
        for _ in range(2):
            run.backward(loss, retain_graph=True)
        found.append(gradients(model))
    twin = model_of(stock, LAST, 32)
    twin(torch.randn(64, 32)).mul(2).backward()
    assert_same(found, [gradients(twin)] * 2)


def around_blocks(model, x):
    for block in model.blocks:
        x = checkpoint(lambda y, block=block: block(y).tanh(), x, use_reentrant=False)
    return x


def blocks_in_turn(model, x):
    return nn.Sequential(*model.blocks)(model.stem(x)).tanh()


def widely(x):
    """It saves nothing of its large temporary."""
    return (x.detach().repeat(1, 4 * WIDE) + 1).mean() + x.tanh()


def with_a_temporary(reentrant):
    return lambda model, x: checkpoint(widely, blocks_in_turn(model, x), use_reentrant=reentrant)


def whole(reentrant):
    return lambda model, x: checkpoint(model, x, use_reentrant=reentrant)


def plainly(model, x):
    return model(x)


LAYOUTS = {
    "a region and more": (around_blocks, plainly),
    "a temporary": (with_a_temporary(False), plainly),
    "a temporary, reentrant": (with_a_temporary(True), plainly),
    "the model": (blocks_in_turn, whole(False)),
    "the model, reentrant": (blocks_in_turn, whole(True)),
}


def train_layout(name, memory):
    """The run, and the most that a step after the first has held, with the weights."""
    forward, call = LAYOUTS[name]
    torch.manual_seed(0)
    layers = [(nn.Linear(32, 128), nn.GELU(), nn.Dropout(), nn.Linear(128, 32)) for _ in range(6)]
    blocks = nn.ModuleList(nn.Sequential(*each) for each in layers)
    model = Calls(forward, stem=nn.Linear(32, 32), blocks=blocks)
    run = start(model, memory)

    def step():
        run.backward(call(model, torch.randn(2048, 32, requires_grad=True)).square().mean())
        run.step()

    step()
    return run, allocator_peak(step) + sum(each.nbytes for each in model.parameters())


@pytest.mark.filterwarnings("ignore:An evaluation pass")
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_code_that_runs_again_stays_in_the_budget(name):
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        train_layout(name, "4MiB")
    least = asked_for(refusal)
    free, _ = train_layout(name, None)
    for budget in (int(least), int(least) + 5 * MIB):
        run, peak = train_layout(name, budget)
        assert least / SLACK <= peak <= budget + RANDOM_STATES
        assert_same(run.export(), free.export())


def test_a_node_is_counted_with_what_it_unpacks():
    model = nn.Linear(8, 1024)
    run = start(model, None)

    def step():
        loss = checkpoint(lambda x: model(x).logsumexp(1), torch.ones(512, 8), use_reentrant=False)
        run.backward(loss.mean())

    peak = allocator_peak(step)
    assert 0.99 * peak <= run.report().measured_peak <= SLACK * peak


def test_one_kind_within_the_other_makes_the_report_partial():
    model = nn.Linear(8, 8)
    run, inner = start(model, None), partial(checkpoint, model, use_reentrant=False)
    run.backward(checkpoint(inner, torch.ones(8, requires_grad=True), use_reentrant=True).sum())
    assert run.report().peak_is_partial


def test_a_checkpointed_loss_runs_again_as_it_first_ran():
    """Under a dispatch mode, this one saves two more tensors."""

    def ctc(x):
        lengths = torch.full((4,), 16), torch.full((4,), 3)
        return nn.functional.ctc_loss(x.log_softmax(2), torch.ones(4, 3).long(), *lengths)

    found = []
    for memory in (None, "1GiB"):
        torch.manual_seed(0)
        model = nn.Linear(8, 8)
        run = start(model, memory)
        run.backward(checkpoint(ctc, model(torch.randn(16, 4, 8)), use_reentrant=False))
        found.append(gradients(model))
    assert_same(*found)


def test_a_region_takes_the_place_of_a_non_reentrant_checkpoint():
    model = Calls(
        lambda m, x: checkpoint(m.blocks[1], m.blocks[0](x), use_reentrant=False).square().sum(),
        blocks=nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(2)),
    )
    start(model, "min").backward(model(torch.randn(16, 8)))
    assert [int(block[1].num_batches_tracked) for block in model.blocks] == [1, 1]
