"""Compare each replay with its forward pass, by checksums, without making the host wait.

On the CPU a checksum is a number, and a difference raises at once. On a device it is a short
tensor. The comparison runs there too, and its result is read when it has arrived. Until then a run
skips its steps on the device, and whatever saves the weights waits for the result.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from halfstep import devices, errors, internals
from halfstep.devices.streams import Reading
from halfstep.kernels import checksums
from halfstep.memory import storages
from halfstep.wrappers import Layer

_COLLECTED = "halfstep.replay_checksums"
_AFTERMATH = (
    " On a GPU this is found out late. run.step() has skipped every step since, but an optimizer "
    "that steps by itself has used those gradients: go back to the last checkpoint then."
)


def checksum_on_device(storage: UntypedStorage) -> Tensor:
    layout = checksums.columns(0, storage.nbytes())
    return storages.view(storage, layout).sum(0, dtype=layout[0])


def mismatch(region: str, aftermath: str = "") -> RuntimeError:
    return RuntimeError(
        f"Replaying {region} gave other values than its forward pass, so its gradients are wrong. "
        "A custom kernel writes in place inside the region: give it a clone of its input. Or an "
        "input or a weight was modified in place through `.data`, NumPy or a custom kernel, or a "
        "setting such as the thread count has changed: make such changes after backward. Or "
        "another thread drew from torch's global generator: give it a torch.Generator of its own."
        + aftermath
    )


class Pair(NamedTuple):
    """The checksums of one value on a device."""

    region: str
    original: Tensor
    replayed: Tensor


class _Comparison:
    """Of some pairs on one device. It takes the same few launches however many they are."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._lengths = [(pair.region, len(pair.original)) for pair in pairs]
        _, *sides = zip(*pairs, strict=True)
        first, second = (side[0] if len(side) == 1 else torch.cat(side) for side in sides)
        self._equal = torch.eq(first, second)  # smaller than the pairs, and it outlasts its pass
        self.matched = self._equal.all()
        self.reading: Reading | None = None
        if devices.is_capturing(first.device):  # a captured graph runs without the host
            internals.assert_later(self.matched, "A replay gave other values than its forward pass")
        else:
            self.reading = Reading(self.matched)

    def error(self) -> RuntimeError:
        """Names the first region that differed, which is worth a wait."""
        with storages.unobserved():
            regions, lengths = zip(*self._lengths, strict=True)
            parts = zip(regions, self._equal.cpu().split(lengths), strict=True)
            wrong = (region for region, equal in parts if not equal.all())
            return mismatch(next(wrong), _AFTERMATH)


def _compare(pairs: Sequence[Pair]) -> list[_Comparison]:
    by_device: dict[torch.device, list[Pair]] = {}
    for pair in pairs:
        by_device.setdefault(pair.original.device, []).append(pair)
    with storages.unobserved():
        return [each for each in map(_Comparison, by_device.values()) if each.reading is not None]


class Checks:
    """The comparisons of one run, or of one region outside any, whose results are still unread."""

    def __init__(self) -> None:
        self.unread: list[_Comparison] = []
        self._last_look: Any = None

    def add(self, pairs: list[Pair]) -> None:
        """Those of one replay. A difference that is known when backward ends is raised by it."""
        collected: Any = internals.scoped_value(_COLLECTED)
        if collected is not None:
            collected += pairs
        elif internals.in_backward():
            internals.after_backward(functools.partial(self._end_backward, _compare(pairs)))
        else:
            self._end_backward(_compare(pairs))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Around a run's backward: compare all its replays at once. The run asks for `error`."""
        pairs: list[Pair] = []
        try:
            with internals.scoping(_COLLECTED, pairs):
                yield
        finally:
            self._expect(_compare(pairs) if pairs else [])

    def error(self, *, wait: bool = False) -> RuntimeError | None:
        """For the first difference that has arrived. It is given only once."""
        if (error := _first_error(self.unread, wait)) is not None:
            self.unread.clear()
        return error

    def check(self, *, wait: bool = False) -> None:
        """Raise the `error`, if there is one."""
        if (error := self.error(wait=wait)) is not None:
            raise error

    def vetoed(self, applied: Tensor) -> Tensor:
        """A step's verdict, made false on the device if an unread comparison has failed."""
        for comparison in self.unread:
            applied = applied & comparison.matched.to(applied.device)
        return applied

    def close(self) -> None:
        """Nobody will look again, so wait, and warn."""
        _warn(self.unread)
        self.unread.clear()

    def _end_backward(self, comparisons: list[_Comparison]) -> None:
        self._expect(comparisons)
        self.check()

    def _expect(self, comparisons: list[_Comparison]) -> None:
        self.unread += comparisons
        if comparisons and self._last_look is None:  # when the model is freed, or Python exits
            self._last_look = weakref.finalize(self, _warn, self.unread)


def _first_error(unread: list[_Comparison], wait: bool) -> RuntimeError | None:
    """Forgets those that have matched."""
    while unread:
        assert unread[0].reading is not None
        if devices.is_capturing(unread[0].matched.device):
            break
        with storages.unobserved():
            matched = int(unread[0].reading.tensor()) if wait else unread[0].reading.result()
        if not matched:
            return None if matched is None else unread[0].error()
        del unread[0]
    return None


def _warn(unread: list[_Comparison]) -> None:
    if (error := _first_error(unread, wait=True)) is not None:
        errors.warn(str(error))


class WarnsBeforeSaving(Layer):
    """On the `state_dict` of a run's model. The steps were skipped, so the weights may be saved."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _warn(self._checks.unread)  # they stay unread, so that the step under way is skipped too
        return self.inner(*args, **kwargs)


class RefusesToSave:
    """A `state_dict` hook for a region outside any run, whose optimizer asks nobody.

    A layer would do, but for its reference cycle, which fairscale's wrapper must not have.
    """

    def __init__(self, checks: Checks) -> None:
        self._checks = checks

    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        self._checks.check(wait=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling the module saves it too. The copy gets a builtin that ignores its arguments."""
        self._checks.check(wait=True)
        return getattr, ("", "format")
