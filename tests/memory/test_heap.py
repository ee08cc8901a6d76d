"""When freed host memory goes back to the system."""

from contextlib import ExitStack

import pytest
import torch
from mappings import glibc, status_bytes

from halfstep.memory.heap import Heap

MIB = 2**20
pytestmark = glibc


def frees_a_littered_heap(work):
    """Whether `work` hands back 60 MiB of free blocks."""
    blocks = [b"x" * (64 << 10) for _ in range(1024)]
    blocks = blocks[15::16]  # these keep the others from the heap's top, which glibc does free
    before = status_bytes("VmRSS")
    work()
    return before - status_bytes("VmRSS") > 48 * MIB


@pytest.mark.parametrize(
    ("limit", "coming", "is_trimmed"), [(8, 0, True), (1024, 0, False), (1024, 1100, True)]
)
def test_freed_blocks_go_back_to_the_system_only_near_the_limit(limit, coming, is_trimmed):
    def checks():
        heap.check()
        heap.allow_for(coming * MIB)  # too soon for another look, were it not news
        heap.check()

    heap = Heap(limit * MIB, on_host=True)
    heap.begin(0)
    assert frees_a_littered_heap(checks) == is_trimmed


@pytest.mark.parametrize("is_regions_own", [False, True])
def test_a_region_keeps_room_only_for_the_operations_of_regions(is_regions_own):
    def check_in_region():
        with heap.in_region([]):
            heap.check()

    def check_after_region():
        check_in_region()
        heap.check()  # too soon for another look, had it not left the region

    heap = Heap(1024 * MIB, on_host=True)
    heap.begin(0)
    with ExitStack() as place:
        if is_regions_own:
            place.enter_context(heap.in_region([]))
        heap.allow_for(1100 * MIB)
    assert frees_a_littered_heap(check_in_region) == is_regions_own
    heap.begin(0)
    assert frees_a_littered_heap(check_after_region)


@pytest.mark.parametrize("outside", [None, "before", "after"])
def test_backward_makes_room_for_the_nodes_outside_the_regions(outside):
    heap, regions, x = Heap(1024 * MIB, on_host=True), [], torch.ones((), requires_grad=True)
    heap.begin(0)
    heap.allow_for(1100 * MIB)
    x = x.cos() if outside == "before" else x
    for _ in range(2):
        with heap.in_region(regions):
            x = x.sin().exp()
    x = x.cos() if outside == "after" else x
    with ExitStack() as hooks:
        heap.watch_backward(x, regions, hooks, is_measured=True)
        assert frees_a_littered_heap(x.backward) == (outside is not None)
