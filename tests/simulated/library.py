"""Build the C++ part once for each torch, and load it. Nothing here imports torch."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("native")


class Unavailable(RuntimeError):
    """The simulated device cannot run on this machine."""


class Panel(ctypes.Structure):
    """The counters and switches of `Panel` in native/streams.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("launches", "waits", "races", "across", "held", "peak", "pinned", "pinned_peak"),
            *("capacity", "without_fp64", "lagging", "sync_debug_mode"),
        )
    )


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _compiler():
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def obstacle():
    """Why the simulated device cannot run here, or None."""
    if sys.platform != "linux":
        return "the simulated device needs Linux"
    if any((_torch_folder() / f"lib/libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip", "xpu")):
        return "the simulated device needs a CPU build of torch"
    if _compiler() is None:
        return "the simulated device needs a C++ compiler: install g++, or name one in CXX"
    return None


def build():
    """The path of the library. Processes that ask at the same time share one compilation."""
    if reason := obstacle():
        raise Unavailable(reason)
    import fcntl

    torch = _torch_folder()
    command = [_compiler(), "-std=c++20", "-O1", "-DNDEBUG", "-w", "-shared", "-fPIC"]
    command += ["-isystem", f"{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
    inputs = [path.read_bytes() for path in (*sorted(SOURCES.iterdir()), torch / "version.py")]
    key = hashlib.sha256(repr((command, inputs)).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "halfstep"
    built = cache / f"simulated-{key}.so"
    if built.exists():
        return built
    cache.mkdir(parents=True, exist_ok=True)
    with built.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            partial = built.with_suffix(".partial")
            command += [SOURCES / "device.cpp", "-o", partial, "-lc10", "-ltorch_cpu"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"The simulated device did not compile:\n{done.stderr[:6000]}")
            partial.replace(built)
    return built


@functools.cache
def load():
    path = build()
    if "torch" in sys.modules:  # it has asked for CUDA by now, and remembers the answer
        raise RuntimeError("Call simulated.start() before anything imports torch.")
    library = ctypes.CDLL(str(path))
    library.simulated_panel.restype = ctypes.POINTER(Panel)
    library.simulated_map.argtypes, library.simulated_map.restype = [ctypes.c_void_p], ctypes.c_bool
    return library


@functools.cache
def panel():
    return load().simulated_panel().contents
