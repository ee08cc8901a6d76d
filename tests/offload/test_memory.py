"""What leaves, and that the process then stays within the budget."""

import json
import re
from functools import partial

import pytest
import torch
from mappings import glibc
from offload.jobs import (
    MIB,
    Model,
    assert_like_resident,
    lies_in,
    loss_of,
    mapped,
    resident,
    start,
    train,
)
from support import python

from halfstep.offload.placement import Demand, Item, Kind, place
from halfstep.run.api import engine_of

DEEP = partial(Model, width=128, depth=12)  # 11 MiB of weights, state and gradients


def placement_of(run):
    return engine_of(run).offload.placement


def test_a_roomy_budget_moves_nothing(folder):
    def job(run, model):
        assert not mapped(folder)
        seen = train(run, model, range(2)), train(run, model, [2], batches=2, tokens=256)
        assert not mapped(folder)
        return seen

    assert_like_resident(folder, job, DEEP, memory="1GiB")


@pytest.mark.long
def test_more_memory_moves_less(folder):
    moved = []
    for size in (2, 5, 9):
        run, model = assert_like_resident(folder, train, DEEP, memory=size * MIB)
        placement = placement_of(run)
        assert placement.needed > 0.45 * size * MIB
        for weight in model.parameters():
            assert lies_in(folder, weight) == ((weight, Kind.WEIGHT) in placement.away)
        moved.append(placement.read + placement.written)
    assert moved[0] > moved[1] > moved[2] > 0


@pytest.mark.long
@pytest.mark.parametrize("size", [6, 12])
def test_a_larger_batch_gets_room(folder, size):
    def job(run, model):
        seen = train(run, model, range(2))
        before = engine_of(run).offload and placement_of(run).needed
        seen += train(run, model, range(2), tokens=512), train(run, model, [3], batches=2)
        assert not before or 0 < placement_of(run).needed < before or size == 12
        return seen

    run, _ = assert_like_resident(folder, job, DEEP, memory=size * MIB)
    assert placement_of(run).away


@pytest.mark.long
def test_a_larger_evaluation_gets_room(folder):
    run = start(model := DEEP(), memory=3 * MIB, offload=folder)
    train(run, model)
    with torch.no_grad():
        loss_of(model, 0, tokens=512)  # over the budget, it would warn


@pytest.mark.long
@pytest.mark.parametrize("batches", [1, 2])
def test_too_small_a_budget_gives_the_least_that_would_do(folder, batches):
    with pytest.warns(UserWarning, match="cannot be met with any batch"):
        run = start(model := DEEP(), memory="100KiB", offload=folder)
    for _ in range(batches + 1):
        try:
            train(run, model, batches=batches, tokens=64)
        except torch.OutOfMemoryError as error:
            least = re.search(r"at least (\S+ \w+)\.", str(error))[1]
            run = start(model := DEEP(), memory=least, offload=folder)
    train(run, model, batches=batches, tokens=64)
    limit = engine_of(run).groups[0].memory.budget.limit
    assert limit < 2 * MIB
    run = start(model := DEEP(), memory=0.97 * limit, offload=folder)
    with pytest.raises(torch.OutOfMemoryError):
        train(run, model, batches=batches, tokens=64)


@pytest.mark.long
def test_a_loop_that_names_data_gets_no_false_alarm_of_edits(folder):
    run = start(model := DEEP(), memory=5 * MIB, offload=folder)
    for step in range(10):
        run.backward(loss := loss_of(model, step))
        run.step()
        loss.data.item()


def test_a_pass_holds_only_a_few_blocks(folder):
    run, held = start(model := Model(width=1024, depth=8), state="compact", offload=folder), []
    for block in model.blocks:
        block.register_forward_hook(lambda *_: held.append(resident(folder)))
        block.register_full_backward_hook(lambda *_: held.append(resident(folder)))
    train(run, model, [0], tokens=2)
    held.append(resident(folder))
    assert len(held) == 17 and mapped(folder) > 200 * MIB
    assert 0 < max(held) < placement_of(run).window + 24 * MIB < 64 * MIB, held


def test_the_state_of_a_block_that_is_most_of_the_model_leaves(folder):
    run = start(Model(depth=2, words=8000, tie="module"), offload=folder)
    assert placement_of(run).sizes[Kind.STATE] > 10 * 64 * 8000


def test_what_moves_most_stays_first():
    kinds = Kind.WEIGHT, Kind.STATE, Kind.GRADIENT
    items = [
        Item(i, kind, MIB, (i,) * (kind is not Kind.STATE)) for i in range(20) for kind in kinds
    ]
    demand = Demand(tuple(items), (1,) * 20)
    least = place(demand, None)
    assert (least.read, least.written) == (5 * 20 * MIB, 3 * 20 * MIB)
    assert place(demand, 0) == least and not place(demand, 60 * MIB).away
    some = place(demand, least.needed + 25 * MIB)
    assert some.needed <= least.needed + 25 * MIB and not some.sizes[Kind.WEIGHT]


JOB = """
import json, re, sys
from pathlib import Path
import torch
from offload.jobs import Model, from_file, loss_of, start, train

work, trained, precision, batches = Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
sizes = dict(width=512, depth=48, words=4096)

def size(field):
    return 1024 * int(re.findall(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[0])

def phases(model, memory):
    run = start(model, precision, state="compact", memory=memory, offload=work / "offload")
    yield "prepare"
    train(run, model, range(2), batches)
    run.backward(loss_of(model, 0))
    run.unscale()
    run.step()
    yield "train"
    with torch.no_grad():
        loss_of(model, 0)
    yield "evaluate"
    run.save(work / "run.pt")
    run.load(work / "run.pt")
    train(run, model, [0])
    yield "resume"

dtype = torch.bfloat16 if precision == "bf16" else torch.float16
list(phases(Model(width=512, depth=1, words=512).to(dtype), "1GiB"))  # imports and kernels
from_file(work / "base.safetensors", dtype, **sizes)
before, peaks = size("VmRSS"), {}
Path("/proc/self/clear_refs").write_text("5")
for phase in phases(from_file(work / "base.safetensors", dtype, [trained], **sizes), "48MiB"):
    peaks[phase] = size("VmHWM") - before
    Path("/proc/self/clear_refs").write_text("5")
print(json.dumps(peaks))
"""


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "job",
    [("", "bf16", 1), ("norm", "bf16", 1), ("", "fp16", 2)],
    ids=["every weight", "frozen", "scaled and accumulated"],
)
def test_every_phase_stays_within_the_budget(folder, tmp_path, job):
    """The weights alone take 104 MiB."""
    peaks = json.loads(python(JOB, tmp_path, *job, MALLOC_MMAP_THRESHOLD_="65536").stdout)
    assert len(peaks) == 4 and max(peaks.values()) < (48 + 32) * MIB, peaks


TRIMS = """
import sys
from pathlib import Path
import torch
from offload.jobs import from_file, start, train
from halfstep.memory import heap

work = Path(sys.argv[1])
model = from_file(work / "base.safetensors", trained=[""], width=1024, depth=24, words=512)
run = start(model, state="compact", memory="160MiB", offload=work / "offload")
train(run, model, range(3), tokens=256)
trims, trim = [], heap.trim
heap.trim = lambda: trims.append(trim())
train(run, model, [3], tokens=256)
print(len(trims), run.report().offloaded.read)
"""


@glibc
@pytest.mark.slow
@pytest.mark.long
def test_the_heap_has_room_to_use_its_free_blocks_again(folder, tmp_path):
    """After a trim, every temporary is faulted in anew."""
    trims, read = map(int, python(TRIMS, tmp_path).stdout.split())
    assert read > 0 and trims < 12


LARGE_HEAD = """
import sys
import torch
import transformers
import halfstep
from mappings import resident_peak
from halfstep.memory import heap

def train(memory, words, layers, steps):
    config = transformers.LlamaConfig(
        vocab_size=words, hidden_size=512, intermediate_size=1024, num_hidden_layers=layers,
        num_attention_heads=8,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters())
    run = halfstep.prepare(model, optimizer, precision="bf16", memory=memory, offload=sys.argv[1])
    for _ in range(steps):
        trims.clear()
        ids = torch.randint(words, (1, 512))
        run.backward(model(ids, labels=ids, use_cache=False).loss)
        run.step()

trims, trim = [], heap.trim
heap.trim = lambda: trims.append(trim())
train("min", 4096, 2, 2)  # loads the libraries
with resident_peak() as peak:
    train("350MiB", 49152, 16, 4)
print(len(trims), peak.rise)
"""


@glibc
@pytest.mark.slow
@pytest.mark.long
def test_a_head_that_needs_more_room_than_any_layer_stays_in_the_budget(folder):
    trims, rise = map(int, python(LARGE_HEAD, folder).stdout.split())
    assert trims > 0 and rise <= (1.15 * 350 + 32) * MIB
