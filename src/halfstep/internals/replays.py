"""The private call that lets a replay skip autograd's layers of the dispatcher."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

# Within this no graph is built, and a view is no more than sizes and strides on a storage.
below_autograd: Callable[[], AbstractContextManager[None]] = (
    torch._C._AutoDispatchBelowADInplaceOrView
)
