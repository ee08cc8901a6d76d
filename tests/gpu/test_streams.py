"""On the simulated device, each missing piece of synchronization gives a wrong value."""

import copy
import gc
import warnings

import pytest
import simulated
import torch
from support import gradients
from torch import nn

import halfstep
from halfstep.devices import streams

MOVES = {"kernel": lambda x: x * 1, "copy": lambda x: torch.empty_like(x).copy_(x)}


def omitting(*names):
    """With nothing left out a test also holds on a real GPU, where a race may go either way."""
    faulty = [pytest.param(name, marks=pytest.mark.simulated) for name in names]
    return pytest.mark.parametrize("omitted", [None, *faulty])


def values(device="cuda"):
    return torch.arange(1000.0, device=device)


def is_right(found):
    return found.cpu().equal(values("cpu"))


@pytest.mark.parametrize("move", MOVES)
@omitting("wait_stream", "wait_event", "record_stream")
def test_work_on_a_side_stream(omitted, move):
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), values()
    if omitted != "wait_stream":
        side.wait_stream(main)
    with torch.cuda.stream(side):
        y = MOVES[move](x)
    if omitted != "record_stream":
        x.record_stream(side)
    del x
    if omitted != "wait_event":
        main.wait_event(side.record_event())
    assert is_right(y) == (omitted is None)


@omitting("wait")
def test_overwriting_what_a_side_stream_reads(omitted):
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), values()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        y = x.clone()
    if omitted is None:
        main.wait_stream(side)
    x.zero_()
    torch.cuda.synchronize()
    assert is_right(y) == (omitted is None)


@omitting("record_stream")
def test_freeing_a_side_streams_memory_that_the_default_stream_reads(omitted):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = values()
    main.wait_stream(side)
    y = x.clone()
    if omitted is None:
        x.record_stream(main)
    del x
    with torch.cuda.stream(side):
        reusing = values()
    torch.cuda.synchronize()
    assert (is_right(y) and is_right(reusing)) == (omitted is None)


@omitting("event", "the host's wait")
def test_reading_a_copy_to_the_host(omitted):
    host = values().to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event()
    if omitted is None:
        copied.synchronize()
    elif omitted == "the host's wait":
        torch.cuda.current_stream().wait_event(copied)  # holds back only the device
    assert is_right(host) == (omitted is None)


@omitting("event")
def test_reusing_pinned_memory_after_a_copy_from_it(omitted):
    host = values("cpu").pin_memory()
    x = host.to("cuda", non_blocking=True)
    if omitted is None:
        torch.cuda.current_stream().record_event().synchronize()
    host.zero_()
    assert is_right(x) == (omitted is None)


@pytest.mark.simulated
def test_streams_may_write_different_parts_of_a_tensor():
    source, target = values(), torch.empty(1000, device="cuda")
    with simulated.counting() as counted:
        for part in (slice(500), slice(500, None)):
            (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                target[part] = source[part]
        torch.cuda.synchronize()
    assert is_right(target) and counted.races == 0


def leave_out(name, monkeypatch):
    if name is not None:
        owner = torch.Tensor if name == "record_stream" else torch.cuda.Stream
        monkeypatch.setattr(owner, name, lambda *_: None)


@omitting("wait_stream", "wait_event", "record_stream")
def test_the_link_needs_all_its_synchronization_and_no_more(omitted, monkeypatch):
    leave_out(omitted, monkeypatch)
    link = streams.link_to(torch.device("cuda", 0))
    with simulated.never_waiting():
        host, _ = link.to_host(values())  # which is freed at once
        back, ticket = link.to_device(host)
        link.wait(ticket)
    assert is_right(back) == (omitted is None)


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.two_gpus)])
@omitting("wait_stream", "wait_event")
def test_offloading_changes_no_gradient(omitted, device, monkeypatch):
    def is_exact():
        blocks = [nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)) for _ in range(4)]
        model, x = nn.Sequential(*blocks).to(device), torch.randn(256, 64, device=device)
        plain = copy.deepcopy(model)
        for block in blocks:
            halfstep.recompute(block, offload=True)
        for each in (model, plain):
            for _ in range(1 if omitted else 3):
                each(x).square().sum().backward()
        return all(map(torch.equal, gradients(model).values(), gradients(plain).values()))

    leave_out(omitted, monkeypatch)
    with warnings.catch_warnings(action="ignore" if omitted else "error"):
        try:
            assert is_exact() == (omitted is None)
        except RuntimeError as error:  # halfstep's own check of a replay may notice first
            assert omitted and "other values" in str(error)
        gc.collect()  # or it warns of that, when the model is freed


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.two_gpus)])
def test_a_reading_is_the_value_as_it_was_and_never_waits(device):
    count = torch.full((), 7, device=device)
    with simulated.never_waiting():
        reading = streams.Reading(count)
        count += 1
        assert reading.result() in (None, 7)
    torch.cuda.synchronize(device)
    assert reading.result() == 7


def test_a_reading_has_no_result_while_the_device_lags():
    with simulated.lagging():
        reading = streams.Reading(torch.full((), 7, device="cuda"))
        assert [reading.result() for _ in range(3)] == [None] * 3
    assert [reading.result() for _ in range(2)] == [None, 7]


@pytest.mark.simulated
def test_a_reading_that_did_not_ask_its_event_would_be_wrong(monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "query", lambda event: True)
    assert streams.Reading(torch.full((), 7, device="cuda")).result() != 7
