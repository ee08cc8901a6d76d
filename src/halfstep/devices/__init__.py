"""All that depends on the kind of device: abilities, generators and capacity.

Apart from the Triton back end, no other package of the core names an accelerator.
"""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePosixPath

import torch

from halfstep.devices.generators import default_generator as default_generator
from halfstep.devices.generators import forked_random_state as forked_random_state
from halfstep.devices.generators import random_state as random_state
from halfstep.devices.stand_ins import planned

# Whether `sdpa_kernel` allows fused attention. The flag governs the CPU's kernel too.
allows_fused_attention = torch.backends.cuda.flash_sdp_enabled


def kinds() -> tuple[str, ...]:
    """The CPU, and the accelerator that torch was built for. Asking starts no driver."""
    accelerator = torch.accelerator.current_accelerator()
    # The stand-in for a GPU follows the CPU's autocast flags, which checkpoints restore for it.
    return ("cpu",) if accelerator is None or planned() else ("cpu", accelerator.type)


def is_absent(kind: str) -> bool:
    """A CUDA build names its accelerator on a machine that has none."""
    return kind == "cuda" and not torch.cuda.is_available()


def has_fused_cells(kind: str) -> bool:
    """Whether torch has one kernel for all that follows the products in a recurrent cell."""
    return kind == "cuda"


def has_known_autocast(kind: str) -> bool:
    """Whether `precision/shortcuts.py` knows what that device's autocast casts."""
    return kind == "cuda"


def rounds_embedding_sums(device: torch.device, count: int) -> bool:
    """Whether the backward of so many look-ups adds a repeated row's terms in the table's dtype.

    CUDA's kernel for up to 3,072 rounds after every 32. For more it sorts, and sums in fp32.
    """
    return device.type == "cpu" or (not torch.compiler.is_compiling() and count <= 3072)


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def lacks_bf16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_bf16_supported(including_emulation=False)


def lacks_fp64(device: torch.device) -> bool:
    """As Apple's GPUs do, and some of Intel's. Asking launches nothing."""
    if device.type == "cpu":
        return False
    if device.type == "xpu":  # it would allocate the tensor, and refuse only to compute
        return not torch.xpu.get_device_properties(device).has_fp64
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return True
    except RuntimeError as error:
        if not re.search("float64|fp64|double", str(error), re.IGNORECASE):
            raise
        return True
    return False


def home_of_fp64(device: torch.device) -> torch.device:
    """Where the fp64 results for a device's tensors are kept."""
    return torch.device("cpu") if lacks_fp64(device) else device


def piece(device: torch.device) -> int:
    """How many elements plain torch works on at once.

    On the CPU the temporaries should stay in cache. Elsewhere each piece costs launches, and a
    larger device is also a faster one.
    """
    if not torch.compiler.is_compiling() and (plan := planned()) and plan.piece:
        return plan.piece
    if device.type == "cpu":
        return 1 << 17
    share = (_own_memory(device) or 0) >> 12
    return 1 << min(max(share.bit_length() - 1, 22), 24)


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """For code of torch's that takes no device, and uses the current one."""
    if device.type in ("cuda", "xpu"):
        return getattr(torch, device.type).device(device)
    return nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, during which no value can be read."""
    if device.type != "cuda":
        return False
    with made_current(device):
        return torch.cuda.is_current_stream_capturing()


def capacity(device: torch.device, root: Path = Path("/")) -> int:
    """All the memory of a GPU; for the CPU, the machine's or the container's, if that is less."""
    if (size := _own_memory(device)) is not None:
        return size
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        raise ValueError(
            f"halfstep cannot tell how much memory the {device.type} has here. Give memory as a "
            "size, such as '6GiB'."
        )
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits(root)])


def named(device: object) -> torch.device:
    """The device that a `device=` argument names, with its index. It must be there."""
    if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
        raise TypeError(f"device must be a torch.device or a name such as 'cuda', not {device!r}.")
    try:
        found = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except RuntimeError as error:
        raise ValueError(f"Unknown device {device!r}. Use 'cpu', 'cuda' or 'cuda:N'.") from error
    if found.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if found.type in kinds() else 0
    if (found.index or 0) >= count:
        raise ValueError(
            f"There is no device {str(found)!r} to compute on: torch {torch.__version__} finds "
            f"{count} of that kind. Name one that this machine has, or leave out device=."
        )
    index = torch.accelerator.current_device_index() if found.index is None else found.index
    return torch.device(found.type, index)


def _own_memory(device: torch.device) -> int | None:
    if device.type in ("cuda", "xpu"):
        return getattr(torch, device.type).get_device_properties(device).total_memory
    return plan.capacity if device.type == "meta" and (plan := planned()) else None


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
