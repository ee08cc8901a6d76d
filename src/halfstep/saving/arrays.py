"""NumPy arrays as plain data, which `torch.load(weights_only=True)` reads without running code."""

from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from halfstep.containers import map_nested

_KEY = "halfstep.ndarray"


def encode(value: Any) -> Any:
    """Subclasses and arrays of objects are more than their bytes, and stay as they are."""
    return map_nested(_encode_array, value, np.ndarray)


def _encode_array(array: np.ndarray) -> Any:
    if type(array) is not np.ndarray or array.dtype.hasobject:
        return array
    content = torch.from_numpy(array.flatten().view(np.uint8))
    return {_KEY: content, "dtype": dtype_to_descr(array.dtype), "shape": array.shape}


def decode(value: Any) -> Any:
    """Of what has just been loaded: its dicts are changed in place."""
    return map_nested(_decode_dict, value, dict)


def _decode_dict(entries: dict[Any, Any]) -> Any:
    if _KEY in entries:  # `frombuffer` refuses a dtype that holds objects
        values = np.frombuffer(entries[_KEY].numpy(), descr_to_dtype(entries["dtype"]))
        return values.reshape(entries["shape"])
    for key, item in entries.items():
        entries[key] = decode(item)
    return entries
