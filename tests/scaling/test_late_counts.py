"""The count of skipped steps, when it arrives late as it does from a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfstep.scaling import skips


@given(st.lists(st.integers(0, 14), max_size=6), st.integers(1, 6), st.integers(0, 3))
def test_a_streak_is_noticed_no_earlier_than_the_limit_and_soon_after(streaks, limit, lag):
    class Late(skips.Reading):
        asked = 0

        def result(self):
            self.asked += 1
            return super().result() if self.asked > lag else None

    watch = skips.SkipWatch(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(skips, "Reading", Late)
        for count in [count for streak in streaks for count in range(streak + 1)]:
            if watch.reached(torch.tensor(count), limit):
                assert count >= limit
                break
            assert count < limit + 2 * lag
