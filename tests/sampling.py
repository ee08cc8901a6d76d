"""Fewer of the cases that repeat each other, unless pytest was given --all."""

import itertools
import os
import random

# In the environment, so that ranks inherit them.
_ALL, _SEED = "TESTS_ALL", "TESTS_SEED"


def configure(everything, seed):
    os.environ.update({_ALL: "1" * everything, _SEED: str(seed)})


def share_of(count):
    """Of a property's random examples."""
    return count if os.environ.get(_ALL) else count // 2


def varied(rows, draw):
    """The places of a third of the rows. With several columns, they hold every value of each."""
    unseen = {}
    for place in draw.sample(range(len(rows)), len(rows)):
        values = list(enumerate(map(id, rows[place])))
        pairs = set(itertools.combinations(values, 2))
        unseen[place] = set(values if pairs else ()), pairs
    chosen = []
    while 3 * len(chosen) < len(rows) or any(values for values, _ in unseen.values()):
        chosen.append(max(unseen, key=lambda place: [*map(len, unseen[place])]))
        seen = unseen.pop(chosen[-1])
        for values, pairs in unseen.values():
            values -= seen[0]
            pairs -= seen[1]
    return sorted(chosen)


def product(*choices):
    """For a loop, what the mark `sampled` is for a test. Every rank gets the same rows."""
    rows = list(itertools.product(*choices))
    if os.environ.get(_ALL):
        return rows
    return [rows[place] for place in varied(rows, random.Random(os.environ.get(_SEED, "0")))]
