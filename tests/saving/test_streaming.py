"""Saving, loading and exporting hold a few slices, and leave nothing of the run in the file."""

import pytest
import torch
from mappings import linux, resident, resident_peak
from support import assert_same, prepare
from torch import nn

from halfstep.saving import files
from halfstep.weights.slices import Streamed

WIDTH = 2048
SLICES = 24 << 20  # bytes; the masters alone take 48 MiB


class Noted(nn.Linear):
    def get_extra_state(self):
        return {"note": getattr(self, "note", torch.ones(3))}

    def set_extra_state(self, state):
        self.note = state["note"]


def start(width, state="exact", kind=torch.optim.AdamW, layer=nn.Linear):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer(width, width) for _ in range(3)), nn.BatchNorm1d(width))
    run = prepare(
        model, kind(model.parameters(), lr=0.01), "fp16" if width < 99 else "bf16", state=state
    )
    for weight in model.parameters():
        run.backward(weight.flatten()[:64].float().square().mean())
    run.step()
    return run, model


@linux
@pytest.mark.parametrize("state", ["exact", pytest.param("compact", marks=pytest.mark.long)])
def test_no_call_holds_more_than_a_few_slices(state, tmp_path):
    run, _ = start(WIDTH, state)
    run.average(0.9)
    with (tmp_path / "old.pt").open("wb") as file:  # as earlier releases wrote it
        torch.save(run.state_dict(), file)
    calls = {
        "save": lambda: run.save(tmp_path / "run.pt"),
        "load": lambda: run.load(tmp_path / "run.pt"),
        "load an old file": lambda: run.load(tmp_path / "old.pt"),
        "export": lambda: run.export(tmp_path / "weights"),
        "state_dict": run.state_dict,
    }
    fits = {}
    for name, call in calls.items():
        with resident_peak() as peak:
            call()
        fits[name] = peak.rise < SLICES or peak.rise
    assert fits.pop("state_dict") > SLICES
    assert fits == dict.fromkeys(fits, True)


class OwnLoading(torch.optim.RMSprop):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.kept = [entry["square_avg"] for entry in state_dict["state"].values()]


@linux
@pytest.mark.parametrize(("state", "kind"), [("compact", torch.optim.AdamW), ("exact", OwnLoading)])
def test_a_loaded_run_keeps_nothing_of_the_file(state, kind, tmp_path):
    run, model = start(64, state, kind, Noted)
    run.backward(model(torch.randn(4, 64)).square().mean())
    run.unscale()
    run.save(path := tmp_path / "run.pt", extra=torch.ones(3))
    expected = run.state_dict()
    extra = run.load(path)
    assert resident(tmp_path) == 0
    path.write_bytes(bytes(path.stat().st_size))
    assert_same((run.state_dict(), extra), (expected, torch.ones(3)))


@pytest.mark.long
def test_a_file_and_a_tensor_of_more_than_4_gib(tmp_path):
    part, count = torch.arange(1 << 20, dtype=torch.float32, device="cpu"), 1030
    large = Streamed(torch.Size([count, len(part)]), part.dtype, lambda: [part] * count)
    files.write(path := tmp_path / "run.pt", {"large": large, "after": part})
    found = files.read(path, mapped=["large"])
    path.unlink()
    assert_same((found["large"][-1], found["after"]), (part, part))
