"""The private calls into the archives of `torch.save`, which has no way to stream one."""

import inspect
import io
import pickle
from collections import OrderedDict
from typing import IO, Any

import torch
from torch import Tensor, _weights_only_unpickler, serialization


class _Record:
    """Stands for the storage of a tensor that does not exist yet."""

    def __init__(self, source: Any) -> None:
        self.source = source


class _Pickler(pickle.Pickler):
    """Refers to storages by number, as that of `torch.save` does."""

    def __init__(self, file: IO[bytes], lazy: type) -> None:
        super().__init__(file, serialization.DEFAULT_PROTOCOL)
        self.records: dict[object, tuple[str, Any]] = {}
        self._lazy = lazy

    def reducer_override(self, value: Any) -> Any:
        is_lazy: bool = type(value) is self._lazy
        if not is_lazy:
            return NotImplemented
        form = torch.empty(value.shape, device="meta")
        place = _Record(value), 0, tuple(form.shape), form.stride()
        return torch._utils._rebuild_tensor_v2, (*place, False, OrderedDict())

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Record):
            source = value.source
            name = torch.storage._dtype_to_storage_type_map()[source.dtype]
            number = self._number(id(source), source)
            return "storage", getattr(torch, name), number, "cpu", source.shape.numel()
        if isinstance(value, torch.TypedStorage):
            storage, size = value._untyped_storage, value._size()
            kind = getattr(torch, value._pickle_storage_type())
        elif isinstance(value, torch.UntypedStorage):
            storage, size, kind = value, value.nbytes(), torch.UntypedStorage
        else:
            return None
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        number = self._number((storage._cdata, kind), data)
        return "storage", kind, number, serialization.location_tag(storage), size

    def _number(self, key: object, source: Any) -> str:
        return self.records.setdefault(key, (str(len(self.records)), source))[0]


def pickled(value: Any, lazy: type) -> tuple[bytes, dict[str, Any]]:
    """An archive's `data.pkl`, and what fills each record under `data/`.

    That is the bytes of a storage as a tensor, or an object of the class `lazy`. Such an object has
    a `shape` and a `dtype`, and is loaded as a contiguous tensor.
    """
    pickler = _Pickler(file := io.BytesIO(), lazy)
    pickler.dump(value)
    return file.getvalue(), dict(pickler.records.values())


def load_mapped(file: IO[bytes], content: Tensor, *, weights_only: bool) -> Any:
    """`torch.load(mmap=True)` onto the CPU, with the caller's own mapping of the file."""
    load: Any = serialization._load
    options: dict[str, Any] = {"overall_storage": content.untyped_storage(), "encoding": "utf-8"}
    if "weights_only" in inspect.signature(load).parameters:  # torch 2.11 has none
        options["weights_only"] = weights_only
    with serialization._open_zipfile_reader(file) as archive:
        return load(archive, "cpu", _weights_only_unpickler if weights_only else pickle, **options)


def has_others_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any but halfstep's own would see what `load_state_dict` is given."""
    # A wrapper that never called `Optimizer.__init__` has no such tables.
    names = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    hooks = (hook for name in names for hook in getattr(optimizer, name, {}).values())
    return any(not getattr(hook, "__module__", "").startswith("halfstep.") for hook in hooks)
