"""What a CUDA build of torch has in `torch._C`, so that most of `torch.cuda` runs as it is."""

import functools
import types

import torch

from simulated import library

synchronized = []  # the device of each torch.cuda.synchronize()


class Stream(torch.Stream):
    """`torch.cuda.Stream`, on top of torch's stream for any accelerator."""

    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    """`torch.cuda.Event`, likewise."""

    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _identity(stream):
    return stream.stream_id, stream.device_index, stream.device_type


def _synchronize():
    synchronized.append(torch.cuda.current_device())
    torch._C._accelerator_synchronizeDevice(synchronized[-1])


def _properties(index):
    return types.SimpleNamespace(
        name="Simulated GPU",
        total_memory=library.panel().capacity,
        major=9,
        minor=0,
        multi_processor_count=128,
    )


def _new_storage(cls, *args, device=None, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        where = {} if device is None else {"device": device}
        return torch._C.StorageBase.__new__(cls, *args, **where, **kwargs)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        resized = torch.UntypedStorage(size, device=storage.device)
        kept = min(size, storage.nbytes())
        old, new = (_bytes_of(each)[:kept] for each in (storage, resized))
        new.copy_(old)
    torch.ops.simulated.swap_memory(storage, resized)
    return storage


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage_at(construct, address, device, size):
    if device.type == "cuda" and size and not library.load().simulated_map(address):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return construct(address, device, size)


def install():
    panel, exchange, C = library.panel(), library.load().simulated_exchange_device, torch._C
    panel.capacity = 16 << 30

    def exchange_device(index):
        if index >= 2:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return -1 if index < 0 else exchange(index)

    functions = {
        "getDeviceCount": lambda: 2,
        "getDevice": lambda: exchange(-1),
        "setDevice": lambda index: exchange_device(index),  # Dynamo tells functions apart by id
        "getCurrentStream": lambda index: _identity(C._accelerator_getStream(index)),
        "getCurrentRawStream": lambda index: C._accelerator_getStream(index).stream_id,
        "getDefaultStream": lambda index: (0, index, C._accelerator_getStream(index).device_type),
        "setStream": lambda **identity: C._accelerator_setStream(torch.Stream(**identity)),
        "isCurrentStreamCapturing": lambda: False,
        "getArchFlags": lambda: "sm_90",
        "synchronize": _synchronize,
        "get_sync_debug_mode": lambda: panel.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(panel, "sync_debug_mode", mode),
        "memoryStats": C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": C._accelerator_resetPeakStats,
        "emptyCache": lambda: None,
    }
    for name, function in functions.items():
        setattr(C, f"_cuda_{name}", function)
    C._construct_storage_from_data_pointer = functools.partial(
        _storage_at, C._construct_storage_from_data_pointer
    )

    cuda = torch.cuda
    cuda._initialized = True
    cuda._exchange_device = exchange_device
    cuda._maybe_exchange_device = lambda index: exchange_device(index)
    cuda._get_device_properties = _properties
    cuda.graphs._cuda_isCurrentStreamCapturing = functions["isCurrentStreamCapturing"]
    cuda.mem_get_info = lambda device=None: C._accelerator_getMemoryInfo(
        cuda._get_device_index(device, optional=True)
    )
    cuda.Stream, cuda.Event = Stream, Event
    cuda.default_generators = tuple(map(torch.ops.simulated.default_generator, range(2)))
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # and no warning that it is absent
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage
