"""`frozen=False` leaves out exactly what a new process has already."""

import pytest
import torch
from support import assert_same, prepare, unchanged
from torch import nn


def start(precision="bf16", seed=0, edit=lambda model: None):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)), nn.BatchNorm1d(256))
    model[2].weight = model[0].weight
    model[:3].requires_grad_(False)
    torch.manual_seed(seed)
    model.append(nn.Linear(256, 2))
    edit(model)
    return prepare(model, torch.optim.AdamW(model[3:].parameters()), precision), model


def step(run, model):
    run.backward(model(torch.eye(256)[:8]).square().mean())
    run.step()


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_base_is_left_out_and_the_run_resumes_bit_for_bit(precision, tmp_path):
    run, model = start(precision)
    step(run, model)
    run.save(path := tmp_path / "run.pt", extra=7, frozen=False)
    assert path.stat().st_size < 256 * 256
    step(run, model)
    resumed, twin = start(precision, seed=1)
    assert resumed.load(path) == 7
    step(resumed, twin)
    torch.manual_seed(0)
    assert_same(resumed.state_dict(), run.state_dict())
    resumed.save(path, frozen=False)
    assert path.stat().st_size < 256 * 256


def nudge(model):
    model[1].weight.data[200, 3] += 1
    model[2].bias.data[0] += 1


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        (nudge, "other values"),
        (lambda m: setattr(m[1], "weight", nn.Parameter(torch.ones(2, 2), False)), r"\[2, 2\]"),
    ],
)
def test_another_base_is_refused_by_its_first_other_weight(edit, difference, tmp_path):
    start()[0].save(path := tmp_path / "run.pt", frozen=False)
    run, _ = start(seed=1, edit=edit)
    with (
        unchanged(run),
        pytest.raises(ValueError, match=rf"'1\.weight' is the first.*{difference}"),
    ):
        run.load(path)


@pytest.mark.filterwarnings("ignore:Something has written")
def test_a_frozen_weight_that_was_edited_is_saved(tmp_path):
    run, model = start()
    nudge(model)  # through `.data`, where no version counter sees it
    run.save(path := tmp_path / "run.pt", frozen=False)
    saved = torch.load(path)
    assert {"1.weight", "2.bias"} <= saved["models"][0].keys()
    assert {"0.weight", "2.weight"} <= saved["frozen"][0].keys()
    resumed, _ = start(seed=1)
    resumed.load(path)
    assert_same(resumed.export(), run.export())


def test_a_base_in_a_wider_dtype_is_the_same_if_it_rounds_to_it(tmp_path):
    (narrow, _), (wide, _) = start("bf16"), start("fp32", seed=1)
    narrow.save(path := tmp_path / "run.pt", frozen=False)
    wide.load(path)
    assert_same(wide.export()["4.weight"], narrow.export()["4.weight"])
    wide.save(path, frozen=False)
    with pytest.raises(ValueError, match="it was fp32, and is bf16"):
        narrow.load(path)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_frozen_weight_that_was_replaced_in_fp32_is_not_rounded(frozen, tmp_path):
    run, model = start()
    model[1].weight.data = values = torch.randn(256, 256)
    run.save(path := tmp_path / "run.pt", frozen=frozen)
    resumed, twin = start(seed=1)
    resumed.load(path)
    assert_same(twin[1].weight.detach(), values)
    step(resumed, twin)
