"""Paddle's operators. The traces were recorded from the real ones."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from halfstep.compat.paddle import check_finite_and_unscale, update_loss_scaling

CASES = json.loads(Path(__file__).with_name("paddle_traces.json").read_text())["cases"]


class Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


KINDS = pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray, Foreign])


def state(scale, good=0, bad=0, dtype="f4"):
    return np.array(scale, dtype), np.array([good], "i4"), np.array([bad], "i4")


@KINDS
@pytest.mark.parametrize("case", CASES)
def test_the_recorded_traces(case, wrap):
    arrays = state(**case["start"])
    rule = {key: value for key, value in case.items() if key not in ("start", "steps")}
    for found, stop, *expected in case["steps"]:
        x, flag, stop = np.array([np.nan, 1], "f4"), np.array([found]), wrap(np.array(stop))
        xs = [wrap(x)]
        assert (
            update_loss_scaling(xs, wrap(flag), *map(wrap, arrays), **rule, stop_update=stop) is xs
        )
        assert [*(array.item() for array in arrays), not x.any()] == expected


@pytest.mark.parametrize(
    ("before", "found", "after"),
    [
        ((3e38, 1, 0), False, (np.float32(3e38), 0, 0)),
        ((0.25, 0, 0), True, (1, 0, 0)),
        ((0.25, 1, 0), False, (0.5, 0, 0)),
        ((8, 2, 0), False, (8, 3, 0)),
        ((8, 5, 1), True, (8, 0, 2)),
        ((np.inf, 0, 0), True, (np.inf, 0, 0)),
        ((np.nan, 0, 0), True, (np.nan, 0, 0)),
    ],
)
def test_the_edges_of_the_rule(before, found, after):
    arrays = state(*before)
    update_loss_scaling([np.ones(1, "f4")], np.array(found), *arrays, 2, 1, 2, 0.5)
    np.testing.assert_equal([array.item() for array in arrays], list(after))


def test_the_ratio_is_fp32_even_for_an_fp64_scale():
    scale, *counts = state(1000.1, dtype="f8")
    update_loss_scaling([np.ones(1)], np.array(True), scale, *counts, 2, 1, 2, 0.8)
    assert scale == 1000.1 * float(np.float32(0.8))


@KINDS
def test_unscaling_multiplies_by_the_reciprocal(wrap):
    x, scale = np.array([5], "f4"), np.array([3], "f4")
    _, found = check_finite_and_unscale([wrap(x)], wrap(scale))
    assert (x.item(), scale.item(), found.tolist()) == (float(np.float32(1.6666667461)), 3, [False])
    bits = torch.tensor([6.0]).bfloat16().view(torch.uint16)
    check_finite_and_unscale([wrap(bits.numpy())], wrap(scale))
    assert bits.view(torch.bfloat16).item() == 2


def test_the_result_is_what_is_checked():
    xs = [np.array([6e4], "f2"), np.arange(4, dtype="f2")[::-2]]
    assert check_finite_and_unscale(xs, np.float32(0.5))[1].tolist() == [True]
    assert xs[1].tolist() == [6, 2]


def test_bad_arguments_change_nothing():
    x, (scale, good, bad) = np.ones(2, "f4"), state(8)
    good_call = [[x], np.array(True), scale, good, bad]
    for place, value in [
        (0, []),
        (0, [x, np.ones(1)]),
        (0, [x, np.broadcast_to(x, (2, 2))]),
        (1, np.array([True, True])),
        (1, np.array(1)),
        (2, np.array(8.0)),
        (4, np.array([0])),
    ]:
        with pytest.raises(ValueError, match="must"):
            update_loss_scaling(*good_call[:place], value, *good_call[place + 1 :], 1, 1, 2, 0.5)
    assert (x.tolist(), scale.item()) == ([1, 1], 8)
