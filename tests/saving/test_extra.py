"""NumPy's arrays, and the states of NumPy's and Python's generators, come back usable."""

import random

import numpy as np
import pytest
import torch
from support import mlp, prepare


@pytest.fixture
def through_a_file(tmp_path):
    def send(extra):
        run, allowed = prepare(mlp()), torch.serialization.get_safe_globals()
        run.save(tmp_path / "run.pt", extra=extra)
        torch.load(tmp_path / "run.pt", weights_only=True)
        found = run.load(tmp_path / "run.pt")
        assert set(torch.serialization.get_safe_globals()) == set(allowed)
        return found

    return send


@pytest.mark.parametrize("legacy", [True, False])
def test_the_global_generators_go_on_where_they_were(legacy, through_a_file):
    def draw():
        return np.random.randn(3).tolist(), random.gauss(0, 1)

    draw()  # each now holds back one normal number
    saved = through_a_file([np.random.get_state(legacy=legacy), random.getstate()])
    expected = draw()
    np.random.set_state(saved[0])
    random.setstate(saved[1])
    assert draw() == expected


@pytest.mark.parametrize("kind", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_a_generator_goes_on_where_it_was(kind, through_a_file):
    first, second = (np.random.Generator(getattr(np.random, kind)(seed)) for seed in (1, 2))
    second.bit_generator.state = through_a_file({"state": first.bit_generator.state})["state"]
    assert second.random(5).tolist() == first.random(5).tolist()


def test_arrays_keep_their_dtypes_shapes_and_values(through_a_file):
    arrays = [
        np.arange(24).reshape(2, 3, 4).T[::-1],
        np.array(2.5),
        np.zeros((0, 3), np.float16),
        np.array([True, False]),
        np.arange(3, dtype=">u4"),
        np.array(["a", "bcd"]),
        np.array(["2020-01-02"], "datetime64[D]"),
        np.array([(1, (2.0, 3.0))], [("a", "i1"), ("b", "f8", 2)]),
        np.broadcast_to(1j, (2, 2)),
    ]
    for found, expected in zip(through_a_file(arrays), arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.flags.writeable


@pytest.mark.parametrize(
    "value", [np.array([None]), np.ma.masked_equal([1, 2], 1), np.random.default_rng(0)]
)
def test_what_is_more_than_its_bytes_is_refused(value, through_a_file):
    with pytest.raises(TypeError, match="Nothing was saved"):
        through_a_file(value)


def test_a_file_cannot_pass_bytes_off_as_objects(through_a_file):
    forged = {"halfstep.ndarray": torch.ones(8, dtype=torch.uint8), "dtype": "|O", "shape": (1,)}
    with pytest.raises(ValueError, match="damaged"):
        through_a_file(forged)
