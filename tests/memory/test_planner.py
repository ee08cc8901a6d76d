"""The planner, on programs whose costs are given."""

from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.memory.planner import Call, Option, plan, rank_options
from halfstep.memory.program import SOURCE, Operation, Program


def chain(*inputs, seconds):
    """Operation i reads the values `inputs[i]` and makes value i + 1. Value 0 is the input."""
    program = Program()
    program.seconds = seconds
    program.producers = [SOURCE, *range(len(inputs))]
    program.operations = [
        Operation(None, [], {}, list(reads), [(0, i + 1)], [], None)
        for i, reads in enumerate(inputs)
    ]
    return program


def test_a_product_is_kept_before_its_cheap_activation():
    call = Call("block", 0, {1: 100, 2: 100}, chain([0], [1], seconds=[10.0, 1.0]), start=0)
    rank_options([call])
    assert plan([call], [0], 150) == {"block": {1}}


def test_results_that_spare_a_product_only_together_are_kept_together():
    # 2 and 3 come from an unsaved product; 4 stands alone.
    program = chain([0], [1], [1], [0], seconds=[10.0, 0.1, 0.1, 1.0])
    call = Call("block", 0, {2: 100, 3: 100, 4: 100}, program, start=0)
    rank_options([call])
    assert plan([call], [0], 200) == {"block": {2, 3}}


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(1, 50), max_size=4), min_size=1, max_size=5),
    st.data(),
)
def test_no_stretch_passes_the_limit_and_nothing_more_would_fit(regions, data):
    count = 2 * len(regions) + 1
    peaks = data.draw(st.lists(st.integers(0, 100), min_size=count, max_size=count))
    limit = data.draw(st.integers(100, 300))
    calls = [
        Call(i, 0, dict(enumerate(sizes)), None, start=i + 1, end=count - 1 - i)
        for i, sizes in enumerate(regions)
    ]
    for call in calls:
        call.options = [Option((v,), size, 1 / (v + 1)) for v, size in call.sizes.items()]
    kept = plan(calls, peaks, limit)
    totals = [
        peak + sum(c.sizes[v] for c in calls if c.start <= at < c.end for v in kept[c.key])
        for at, peak in enumerate(peaks)
    ]
    assert max(totals) <= limit
    for call in calls:
        for value in call.sizes.keys() - kept[call.key]:
            assert max(totals[call.start : call.end]) + call.sizes[value] > limit
