"""The reference models that a trainer compares its model with, made to compute exactly as it does.

Losses such as DPO's are of the difference between the two, where rounding in one alone is a reward.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from halfstep import devices, errors, internals
from halfstep.internals import fsdp
from halfstep.precision import resolve_precision
from halfstep.run import checks
from halfstep.stepping import Engine, Options
from halfstep.stepping.models import ModelGroup
from halfstep.tensors import CASTABLE, HALF
from halfstep.weights import slices
from halfstep.weights.attachment import parameter_names, states_of

_SAMPLE = 16  # leading values, by which candidates for an equal weight are found


class References:
    """Making one checks the trainer's reference models; only `attach` changes them.

    They have an engine of their own, which keeps them out of the run's steps and files.
    """

    def __init__(self, trainer: Any, found: list[nn.Module], options: Options) -> None:
        self._trainer, self._model = trainer, internals.inside_compiled(trainer.model)
        self._engine = Engine(options._replace(memory=None, scaler=None))
        self._engines = [self._engine]
        self._models = checks.check_models(found) if found else []
        if self._models:
            ModelGroup(self._models, [], self._engine.options)
        self._precomputed = _must_precompute_again(trainer, options)

    def attach(self, trained: Engine) -> None:
        """Follow the engine that has just taken the trainer's model."""
        self._engines.append(trained)
        if self._models:
            with ExitStack() as stack:
                for weight in parameter_names(self._models):  # the policy's dtypes depend on it
                    stack.callback(weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_(False)
                self._engine.add_models(self._models, [], training=False)

    def detach(self) -> None:
        """Leave the reference models plain and fp32."""
        if not self._engine.detached:
            self._engine.detach()

    @contextmanager
    def rounded_alike(self) -> Iterator[None]:
        """Weights that equal a trained one before the block equal it afterwards.

        A trained weight is rounded to suit its master, and a frozen one to the nearest even. The
        model may hold its own reference, as a frozen adapter or beside peft's `modules_to_save`.
        """
        trained = dict.fromkeys(w for w in self._model.parameters() if w.requires_grad)
        others = [w for w in parameter_names([self._model, *self._models]) if w not in trained]
        equals = _equals(others, trained)
        yield
        if others and (ranks := self._engines[-1].ranks).groups and self._engines[-1].shards:
            differ = ranks.sum(torch.tensor([float(w not in equals) for w in others])).tolist()
            equals = {w: equals[w] for w, count in zip(others, differ, strict=True) if not count}
        for engine in self._engines:
            for group in engine.groups:
                mixed = group.casts.policy.weights is torch.float32
                for weight in (equals.keys() & group.names.keys()) - group.quantised:
                    state = engine.states[weight]
                    if mixed:  # a frozen weight that came in 16 bits has been left so
                        state.store_as(torch.float32, with_master=False)
                    for source in [w for w in equals[weight] if w.dtype is weight.dtype][:1]:
                        state.write(fsdp.local(source))

    def precompute_again(self) -> None:
        """Replace the log-probabilities that TRL computed when the trainer was built."""
        if not self._precomputed:
            return
        trainer, arguments = self._trainer, self._trainer.args
        # TRL caches them on disk by this.
        trainer._precompute_model_hash += repr(self._engine.options[:2])

        def again(data: Any, name: str, batch: int) -> Any:
            if isinstance(data, dict):
                return {key: again(each, key, batch) for key, each in data.items()}
            if data is None:
                return None
            stale = [c for c in data.column_names if c.startswith("ref_") and c.endswith("logps")]
            size = arguments.precompute_ref_batch_size or batch
            return trainer._precompute_ref_logps(data.remove_columns(stale), name, size)

        with devices.forked_random_state({arguments.device}):
            trainer.train_dataset, trainer.eval_dataset = (
                again(trainer.train_dataset, "train", arguments.per_device_train_batch_size),
                again(trainer.eval_dataset, "eval", arguments.per_device_eval_batch_size),
            )


def references_of(trainer: Any, model: nn.Module) -> list[nn.Module]:
    """Its `ref_model`, and any other copy of the model, such as a teacher for self-distillation.

    Reward models and other teachers are functions of their own, which rounding would only change.
    """
    ours = parameter_names([model])
    kinds = {type(m) for m in model.modules() if m is model or isinstance(m, PreTrainedModel)}
    found = []
    for name, value in vars(trainer).items():
        held = value.values() if type(value) is dict else value if type(value) is list else [value]
        for other in (internals.inside_compiled(m) for m in held if isinstance(m, nn.Module)):
            weights = list(other.parameters())
            if other is model or states_of(other) is not None:
                continue
            shared = [ours[weight] for weight in weights if weight in ours]
            if name == "ref_model" and shared:
                raise ValueError(
                    f"The reference model shares {errors.listing(shared, 3)} with the model, so "
                    "neither can be prepared alone. Pass `copy.deepcopy(model)` as ref_model."
                )
            floats = [weight for weight in weights if weight.dtype in CASTABLE]
            # A whole copy could not be rounded as the shards are.
            may_be_copy = type(other) in kinds and not shared and not trainer.is_fsdp_enabled
            if name == "ref_model" or (may_be_copy and len(_equals(floats, ours)) == len(floats)):
                found.append(other)
    return list(dict.fromkeys(found))


def _equals(weights: Sequence[Tensor], among: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For each weight that has any, those with its values in any dtype. Of shards, this rank's."""

    def sampled(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, object]]:
        for each in tensors:
            if each.dtype in CASTABLE and internals.has_own_memory(values := _part(each)):
                first = next(iter(slices.parts_of(values)))
                yield each, (each.shape, *first.reshape(-1)[:_SAMPLE].tolist())
                slices.hand_back(first)

    candidates = defaultdict(list)
    for other, sample in sampled(among if weights else ()):
        candidates[sample].append(other)
    found: dict[Tensor, list[Tensor]] = defaultdict(list)
    for weight, sample in sampled(weights):
        for other in candidates[sample]:
            pairs = slices.walk(_part(weight), _part(other), for_host=False)
            if all(torch.equal(a.float(), b.to(a.device).float()) for a, b in pairs):
                found[weight].append(other)
    return found


def _part(weight: Tensor) -> Tensor:
    return fsdp.local(weight).detach()


def _must_precompute_again(trainer: Any, options: Options) -> bool:
    """Raises if the log-probabilities are stale, and the model that gave them is gone."""
    if not getattr(trainer.args, "precompute_ref_log_probs", False):
        return False
    if resolve_precision(options.precision, ()) == resolve_precision("fp32", ()) and not any(
        weight.dtype in HALF for weight in trainer.model.parameters()
    ):
        return False
    if known := getattr(trainer, "_precompute_model_hash", None):
        from trl.trainer.utils import hash_module

        if known == hash_module(trainer.ref_model or trainer.model):
            return True
    raise ValueError(
        "The reference log-probabilities were precomputed in another precision, and cannot be "
        "computed again. Call prepare_trainer right after building the trainer, before its model "
        "changes, or set precompute_ref_log_probs=False."
    )
