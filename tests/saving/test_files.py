"""Saving never costs the old file, and a bad file never costs the run."""

import errno
import os
import signal

import numpy as np
import pytest
import torch
from support import full_run, mlp, prepare, python, train, unchanged
from torch import nn

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def path(tmp_path):
    run, model = full_run("fp16")
    train(run, model, range(2))
    run.save(tmp_path / "run.pt", extra="old")
    return tmp_path / "run.pt"


@pytest.fixture
def run():
    run, model = full_run("fp16", seed=1)
    train(run, model, [5])
    return run


@pytest.mark.slow
@posix
def test_a_process_killed_while_writing_leaves_the_old_file(path, run):
    code = """
        import resource, signal, sys, torch, halfstep

        run = halfstep.prepare(torch.nn.Linear(1000, 1000))
        # The system then ends the process on the spot, a quarter of the way through the file.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        run.save(sys.argv[1])
    """
    assert python(code, path, check=False).returncode == -signal.SIGXFSZ
    assert [file.stat().st_size for file in path.parent.iterdir() if file != path] == [10**6]
    assert run.load(path) == "old"


@posix
@pytest.mark.parametrize("room", [0, 5000, 500_000])
def test_a_full_disk_leaves_the_old_file_and_no_litter(room, path, run):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with unchanged(run), pytest.raises(OSError, match=r"unchanged\. Free some space") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            run.save(path, extra=torch.ones(250_000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert list(path.parent.iterdir()) == [path]
    assert run.load(path) == "old"


@pytest.mark.parametrize("extra", [nn.Identity(), lambda: 0, np.ones(2, object), (n for n in "ab")])
def test_what_could_not_be_loaded_is_refused_when_saving(extra, path, run):
    with pytest.raises(TypeError, match="Nothing was saved"):
        run.save(path, extra={"value": extra})
    assert list(path.parent.iterdir()) == [path]
    assert run.load(path) == "old"


def test_new_folders_links_and_numpy_numbers(path, run):
    run.save(str(target := path.parent / "a" / "b" / "run.pt"))
    (link := path.parent / "latest").symlink_to(target)
    run.save(link, extra={"loss": np.float32(0.5)})
    assert link.is_symlink()
    assert run.load(target) == {"loss": 0.5}
    with pytest.raises(IsADirectoryError, match="name of a file"):
        run.save(path.parent)


def test_loading_runs_no_code(path, run):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "ran"),)

    torch.save({**torch.load(path), "extra": Payload()}, path)
    with unchanged(run), pytest.raises(ValueError, match="would run code"):
        run.load(path)
    assert not (path.parent / "ran").exists()


def flip_a_weights_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["models"][0]["0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


def edited(change):
    def damage(path):
        change(state := torch.load(path))
        torch.save(state, path)

    return damage


def saved_by(model, kind=torch.optim.AdamW, order=list):
    optimizer = kind(order(list(model.parameters())))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return prepare(model, optimizer, "fp16", scheduler=scheduler).save


DAMAGE = {
    "missing": (lambda p: p.unlink(), "no file"),
    "empty": (lambda p: p.write_bytes(b""), "truncated"),
    "truncated": (lambda p: p.write_bytes(p.read_bytes()[:-100]), "truncated.*earlier one"),
    "flipped bit": (flip_a_weights_bit, "damaged"),
    "weights alone": (lambda p: torch.save(mlp().state_dict(), p), "not a saved halfstep run"),
    "newer": (edited(lambda s: s.update(version=99)), "newer.*Upgrade"),
    "no random state": (edited(lambda s: s.pop("random")), "incomplete"),
    "no scaler": (edited(lambda s: s.pop("scaler")), "incomplete"),
    "bad scale": (edited(lambda s: s["scaler"]["state"].update(scale=-1)), "scale"),
    "other names": (lambda p: saved_by(mlp())(p), "another model"),
    "other shapes": (
        edited(lambda s: s["models"][0].update({"4.bias": torch.ones(5)})),
        r"another model.*'4\.bias'",
    ),
    "other optimizer": (lambda p: saved_by(mlp(norm=True), torch.optim.SGD)(p), "'SGD'"),
    "other order": (lambda p: saved_by(mlp(norm=True), order=reversed)(p), "another order"),
    "no optimizer": (lambda p: prepare(mlp(norm=True)).save(p), "0 optimizers"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_file_is_refused_and_changes_nothing(name, path, run):
    damage, message = DAMAGE[name]
    damage(path)
    with unchanged(run), pytest.raises((ValueError, FileNotFoundError), match=message):
        run.load(path)
