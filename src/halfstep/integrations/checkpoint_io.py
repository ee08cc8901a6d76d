"""Lightning's checkpoints, in its own format, written and read a slice at a time."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO
from torch import Tensor

from halfstep.containers import map_nested, tensors_in
from halfstep.saving import archives, files
from halfstep.weights import slices

# For each weight that is in no optimizer, by name: the fields of its `SavedExtra`.
EXTRAS = "halfstep_extras"


class StreamingCheckpointIO(TorchCheckpointIO):
    """`Trainer(plugins=[TrainerPrecision(...), StreamingCheckpointIO()])`.

    Lightning's own holds the whole file in memory, both ways. URLs are still left to that one.
    """

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            with files.replacing(path) as file:
                archives.write(file, checkpoint)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> Any:
        is_usual = not args and options.keys() <= {"weights_only"} and "://" not in str(path)
        if is_usual and zipfile.is_zipfile(path):
            with Path(path).open("rb") as file:
                try:
                    archives.check(file)
                    safely = options.get("weights_only") is not False
                    return _with_own_memory(archives.load(file, weights_only=safely))
                except zipfile.BadZipFile as error:
                    raise ValueError(
                        f"{str(path)!r} is damaged. Copy it again, or load an earlier one."
                    ) from error
                except pickle.UnpicklingError:
                    pass  # torch says what it holds, and how to allow that
        return super().load_checkpoint(path, *args, **options)


def install(strategy: Any) -> bool:
    """In place of Lightning's default. Returns whether it did."""
    # The Trainer's getter would reset what a wrapper, such as the asynchronous one, holds.
    held = vars(strategy).get("_checkpoint_io")
    if is_default := held is None or type(held) is TorchCheckpointIO:
        strategy.checkpoint_io = StreamingCheckpointIO()
    return is_default


def _with_own_memory(checkpoint: Any) -> Any:
    """But for the states of modules and optimizers, which are copied as they are loaded."""
    large = tensors_in(checkpoint.get(EXTRAS)) if isinstance(checkpoint, dict) else []

    def find(entries: dict[Any, Any]) -> Any:
        if hasattr(entries, "_metadata") or entries.keys() == {"state", "param_groups"}:
            large.extend(tensors_in(entries))
        else:
            map_nested(find, list(entries.values()), dict)
        return entries

    map_nested(find, checkpoint, dict)
    checkpoint = slices.deep_copy(checkpoint, shared=large)
    if isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint:
        weights = checkpoint.get("state_dict", {})
        for key, value in weights.items():
            if type(value) is Tensor and slices.may_be_mapped(value):
                weights[key] = value.as_subclass(_Sliced)
    return checkpoint


class _Sliced(Tensor):
    """A saved weight that is copied by slices: the Trainer loads it before any plugin is set up."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_nested(lambda t: t.as_subclass(Tensor), (args, kwargs or {}), cls)
        with slices.Copying():
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)
