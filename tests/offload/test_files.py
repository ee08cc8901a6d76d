"""The folder and the checkpoint's files: what is refused, and what goes wrong during a run."""

import gc
import os
import signal
import stat
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from offload.jobs import (
    MIB,
    Model,
    assert_like_resident,
    from_file,
    lies_in,
    loss_of,
    mapped,
    resident,
    start,
    train,
)
from safetensors.torch import save_file
from support import assert_same, python

SIZE = r"needs (up to )?[\d.]+ [KM]iB"


@contextmanager
def no_room():
    """No file can grow, as on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def open_files(folder):
    links = Path("/proc/self/fd").iterdir()
    return [link for link in links if os.path.realpath(link).startswith(str(folder))]


def assert_refused(kind, words, **options):
    model = Model()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(kind, match=words):
        start(model, **options)
    assert_same(dict(model.state_dict()), before)
    train(start(model), model, [0])


@pytest.mark.parametrize(
    ("target", "kind", "words"),
    [(True, TypeError, "a folder"), (" ", ValueError, "a folder"), ("CPU", ValueError, "device=")],
)
def test_a_wrong_target_is_refused(folder, target, kind, words):
    assert_refused(kind, words, offload=target)


def test_a_folder_in_ram_is_refused(folder):
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("there is no tmpfs")
    folder.symlink_to("/dev/shm")
    assert_refused(ValueError, f"in RAM .*{SIZE}", offload=folder / "halfstep-test")
    assert not (folder / "halfstep-test").exists()


def test_a_folder_that_cannot_be_written_is_refused(folder):
    folder.touch()
    assert_refused(OSError, f"it is a file.*{SIZE}", offload=folder)
    folder.unlink()
    folder.mkdir(0o500)
    if os.geteuid():
        assert_refused(OSError, f"cannot be written.*{SIZE}", offload=folder)


def test_too_small_a_folder_is_refused(folder):
    model = Model()
    with no_room(), pytest.raises(OSError, match=f"no room.*{SIZE}"):
        start(model, offload=folder)
    assert_same(model.state_dict(), Model().state_dict())


def test_an_optimizer_that_needs_all_its_state_at_once_is_refused(folder):
    options = {"offload": folder, "memory": MIB}
    model = Model()
    with pytest.raises(ValueError, match="RMSprop steps all its weights at once"):
        start(model, kind=torch.optim.RMSprop, **options)
    with pytest.warns(UserWarning, match="RMSprop steps all its weights at once"):
        start(model, kind=torch.optim.RMSprop, offload=folder)


@pytest.mark.long
def test_a_disk_that_fills_loses_nothing(folder):
    def job(run, model):
        train(run, model, range(1), batches=2)  # compiles the kernels, which writes files
        model.blocks.requires_grad_(True)
        if lies_in(folder, model.head.weight):
            with no_room(), pytest.raises(OSError, match="no room"):
                train(run, model)
        return train(run, model)

    outcomes = []
    for options in ({}, {"offload": folder}):
        model = Model(width=256)
        optimizer = torch.optim.AdamW(model.parameters())
        model.blocks.requires_grad_(False)
        run = start(model, kind=lambda *_, **__: optimizer, **options)  # noqa: B023
        outcomes.append((job(run, model), run.state_dict()))
    assert_same(*outcomes)


def test_files_are_private_and_nameless_and_go_with_the_run(folder):
    first, second = Model(), Model()
    runs = [start(model, offload=folder) for model in (first, second)]
    for run, model in zip(runs, (first, second), strict=True):
        torch.manual_seed(2)
        train(run, model)
    assert_same(runs[0].export(), runs[1].export())
    facts = [link.stat() for link in open_files(folder)]
    assert facts and {(stat.S_IMODE(each.st_mode), each.st_nlink) for each in facts} == {(0o600, 0)}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and not list(folder.iterdir())
    runs[0].detach()
    del runs, run, model, second
    gc.collect()
    assert not mapped(folder) and not open_files(folder)


@pytest.mark.long
def test_the_files_do_not_grow(folder, tmp_path):
    run, sizes = start(model := Model(width=256), offload=folder), []
    for _ in range(4):
        train(run, model, range(2), batches=2)
        run.save(tmp_path / "run.pt")
        run.load(tmp_path / "run.pt")
        sizes.append(mapped(folder))
    assert sizes[1] == sizes[3]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_cannot_change_the_run_or_use_its_changing_weights(folder):
    run = start(model := Model(), offload=folder)
    weight, before = model.blocks[1].up.weight, run.export()
    if not (child := os.fork()):
        refused = 0
        try:
            weight.data.zero_()
            for use in (model.state_dict, partial(loss_of, model, 0), run.step):
                with pytest.raises(RuntimeError, match="forked"):
                    use()
                refused += not weight.any()
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3 and lies_in(folder, weight)
    assert_same(run.export(), before)


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base.safetensors"


def test_frozen_weights_stay_in_their_file(folder, base):
    _, model = assert_like_resident(folder, train, partial(from_file, base, width=256))
    gc.collect()
    assert all(lies_in(base, block.up.weight) for block in model.blocks) and not mapped(folder)
    assert not lies_in(base, model.blocks[0].norm.weight)


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["torch", "numpy", "load"])
def test_an_edit_is_kept_and_never_reaches_the_file(folder, base, way):
    def job(run, model):
        train(run, model, [0])
        weight = model.blocks[2].up.weight
        if way == "load":
            model.load_state_dict({"blocks.2.up.weight": -weight}, strict=False)
        else:
            (weight.numpy() if way == "numpy" else weight)[100:200] = 0
        return train(run, model)

    make = partial(from_file, base, torch.float32, width=256)
    make()
    before = base.read_bytes()
    _, model = assert_like_resident(folder, job, make, "fp32")
    assert base.read_bytes() == before and lies_in(folder, model.blocks[2].up.weight)


def test_an_array_that_shares_a_weight_goes_on_sharing_it(folder, base):
    run = start(model := from_file(base, torch.float32, width=256), "fp32", offload=folder)
    array = model.blocks[2].up.weight.numpy()
    for row in (100, 300):
        array[row] = 7
        train(run, model, [row])
    assert model.blocks[2].up.weight[[100, 300]].eq(7).all()


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))


CHANGES = {
    "removed": os.remove,
    "saved again": lambda path: save_file({"other": torch.ones(1)}, path),
    "overwritten": overwrite,
    "cut short": lambda path: os.truncate(path, 0),
    "by another process": lambda path: subprocess.run(["cp", __file__, path], check=True),
}


@pytest.mark.sampled
@pytest.mark.parametrize("memory", ["min", "1GiB"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_may_change_during_a_pass(folder, tmp_path, change, memory):
    outcomes = []
    for name, options in {"plain": {}, "base": {"offload": folder, "memory": memory}}.items():
        path = tmp_path / f"{name}.safetensors"
        run = start(model := from_file(path, depth=3), **options)
        model.blocks[1].up.weight[3] = 0
        loss = loss_of(model, 0)
        if options:
            CHANGES[change](path)
        run.backward(loss)
        run.step()
        outcomes.append((train(run, model), run.export()))
    assert_same(*outcomes)


@pytest.mark.long
def test_torch_may_save_over_the_file_that_it_mapped(folder, tmp_path):
    torch.save(Model().bfloat16().state_dict(), path := tmp_path / "base.pt")
    model = Model().requires_grad_(False)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    model.head.requires_grad_(True)
    train(start(model, offload=folder), model)
    torch.save(model.state_dict(), path)
    assert_same(torch.load(path)["words.weight"], Model().bfloat16().words.weight.detach())


def test_a_file_that_is_open_for_writing_is_copied(folder, base):
    model = from_file(base, width=256)
    expected = model.blocks[0].up.weight.clone()
    with open(base, "r+b") as file:
        with pytest.warns(UserWarning, match="are copied"):
            run = start(model, offload=folder)
        file.truncate(0)
    train(run, model)
    assert torch.equal(model.blocks[0].up.weight, expected) and not resident(base)


KILLED = """
import os, signal, sys, threading
from offload.jobs import Model, start, train
run = start(model := Model(width=256), offload=sys.argv[1])
train(run, model)
run.save(sys.argv[2])
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
while True:
    run.save(sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_run_leaves_its_last_save_and_nothing_else(folder, tmp_path):
    assert python(KILLED, folder, tmp_path / "run.pt", check=False).returncode == -signal.SIGKILL
    assert not list(folder.iterdir())
    train(plain := start(model := Model(width=256)), model)
    run = start(Model(width=256), offload=folder)
    run.load(tmp_path / "run.pt")
    assert_same(run.export(), plain.export())
