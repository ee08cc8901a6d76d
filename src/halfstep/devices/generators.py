"""The default random generators of all devices, and their state in a saved run."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

_KINDS = ("cuda", "xpu", "mps")


def default_generator(device: torch.device) -> torch.Generator | None:
    """The one that random operations draw from, if it can be rewound."""
    if device.type not in ("cuda", "xpu"):
        return torch.default_generator if device.type in ("cpu", "meta") else None
    module = getattr(torch, device.type)
    module.init()
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]


def random_state() -> dict[str, Any]:
    """The CPU's, and a list for each kind of device that is in use."""
    state = {"cpu": torch.get_rng_state(), "cuda": []}
    for kind, module in _modules().items():
        if getattr(module, "is_initialized", module.is_available)():
            state[kind] = [module.get_rng_state(index) for index in range(module.device_count())]
    return state


def forked_random_state(devices: Iterable[torch.device]) -> AbstractContextManager[object]:
    """Afterwards the generators of the CPU and of these devices are as they were."""
    others = [device for device in devices if device.type != "cpu"]
    return torch.random.fork_rng(others, device_type=others[0].type if others else "cuda")


def saved_state(used: Sequence[torch.device], rank: int) -> dict[str, Any]:
    """`random_state`, and whose it is: the rank, and the devices of its models."""
    # cuDNN's RNNs keep a dropout state that cannot be read. Torch seeds it afresh from a generator
    # whose state has been set, so this makes the run go on as the one that loads will.
    for device in used:
        if device.type == "cuda":
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
    return {**random_state(), "rank": rank, "devices": list(map(str, used))}


def is_complete(state: Mapping[str, Any]) -> bool:
    return {"cpu", "cuda"} <= state.keys()


def load_state(state: Mapping[str, Any], used: Sequence[torch.device], rank: int) -> None:
    """A model that was saved on another device takes the state of that one with it.

    If another process has saved it, and was seeded differently, the two would now draw the same
    numbers. This one then gets a stream of its own, from its seed and the saved state.
    """
    theirs = [torch.device(name) for name in state.get("devices", ())]
    here = [d for d in used if d not in theirs and d.type != "cpu"]
    there = [d for d in theirs if d not in used and d.type != "cpu"]
    moves = {new: old for new, old in zip(here, there, strict=False) if new.type == old.type}
    foreign = {torch.device("cpu"), *used} if state.get("rank", rank) != rank else moves
    generators = {d: found for d in foreign if (found := default_generator(d)) is not None}
    seeds = {device: generator.initial_seed() for device, generator in generators.items()}
    torch.set_rng_state(state["cpu"].cpu())
    for kind, module in _modules().items():
        for index, each in enumerate(state[kind][: module.device_count()] if kind in state else ()):
            module.set_rng_state(each.cpu(), index)
    for device, generator in generators.items():
        if device in moves:
            generator.set_state(state[device.type][moves[device].index].cpu())
        if generator.initial_seed() != seeds[device]:
            mixed = generator.get_state().numpy().tobytes() + str(seeds[device]).encode()
            generator.manual_seed(int.from_bytes(hashlib.sha256(mixed).digest()[:7]))


def _modules() -> dict[str, Any]:
    built_for = torch.accelerator.current_accelerator()
    kinds = _KINDS if built_for is None else (*_KINDS, built_for.type)
    modules = {kind: getattr(torch, kind, None) for kind in kinds}
    return {kind: each for kind, each in modules.items() if hasattr(each, "get_rng_state")}
