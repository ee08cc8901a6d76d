"""All that depends on the kind of device: abilities, generators and capacity.

Apart from the Triton back end, no other package of the core names an accelerator.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import Any

import torch

# Whether `sdpa_kernel` allows fused attention. The flag governs the CPU's kernel too.
allows_fused_attention = torch.backends.cuda.flash_sdp_enabled


def kinds() -> tuple[str, ...]:
    """The CPU, and the accelerator that torch was built for. Asking starts no driver."""
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)


def is_absent(kind: str) -> bool:
    """A CUDA build names its accelerator on a machine that has none."""
    return kind == "cuda" and not torch.cuda.is_available()


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def lacks_bf16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_bf16_supported(including_emulation=False)


def lacks_fp64(device: torch.device) -> bool:
    return device.type == "mps"


def piece(device: torch.device) -> int:
    """How many elements plain torch converts at once.

    On the CPU the temporaries should stay in cache. Elsewhere each piece costs launches.
    """
    return 1 << 17 if device.type == "cpu" else 1 << 22


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, during which no value can be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def default_generator(device: torch.device) -> torch.Generator | None:
    """The one that random operations draw from, if it can be rewound."""
    if device.type != "cuda":
        return torch.default_generator if device.type == "cpu" else None
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def random_state() -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {"cpu": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    for device, generator in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(generator.cpu(), device)


def forked_random_state(devices: Iterable[torch.device]) -> AbstractContextManager[object]:
    """Afterwards the generators of the CPU and of these devices are as they were."""
    others = [device for device in devices if device.type != "cpu"]
    return torch.random.fork_rng(others, device_type=others[0].type if others else "cuda")


def capacity(device: torch.device, root: Path = Path("/")) -> int:
    """All the memory of a GPU; for the CPU, the machine's or the container's, if that is less."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        raise ValueError(
            f"halfstep cannot tell how much memory the {device.type} has here. Give memory as a "
            "size, such as '6GiB'."
        )
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Of this process's control groups and all above them, in both versions of the interface."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/", "1:memory:/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, name = mount, "memory.max"
        elif "memory" in controllers.split(","):
            top, name = mount / "memory", "memory.limit_in_bytes"
        else:
            continue
        inner = PurePosixPath(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            if (limit := _read(top / folder / name).strip()).isdigit():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
