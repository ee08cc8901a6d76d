"""Check, at first use, what we assume about torch where a change would raise no error itself."""

import sys
import threading
from collections.abc import Callable

import torch

TESTED = "2.16"  # the newest release on which the tests have passed


def broken(claim: str) -> RuntimeError:
    return RuntimeError(
        f"halfstep relies on this, which is not so in torch {torch.__version__}: {claim}. Update "
        f"halfstep, or install a release that it was tested on: pip install 'torch=={TESTED}.*'"
    )


def assumption(claim: str) -> Callable[[Callable[[], object]], Callable[[], None]]:
    """Turn a probe into a check, which raises unless the probe returns true. Success is cached.

    A probe may call the function that calls its check. It must use the CPU by name, and draw no
    random numbers.
    """

    def decorate(probe: Callable[[], object]) -> Callable[[], None]:
        due = True

        def check() -> None:
            nonlocal due
            if torch.compiler.is_compiling() or not due or compiles_backward():
                return
            due = False
            try:
                _try(claim, probe)
            except BaseException:
                due = True
                raise

        return check

    return decorate


def compiles_backward() -> bool:
    """Compiled autograd holds for every thread, and would trace a probe's backward."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "compiled_autograd_enabled", False)


def _try(claim: str, probe: Callable[[], object]) -> None:
    """On a new thread: it has none of the caller's modes, hooks and flags, nor the compiler."""
    holds, cause = False, None

    def run() -> None:
        nonlocal holds, cause
        try:
            holds = bool(probe())
        except Exception as error:
            cause = error

    thread = threading.Thread(target=run, name="halfstep-check")
    thread.start()
    thread.join()
    if isinstance(cause, MemoryError):
        raise cause
    if not holds:
        raise broken(claim) from cause


def trial_leaf() -> torch.Tensor:
    """Something for a probe to differentiate."""
    return torch.tensor([1, 1], dtype=torch.float32, device="cpu", requires_grad=True)
