"""Compact Muon learns real text as well as torch's does in fp32: the benchmark, at a small size."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_loss_ends_within_one_percent_of_fp32s(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("convergence")
    size = {"steps": 200, "width": 64, "depth": 1}
    expected = benchmark.muon_loss(None, **size)
    assert expected < 2.6  # it starts near ln 256 = 5.5
    found = benchmark.muon_loss({"precision": "bf16", "state": "compact"}, **size)
    assert found == pytest.approx(expected, rel=0.01)
