"""Lay out a Hugging Face model as `from_pretrained` reads it. Its libraries are optional."""

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep import internals
from halfstep.saving import tensor_files
from halfstep.weights.slices import Streamed

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WRAPPED = ("base_layer", "original_module", "token_adapter")  # what peft's layers call it


def _is(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def base_of(model: nn.Module) -> Any:
    """The `PreTrainedModel` that this is, or that peft or the compiler has wrapped; else None."""
    inner: Any = internals.inside_compiled(model)
    if _is(inner, "peft.peft_model", "PeftModel"):
        inner = inner.get_base_model()
    return inner if _is(inner, "transformers.modeling_utils", "PreTrainedModel") else None


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    """The weights that `from_pretrained` would not load in `dtype`."""
    base = base_of(model)
    names = [*(getattr(base, "_keep_in_fp32_modules_strict", None) or ())]
    names += (dtype is torch.float16 and getattr(base, "_keep_in_fp32_modules", None)) or ()
    weights = base.named_parameters() if names else ()
    return {w for key, w in weights if any(re.search(name, key) for name in names)}


@contextmanager
def plain_prompt_encoders(model: nn.Module) -> Iterator[None]:
    """peft saves a prompt by running its encoder. A copy of one runs in fp32, on the masters."""
    inner: Any = internals.inside_compiled(model)
    is_peft = _is(inner, "peft.peft_model", "PeftModel")
    encoders = getattr(inner, "prompt_encoder", {}) if is_peft else {}
    prepared = dict(encoders)
    try:
        encoders.update(copy.deepcopy(prepared))
        yield
    finally:
        encoders.update(prepared)


def without_repeats(base: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Without the weights that `from_pretrained` ties again, or makes itself."""
    ties = getattr(base, "all_tied_weights_keys", {}).items()
    tied = {key for key, source in ties if tensors.get(key) is tensors.get(source)}
    unwanted = tied | set(base._keys_to_ignore_on_save or ())
    return {key: value for key, value in tensors.items() if key not in unwanted}


class Layout:
    """A model's tensors, sorted into its base and its adapters. Making one checks them.

    Attributes:
        weights: Those of the base, under the names that they have without adapters.
    """

    def __init__(self, model: nn.Module, tensors: Mapping[str, Any], folder: Path) -> None:
        self._model: Any = internals.inside_compiled(model)
        self._base, self._folder = base_of(model), folder
        self._tensors = _under(model, self._model, tensors)
        self.weights = _under(self._model, self._base, self._tensors)
        self._layers = {
            name: module
            for name, module in self._base.named_modules(remove_duplicate=False)
            if _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
            or _is(module, "peft.utils.other", "AuxiliaryTrainingWrapper")
        }
        for name, layer in reversed(self._layers.items()):  # the innermost first
            if getattr(layer, "merged", False):
                raise ValueError(
                    f"An adapter is merged into {name!r}, and would be added again on loading. "
                    "Call merge_and_unload() or unmerge_adapter() before exporting."
                )
            inner = next(child for child, _ in layer.named_children() if child in _WRAPPED)
            self.weights = _unwrapped(self.weights, f"{name}.", f"{name}.{inner}.")
        self.weights = without_repeats(self._base, self.weights)
        configs = getattr(self._model, "peft_config", {})
        self._adapters = {n: c for n, c in configs.items() if self._layers or c.is_prompt_learning}
        if not self._adapters and (folder / _ADAPTER_CONFIG).exists():
            raise FileExistsError(
                f"{str(folder)!r} holds an adapter, which from_pretrained would add to this "
                f"model. Choose another folder, or remove {_ADAPTER_CONFIG!r}."
            )

    def write_beside_weights(self, stage: Path, dtype: torch.dtype) -> None:
        base = self._base
        config = copy.deepcopy(base.config)
        config.architectures = [type(base).__name__.removeprefix("FSDP")]
        for each in filter(None, (config, *(getattr(config, n, None) for n in config.sub_configs))):
            each.dtype = dtype
        config.save_pretrained(stage)
        if base._auto_class is not None:  # its code came with it
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(base, stage, config=config)
            config.save_pretrained(stage)
        if base.can_generate():  # `save_pretrained` would refuse settings that are merely unused
            base.generation_config.to_json_file(stage / "generation_config.json")
        holder = next(iter(self._layers.values()), self._model)
        active = next(iter(holder.active_adapters), None) if self._adapters else None
        for name, settings in self._adapters.items():
            self._write_adapter(name, settings, stage if name == active else stage / name)

    def _write_adapter(self, name: str, settings: Any, stage: Path) -> None:
        settings = copy.deepcopy(settings)
        settings.inference_mode, settings.base_model_name_or_path = (
            True,
            str(self._folder.absolute()),
        )
        if isinstance(getattr(settings, "init_lora_weights", None), str):
            settings.init_lora_weights = True  # PiSSA and its like would change the base again
        settings.save_pretrained(str(stage))
        prefix = "base_model.model." * (self._model is self._base)
        with (stage / _ADAPTER_WEIGHTS).open("xb") as file:
            tensor_files.write(file, {prefix + k: v for k, v in self._adapter(name).items()})

    def _adapter(self, name: str) -> dict[str, Any]:
        from peft import get_peft_model_state_dict

        # Of LoRA's tensors peft only picks some. It may compute with those of other methods.
        is_lora = self._adapters[name].peft_type == "LORA"
        unread = set(map(id, (self._tensors if is_lora else self.weights).values()))
        shown, sources = {}, {}
        for key, value in self._tensors.items():
            if id(value) in unread:
                shown[key] = blank_like(value)
            else:
                shown[key] = value.whole() if isinstance(value, Streamed) else value
            sources[id(shown[key])] = value
        with plain_prompt_encoders(self._model):
            found = get_peft_model_state_dict(
                self._model, {**shown}, name, save_embedding_layers=False
            )
        return {key: sources.get(id(value), value) for key, value in found.items()}


def blank_like(tensor: Any) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _under(model: nn.Module, part: nn.Module, tensors: Mapping[str, Any]) -> dict[str, Any]:
    name = next(name for name, module in model.named_modules() if module is part)
    prefix = name and f"{name}."
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _unwrapped(tensors: Mapping[str, Any], layer: str, inner: str) -> dict[str, Any]:
    return {
        layer + key.removeprefix(inner) if key.startswith(inner) else key: value
        for key, value in tensors.items()
        if key.startswith(inner) or not key.startswith(layer)
    }
