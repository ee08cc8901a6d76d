"""Functions that level off, such as sigmoid, whose result 16 bits would round to its limit.

They return fp32, so that `log(1 - p)` and their own gradients are right. Most of their results go
into a gate or a matrix product, though, and those must cost no more memory than in 16 bits.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep import internals
from halfstep.ops import wide
from halfstep.precision import cast_rules, probabilities, table
from halfstep.precision.cast_rules import Args, Func, Kwargs, Native, Target
from halfstep.tensors import HALF
from halfstep.wrappers import Layer

_SUMS = frozenset(table.spellings("add"))
GATES = frozenset((*table.spellings("mul"), *table.spellings("multiply"), Tensor.mul_, *_SUMS))
# Autograd saves the result of these, and the input of the others.
_IN_PLACE = {
    function: in_place
    for name, in_place in (
        ("sigmoid", Tensor.sigmoid_),
        ("expit", Tensor.sigmoid_),
        ("tanh", Tensor.tanh_),
    )
    for function in table.spellings(name)
}
_MANY_STEPS = 16  # more than the gates that one layer splits off
_ACTIVATIONS = (nn.Sigmoid, nn.Tanh, nn.Softsign)
_PASSING = (
    *(nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d),
)
_ROUNDING = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class _Result(NamedTuple):
    """The storage of an fp32 result, and how backward can make it again if it is large."""

    storage: weakref.ref[torch.UntypedStorage]
    version: int
    recipe: wide.Recipe | None


class Saturation:
    """The cast rule of the saturating functions, and of the calls that use their results.

    Attributes:
        results: Those that are alive, by storage, so that views count too.
    """

    def __init__(self, weights: torch.dtype) -> None:
        self.results: dict[int, _Result] = {}
        self._half_weights = weights in HALF

    def rule(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        """Computes in fp32, and notes the result if torch would have given it 16 bits."""
        if dtype is None or kwargs or len(args) != 1 or internals.is_transforming():
            return cast_rules.plain(func, args, kwargs, dtype, native)
        input, recipe = args[0], None
        is_half = input.dtype in HALF
        if not (is_half or (self._half_weights and isinstance(input, nn.Parameter))):
            return func(input)
        saves = input.requires_grad and torch.is_grad_enabled() and internals.has_own_memory(input)
        if saves and func in _IN_PLACE and cast_rules.is_large_half(input):
            result, recipe = wide.saving_input(_IN_PLACE[func], input)
        else:
            result = cast_rules.plain(func, args, kwargs, dtype, native)
        if result.dtype is torch.float32 and internals.has_own_memory(result):
            key = internals.storage_id(result)
            storage = weakref.ref(
                result.untyped_storage(), functools.partial(self.results.pop, key)
            )
            self.results[key] = _Result(storage, internals.version(result), recipe)
        return result

    def gate(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """A product or a sum of such a result and a 16-bit activation has 16 bits."""
        if len(args) != 2 or kwargs or not any(found := [self._find(each) for each in args]):
            return func(*args, **kwargs)
        other = args[1] if found[0] else args[0]
        if not isinstance(other, Tensor) or not torch.is_autocast_enabled(other.device.type):
            return func(*args)
        # Times a mask or a scale, it is still a probability or an action, and no gate.
        result = args[0] if found[0] else args[1]
        scales = isinstance(other, nn.Parameter) or result.requires_grad > other.requires_grad
        if (
            other.dtype not in HALF
            or not other.ndim
            or scales
            or _may_be_one_step(result, other)
            or (func is Tensor.mul_ and found[0])
        ):
            return self.consume(func, args, None)
        if func in _SUMS:  # rounded afterwards, since the terms may cancel
            return func(*args).to(other.dtype)
        return self.consume(func, args, other.dtype)

    def consume(self, call: Callable[..., Any], args: Args, dtype: torch.dtype | None) -> Any:
        """`call(*args)`, with such results cast to `dtype` and not kept for backward."""
        used, remade = list(args), []
        for index, tensor in enumerate(args):
            if (result := self._find(tensor)) is None:
                continue
            recipe = result.recipe if result.version == internals.version(tensor) else None
            if dtype is not None:
                used[index], recipe = wide.narrowed(tensor, dtype, recipe)
            if recipe is not None:
                remade.append((used[index], recipe))
        return wide.without_saving(remade, call, used) if remade else call(*used)

    def expose(self, func: Func, args: Args, kwargs: Kwargs, dtype: Target, native: Native) -> Any:
        """The rule of `probabilities.UNTRACKED`, through which a result can be edited unseen."""
        result = None if torch.compiler.is_compiling() else self._find(args[0])
        if result is not None and result.recipe is not None:
            if result.version == internals.version(args[0]):
                result.recipe.make.hold(internals.view_base(args[0]))  # type: ignore[attr-defined]
            self.results[internals.storage_id(args[0])] = result._replace(recipe=None)
        return probabilities.expose(func, args, kwargs)

    def _find(self, value: Any) -> _Result | None:
        if type(value) is not Tensor or value.dtype is not torch.float32:
            return None
        plain = internals.has_own_memory(value)
        return self.results.get(internals.storage_id(value)) if plain else None


def _may_be_one_step(gate: Tensor, other: Tensor) -> bool:
    """Of a recurrence, whose state would add up the rounding of every step.

    Its gate is `gates[t]`, or its state a small matrix. Shapes alone decide, since a checkpoint's
    replay and an evaluation must do the same without a graph. `weights/long_chains.py` warns of
    the recurrences that this misses.
    """
    single = 0 if other.is_nested else other.shape.count(1)  # as in a state of (1, batch, width)
    is_small_matrix = other.ndim - single <= 2 and not cast_rules.is_large_half(other)
    return is_small_matrix or _MANY_STEPS * gate.nbytes <= gate.untyped_storage().nbytes()


def hidden_activations(
    models: Iterable[nn.Module], dtype_of: Callable[[nn.Module], torch.dtype]
) -> set[nn.Module]:
    """The saturating modules whose every result the next layer rounds to 16 bits anyway."""
    hidden: set[nn.Module] = set()
    exposed: set[nn.Module] = set()
    waiting = list(models)
    while waiting:
        layers = list(_in_order(waiting.pop()))
        for index, layer in enumerate(layers):
            waiting += layer.children()
            if type(layer) in _ACTIVATIONS:
                user = next((m for m in layers[index + 1 :] if type(m) not in _PASSING), None)
                rounds = isinstance(user, _ROUNDING) and dtype_of(user) in HALF
                (hidden if rounds else exposed).add(layer)
    return hidden - exposed


def _in_order(module: nn.Module) -> Iterator[nn.Module]:
    """The layers of nested `nn.Sequential`s; of any other module, itself."""
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for child in filter(lambda each: each is not None, module):
            yield from _in_order(child)
    else:
        yield module


class HiddenActivation(Layer):
    """Runs one of the `hidden_activations` in its input's dtype, as torch does."""

    def __call__(self, input: Tensor) -> Any:
        if torch.compiler.is_compiling() or type(input) is not Tensor:
            with torch.autocast(input.device.type, enabled=False):
                return self.inner(input)
        with internals.disable_function_modes():  # the quicker way
            return self.inner(input)
