"""What the tape must know about each ATen operation."""

import functools
from typing import Any, NamedTuple

import torch

from halfstep import internals


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Atomic adds, racing writes or hidden state: a second run may differ, if only now and then.
_UNREPEATABLE = _names("""
    index_add index_put _index_put_impl _unsafe_index_put index_reduce index_copy put scatter_add
    scatter_reduce bincount histc max_unpool2d max_unpool3d _cudnn_rnn miopen_rnn
    _cudnn_init_dropout_state resize resize_as _resize_output
""")
_UNREPEATABLE_ON_DEVICES = _names("cumsum scatter median kthvalue _embedding_bag")
_UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# In place, without reading what was there.
_OVERWRITING = _names("""
    copy fill zero bernoulli normal uniform random exponential geometric cauchy log_normal
""")
# These update running statistics without saying so in their schemas.
_HIDDEN_WRITERS = _names("""
    native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts
""")

Argument = tuple[int, str]  # position and name


class Traits(NamedTuple):
    operation: Any  # held, so that nothing else takes its identity
    call: Any  # does the same, faster
    view: bool  # touches no data, so the tape need not see it
    replayable: bool = False
    only_on_cpu: bool = False  # replayable only there
    random: bool = False
    random_if: Argument | None = None  # a probability, at zero of which nothing is drawn
    uninitialised: bool = False
    shape_only: bool = False  # reads just the layout of its first argument
    overwrites: bool = False
    makes_tensors: bool = False  # beside those that it writes
    writes: tuple[Argument, ...] = ()
    writes_if: Argument | None = None  # a flag without which nothing is written


_BY_IDENTITY: dict[int, Traits] = {}  # a cache, since an operation's own hash is slow Python


def traits_of(operation: Any) -> Traits:
    traits = _BY_IDENTITY.get(id(operation))
    if traits is None:
        traits = _BY_IDENTITY[id(operation)] = _work_out_traits(operation)
    return traits


def _work_out_traits(operation: Any) -> Traits:
    if not hasattr(operation, "is_view"):  # such as `torch.cond`: its results count as inputs
        return Traits(operation, call=operation, view=True)
    schema = internals.schema(operation)
    name = schema.name.partition("::")[2].removesuffix("_")
    # Other libraries' operations are users' code, which runs once.
    builtin = operation.namespace in ("aten", "halfstep")
    arguments = {argument.name: (i, argument) for i, argument in enumerate(schema.arguments)}
    written = [key for key, (_, a) in arguments.items() if a.alias_info and a.alias_info.is_write]
    flag = None
    if builtin and name in _HIDDEN_WRITERS:
        written += ["running_mean", "running_var"]
        flag = (arguments["training"][0], "training") if "training" in arguments else None
    elif operation.namespace == "c10d":  # collectives declare nothing
        written = list(arguments)
    reshapes = torch.Tag.inplace_view in operation.tags and not name.startswith("resize")
    return Traits(
        operation,
        call=internals.direct_call(operation),
        view=builtin and (operation.is_view or reshapes or name == "_unsafe_view"),
        replayable=builtin and name not in _UNREPEATABLE,
        only_on_cpu=name in _UNREPEATABLE_ON_DEVICES,
        random=torch.Tag.nondeterministic_seeded in operation.tags,
        random_if=(arguments["dropout_p"][0], "dropout_p") if "dropout_p" in arguments else None,
        uninitialised=name in _UNINITIALISED,
        shape_only=not written and (name.endswith("_like") or name.startswith("new_")),
        overwrites=name in _OVERWRITING or any(a.is_out for a in schema.arguments),
        makes_tensors=any(r.alias_info is None and "Tensor" in str(r.type) for r in schema.returns),
        writes=tuple((arguments[key][0], key) for key in written),
        writes_if=flag,
    )


@functools.cache
def with_generator(operation: Any) -> tuple[Any, int] | None:
    """The overload of a random operation that differs at most by a generator, and its position."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in internals.schema(overload).arguments]

    wanted = [each for each in signature(operation) if each[0] != "generator"]
    packet = operation.overloadpacket
    for overload in (operation, *(getattr(packet, name) for name in packet.overloads())):
        names = [name for name, _ in signature(overload)]
        rest = [each for each in signature(overload) if each[0] != "generator"]
        if "generator" in names and rest == wanted:
            return overload, names.index("generator")
    return None


def is_workspace(operation: Any, position: int) -> bool:
    """Whether this result has unset bytes, so that two runs cannot be compared."""
    return position == 3 and str(operation) == "aten.mkldnn_rnn_layer.default"


def argument(args: Any, kwargs: dict[str, Any], which: Argument) -> Any:
    return args[which[0]] if which[0] < len(args) else kwargs.get(which[1])
