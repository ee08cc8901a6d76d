"""Work out what a policy means for each module of some models, and put it on and off."""

import inspect
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from halfstep import errors, internals
from halfstep.changes import Changes
from halfstep.ops.uncompiled import keep_layers_uncompiled
from halfstep.precision import table
from halfstep.precision.amplified import amplified
from halfstep.precision.entry import Fp32Entry, PolicyEntry
from halfstep.precision.head_rules import Lend
from halfstep.precision.mode import CastMode, active_mode
from halfstep.precision.pins import pinned
from halfstep.precision.policy import Policy, compute_dtypes, selects
from halfstep.precision.replays import is_beyond_policy
from halfstep.precision.saturation import HiddenActivation, hidden_activations
from halfstep.precision.straight import StraightEntry
from halfstep.tensors import CASTABLE, HALF, overlapping
from halfstep.weights.attachment import parameter_names
from halfstep.wrappers import has_forward


class PolicyAttachment:
    """Making one checks the policy against the models; only `attach` changes them.

    Attributes:
        pinned: The modules that compute in fp32 because the model says so, and not the policy.
    """

    def __init__(self, models: Sequence[nn.Module], policy: Policy, *, defers: bool = True) -> None:
        """Without `defers` logits are real whatever the policy says, so that they can be read."""
        self.policy = policy
        self.dtypes = compute_dtypes(policy)
        self.casts = self.dtypes != {torch.float32}
        self._models = models
        self._mode = CastMode(policy if defers else replace(policy, defer_logits=False), models)
        self._computes_in: dict[nn.Module, torch.dtype] = {}
        self._boundaries: set[nn.Module] = set()
        self._overridden: set[nn.Module] = set()
        self._resolve_overrides()
        self._mode.heads.study(self._computes_in)
        self.pinned: set[nn.Module] = set()
        self._kept: set[Tensor] = set()  # in fp32, though the policy would store them in 16 bits
        if policy.compute in HALF:
            self._keep_what_the_model_needs()
        names = parameter_names(models).items()
        self._mode.watch.weights = {id(w): name for w, name in names if _has_more_bits(w)}
        scripted = [m for m in self._computes_in if isinstance(m, torch.jit.ScriptModule)]
        if scripted and self.casts:
            raise TypeError(
                "The model holds a TorchScript module, whose operations no cast policy can see. "
                "Prepare the eager module, or use precision='fp32'."
            )

    def _resolve_overrides(self) -> None:
        unused = {key for key, _ in self.policy.modules if isinstance(key, str)}
        names: list[str] = []
        for model in self._models:
            by_name: dict[str, torch.dtype] = {}
            for name, module in model.named_modules(remove_duplicate=False):
                chosen = [(k, to) for k, to in self.policy.modules if selects(k, name, module)]
                unused -= {key for key, _ in chosen}
                inherited = by_name.get(name.rpartition(".")[0], self.policy.compute)
                by_name[name] = chosen[-1][1] if chosen else inherited
                parent = model.get_submodule(name.rpartition(".")[0])
                if chosen or parent in self._overridden:
                    self._overridden.add(module)
                # A container is never called, so its children open the region in its place.
                if chosen or (parent in self._boundaries and not has_forward(parent)):
                    self._boundaries.add(module)
                    self._computes_in[module] = by_name[name]
                self._computes_in.setdefault(module, by_name[name])
            names += by_name
        if unused:
            raise ValueError(
                f"The policy names {errors.listing(sorted(unused))}, which no module matches. "
                "Patterns match whole names from `model.named_modules()`, as in '*.mlp'."
                + errors.suggestion(min(unused), names)
            )

    def _keep_what_the_model_needs(self) -> None:
        """In fp32, except in the modules for which the policy names a dtype."""
        for model in self._models:
            tensors, modules = pinned(model, self.policy.compute)
            self._kept |= tensors
            self.pinned |= modules - self._overridden
        if self.policy.weights in HALF:
            self._kept.update(filter(_has_more_bits, amplified(self._computes_in)))
            self._kept.update(_viewed(self._computes_in))
            self._kept.update(filter(_has_more_bits, _renormed(self._computes_in)))
        for module in self._overridden:
            self._kept.difference_update(internals.own_parameters(module).values())
        self.pinned |= {part for m in self.pinned for part in m.modules()} - self._overridden
        self._boundaries |= self.pinned

    def dtype_of(self, module: nn.Module) -> torch.dtype:
        return torch.float32 if module in self.pinned else self._computes_in[module]

    def fast_paths(self) -> tuple[str, ...]:
        """Whose code has served the calls of `FastPaths` so far, and why if it was torch's."""
        return (*self._mode.fast_paths.taken(), *self._mode.heads.taken())

    def borrow_through(self, lend: Lend) -> None:
        """Let deferred heads ask for their weights, which they otherwise copy."""
        self._mode.heads.lend = lend

    def is_native(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether matrix products run in that dtype itself, and not in wide arithmetic."""
        return device.type != "cpu" or dtype not in HALF or dtype in self._mode.native

    def weight_dtypes(self, shards: Container[Tensor] = frozenset()) -> dict[Tensor, torch.dtype]:
        """The dtype to store each plain floating parameter in, and each of `shards`."""
        asked = self.asked_dtypes(shards)
        return {w: torch.float32 if w in self._kept else dtype for w, dtype in asked.items()}

    def asked_dtypes(self, shards: Container[Tensor] = frozenset()) -> dict[Tensor, torch.dtype]:
        """The same by the policy alone, whatever the model needs in fp32."""
        wanted: dict[Tensor, torch.dtype] = {}
        for module, compute in self._computes_in.items():
            for weight in internals.own_parameters(module).values():
                served = type(weight.data) is Tensor or weight in shards
                if weight.dtype not in CASTABLE or not served:
                    continue
                already_small = weight.dtype is compute and not weight.requires_grad
                narrow = self.policy.weights in HALF and weight.layout is torch.strided
                dtype = compute if narrow or already_small else torch.float32
                wanted[weight] = dtype if wanted.get(weight, dtype) is dtype else torch.float32
        return wanted

    def attach(self, changes: Changes) -> None:
        if any(self.dtype_of(m) in HALF and _is_exported(m) for m in self._computes_in):
            errors.warn(
                "The model holds a graph from torch.export, whose operations get the casts of "
                "torch's autocast, and not those of halfstep's policy. Sums, softmax and sigmoid "
                "can lose accuracy there. Prepare the eager model, or keep the graph in fp32 with "
                "precision='fp32' or Policy(modules=...)."
            )
        for module in self._computes_in if self.casts else self._models:
            if isinstance(module, torch.jit.ScriptModule):
                continue
            root, boundary = module in self._models, module in self._boundaries
            for name in _entry_points(module):
                is_leaf = name == "forward" and next(module.children(), None) is None
                is_straight = is_leaf and len(self._mode.flags.kinds) > 1
                kind = (StraightEntry if is_straight else PolicyEntry) if self.casts else Fp32Entry
                entry = kind(self._mode, self.dtype_of(module), root=root, boundary=boundary)
                changes.wrap(module, entry, name)
        if self.casts and not any(name in table.SATURATING for name, _ in self.policy.operations):
            for module in hidden_activations(self._models, self.dtype_of):
                changes.wrap(module, HiddenActivation(), "forward")
        for module in self._around_heads() if self.casts else ():
            keep_layers_uncompiled(
                module, changes, is_model=module in self._models, holds_head=True
            )

    def _around_heads(self) -> Iterator[nn.Module]:
        """The modules through whose `forward` a deferred head breaks a compiled graph."""
        for model in self._models:
            for name, module in model.named_modules():
                if self._mode.heads.may_defer(module):
                    path = name.split(".")
                    for depth in range(len(path) + 1):
                        yield model.get_submodule(".".join(path[:depth]))

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.casts or active_mode() is not None:
                self._mode.flags.locate()
                caller = None if is_beyond_policy() else active_mode()
                stack.enter_context(self._mode.entering(caller))
                stack.enter_context(self._mode)
                stack.enter_context(self._mode.flags.computing_in(self.policy.compute))
            yield

    def for_backward(self) -> AbstractContextManager[object] | None:
        """Keeps the policy on for the plain functions that a stock checkpoint replays."""
        if not self.casts:
            return None
        return nullcontext() if active_mode() is self._mode else self._mode


def _is_exported(module: nn.Module) -> bool:
    """Whether it is a graph that calls ATen's operators, and not the functions of the table."""
    graph = module.graph if isinstance(module, torch.fx.GraphModule) else vars(module).get("graph")
    nodes = graph.nodes if isinstance(graph, torch.fx.Graph) else ()
    return any(getattr(node.target, "namespace", None) == "aten" for node in nodes)


def _has_more_bits(weight: Tensor) -> bool:
    """Than 16, or will have. One that comes frozen in 16 bits has nothing left to lose."""
    return weight.requires_grad or weight.dtype not in HALF


def _renormed(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    """Frozen tables that their own `forward` rewrites. No master would keep what that rounds."""
    for module in modules:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            yield from (w for w in internals.own_parameters(module).values() if not w.requires_grad)


def _viewed(modules: Collection[nn.Module]) -> Iterator[Tensor]:
    """Trained weights of which a module keeps a view. A new dtype would leave that behind."""
    weights = {w for module in modules for w in internals.own_parameters(module).values()}
    held = [buffer for module in modules for buffer in module.buffers(recurse=False)]
    for module in modules:
        if not internals.has_forward_hooks(module):  # spectral_norm's makes its view anew
            held += (value for value in vars(module).values() if type(value) is Tensor)
    views = [each for each in held if internals.has_own_memory(each) and not each.is_meta]
    stores = set(map(internals.storage_id, views))
    for weight in filter(internals.has_own_memory, weights):
        near = weight.requires_grad and internals.storage_id(weight) in stores
        if near and weight.dtype is torch.float32 and weight in overlapping([weight, *views]):
            yield weight


def _entry_points(module: nn.Module) -> list[str]:
    """The methods in which the module's 16-bit weights can meet fp32 tensors."""
    names = ["forward"] if has_forward(module) else []
    if internals.has_forward_hooks(module):  # such as spectral_norm's
        names.append(internals.CALL_METHOD)
    # The attribute names on the way to each weight of the module, and of its children.
    paths = [{name} for name in internals.own_parameters(module)]
    for child_name, child in module.named_children():
        paths += [{child_name, name} for name in internals.own_parameters(child)]
    for kind in type(module).__mro__ if paths else ():
        if kind.__module__.partition(".")[0] == "torch":
            continue
        for name, method in vars(kind).items():
            if name.startswith("_") or name in names or not inspect.isfunction(method):
                continue
            code = getattr(inspect.unwrap(method), "__code__", None)
            reads_weight = code is not None and any(p.issubset(code.co_names) for p in paths)
            if reads_weight and inspect.getattr_static(module, name) is method:
                names.append(name)
    return names
