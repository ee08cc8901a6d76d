"""Save a sharded run in a folder, through `torch.distributed.checkpoint`.

Each save fills a new subfolder. Only when all ranks have written does the file that names it get
replaced, so the last checkpoint stays whole whichever rank dies.
"""

import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import _torch_fsdp as fsdp
from halfstep.optim import _compact
from halfstep.ranks.replicas import share
from halfstep.ranks.shards import Shards
from halfstep.saving import files, snapshot
from halfstep.stepping import Stepper
from halfstep.weights.masters import Masters

FORMAT, VERSION = "halfstep.sharded_run", 1
_INDEX, _PREFIX = "index.pt", "halfstep-shards-"


class Folders:
    def __init__(
        self, models: Sequence[nn.Module], shards: Shards, masters: Masters, stepper: Stepper
    ) -> None:
        self._models, self._shards, self._masters, self._stepper = models, shards, masters, stepper

    def save(self, path: files.PathLike, extra: Any) -> None:
        import torch.distributed.checkpoint as dcp

        root, rank = Path(path).expanduser(), dist.get_rank()
        folder = root / share(_PREFIX + secrets.token_hex(4), dist.group.WORLD)
        split: dict[str, Tensor] = {}

        def write_own() -> None:
            if any(weight.grad is not None for weight in self._stepper.gradients.names):
                raise RuntimeError("A sharded run is saved between steps. Call run.step() first.")
            own = {**self._collect(split), "extra": extra}
            files.write(folder / f"rank{rank}.pt", snapshot.plain_numbers(own))

        def publish() -> None:
            if rank == 0:
                index = {"format": FORMAT, "version": VERSION, "folder": folder.name}
                files.write(root / _INDEX, {**index, "layout": self._layout()})
                for old in set(root.glob(f"{_PREFIX}*")) - {folder}:
                    shutil.rmtree(old, ignore_errors=True)

        self._together(write_own)
        dcp.save(split, checkpoint_id=folder)  # type: ignore[attr-defined]
        self._together(publish)

    def load(self, path: files.PathLike) -> Any:
        import torch.distributed.checkpoint as dcp

        folder, own, same_layout = self._together(lambda: self._read(Path(path).expanduser()))
        weights = self._weights()
        split = {
            key: self._shards.spread(weights[name], self._blank(weights[name]))
            for key, name in own["split"].items()
        }
        dcp.load(split, checkpoint_id=folder)  # type: ignore[attr-defined]
        self._restore(own, {key: fsdp.local(value) for key, value in split.items()}, same_layout)
        return own["extra"]

    def _blank(self, weight: Tensor) -> Tensor:
        part = fsdp.local(weight)
        return torch.empty_like(part, dtype=torch.promote_types(part.dtype, torch.float32))

    def _together(self, work: Callable[[], Any]) -> Any:
        """If `work` fails on one rank, all raise."""
        failed = torch.ones(1)
        try:
            if dist.get_world_size() != torch.Size(self._layout()).numel():
                raise RuntimeError("Only a run whose mesh holds all ranks can be saved or loaded.")
            result = work()
            failed.zero_()
        finally:
            failures = self._stepper.ranks.sum(failed).item()
        if failures:
            raise RuntimeError("Another rank failed to save or load; see its traceback.")
        return result

    def _layout(self) -> list[int]:
        return [group.size() for group in self._stepper.ranks.groups]

    def _weights(self) -> dict[str, Tensor]:
        self._stepper.refresh()
        return {name: weight for weight, name in self._stepper.gradients.names.items()}

    def _buffers(self) -> list[dict[str, Any]]:
        states = (model.state_dict(keep_vars=True) for model in self._models)
        return [{k: v for k, v in s.items() if not isinstance(v, nn.Parameter)} for s in states]

    def _outline(self) -> dict[str, Any]:
        """What must be the same in the run that loads."""
        stepper, names = self._stepper, self._stepper.gradients.names
        return {
            "parameters": {name: list(weight.shape) for name, weight in self._weights().items()},
            "buffers": [
                {key: list(getattr(value, "shape", ())) for key, value in each.items()}
                for each in self._buffers()
            ],
            "optimizers": [snapshot.describe(b.optimizer, names) for b in stepper.optimizers],
            "schedulers": [type(scheduler).__name__ for scheduler in stepper.schedulers],
        }

    def _collect(self, split: dict[str, Tensor]) -> dict[str, Any]:
        """This rank's own state. What is sharded goes into `split`, in fp32."""
        stepper, shards, weights = self._stepper, self._shards, self._weights()
        owners = {name: name for name, weight in weights.items() if shards.is_sharded(weight)}
        split.update({name: shards.master(weights[name]) for name in owners})
        optimizers = []
        bound: Any
        for index, bound in enumerate(stepper.optimizers):
            entries = {}
            for weight in bound.weights:
                name, twin = stepper.gradients.names[weight], shards.twin(weight)
                entry = dict(bound.double.optimizer.state.get(twin, {}))
                packed = dict(entry) if _compact.ORDER_KEY in entry else None
                _compact.unpack(entry, twin)
                moments = [key for key in entry if key != "step"] if twin is not weight else []
                for key in moments:
                    split[f"{name}:{index}:{key}"] = shards.spread(weight, entry.pop(key))
                    owners[f"{name}:{index}:{key}"] = name
                entries[name] = {"whole": entry, "moments": moments, "packed": packed}
            groups = [{**group, "params": None} for group in bound.optimizer.param_groups]
            optimizers.append({"groups": groups, "state": entries})
        return {
            "outline": self._outline(),
            "split": owners,
            "whole": {n: self._masters.read(w) for n, w in weights.items() if n not in owners},
            "buffers": self._buffers(),
            "optimizers": optimizers,
            "schedulers": list(map(snapshot.scheduler_state, stepper.schedulers)),
            "scaler": stepper.scaler.state_dict(),
            "random": snapshot.random_state(),
        }

    def _read(self, root: Path) -> tuple[Path, Any, bool]:
        index = files.read(root / _INDEX)
        if not isinstance(index, dict) or (index.get("format"), index.get("version")) != (
            FORMAT,
            VERSION,
        ):
            raise ValueError(
                f"{str(root)!r} is not a sharded run that this halfstep can read. Give a folder "
                "that run.save() wrote, or upgrade halfstep."
            )
        folder, same_layout = root / Path(index["folder"]).name, index["layout"] == self._layout()
        own = files.read(folder / f"rank{dist.get_rank() if same_layout else 0}.pt")
        files.check_shard_metadata(folder)
        for part, ours in self._outline().items():
            if own["outline"][part] != ours:
                raise ValueError(
                    f"The saved run has other {part} than this one. Build the model and call "
                    "halfstep.prepare as the saved run did."
                )
        return folder, own, same_layout

    def _restore(self, own: Any, parts: dict[str, Tensor], same_layout: bool) -> None:
        stepper, weights = self._stepper, self._weights()
        stepper.clear()
        for model, buffers in zip(self._models, own["buffers"], strict=True):
            model.load_state_dict(buffers, strict=False)
        for name, weight in weights.items():
            twin = self._shards.twin(weight)
            if twin.requires_grad and stepper.optimizers:
                self._masters.ensure(twin)
            self._masters.write(twin, parts[name] if name in parts else own["whole"][name])
        bound: Any
        for index, (bound, saved) in enumerate(
            zip(stepper.optimizers, own["optimizers"], strict=True)
        ):
            for group, settings in zip(bound.optimizer.param_groups, saved["groups"], strict=True):
                group.update(settings, params=group["params"])
            bound.update_double()
            state = bound.double.state_dict()
            state["state"] = {}
            for position, weight in enumerate(bound.weights):
                name = stepper.gradients.names[weight]
                entry = saved["state"][name]
                moments = {key: parts[f"{name}:{index}:{key}"] for key in entry["moments"]}
                # Packing again would round again.
                if chosen := (same_layout and entry["packed"]) or {**entry["whole"], **moments}:
                    state["state"][position] = chosen
            bound.double.optimizer.load_state_dict(state)
        for scheduler, state in zip(stepper.schedulers, own["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        if own["scaler"]:
            stepper.scaler.load_state_dict(own["scaler"])
        if same_layout:  # else every rank would draw rank 0's numbers
            snapshot.set_random_state(own["random"])
