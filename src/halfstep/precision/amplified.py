"""Find the parameters whose rounding a model's code would magnify, as in `self.A_log.exp()`.

The dtypes must be chosen before the first call, so this reads the source of the modules' methods,
and follows each attribute of `self` through assignments and calls.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from halfstep import internals
from halfstep.precision import table

# A value is described by what it is made of: paths such as "self.proj.bias", each with a mark in
# front if it has been through a matrix product, and `_ACTIVATION` for all else.
_Sources = frozenset[str]
_ACTIVATION, _MULTIPLIED = "", "@"
_UNKNOWN: _Sources = frozenset([_ACTIVATION])

_SMALL = 1 << 16  # elements; a larger parameter needs better evidence
_DEEPEST = 3
_LOGARITHM = re.compile(r"(^|_)(log|logit|log(var|std|sigma|scale))(_|$)", re.IGNORECASE)
_SET_UP = re.compile(r"(^|_)(init|initialize|reset)(_|$)")
_NORMS = {"layer_norm", "group_norm", "rms_norm", *table.STATISTICS}
_METADATA = {"shape", "size", "dtype", "device", "ndim", "numel", "dim"}
_LIKE_ANOTHER = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_RANKING = {"topk", "kthvalue", "sort", "argsort", "argmax", "argmin"}  # close scores would tie
_AMPLIFYING = {*table.AMPLIFYING, "polar", "pow"}


def amplified(modules: Iterable[nn.Module]) -> set[Tensor]:
    """Among the parameters of these modules and of their children."""
    found: set[Tensor] = set()
    uses: Any = functools.cache(_uses)
    for module in modules:
        own = internals.own_parameters(module)
        found.update(
            w for name, w in own.items() if _LOGARITHM.search(name) and w.numel() <= _SMALL
        )
        names = frozenset(own).union(*map(internals.own_parameters, module.children()))
        for path, alone in uses(type(module), names) if names else ():
            found.update(w for w in _parameters_at(module, path) if alone or w.numel() <= _SMALL)
    return found


def _parameters_at(module: nn.Module, path: str) -> Iterable[Tensor]:
    for name in path.split(".")[1:]:
        if name in (own := internals.own_parameters(module)):
            return [own[name]]
        child = dict(module.named_children()).get(name)
        if child is None:
            break
        if isinstance(child, (nn.ParameterList, nn.ParameterDict)):
            return child.parameters()
        module = child
    return ()


def _uses(kind: type, parameters: frozenset[str]) -> set[tuple[str, bool]]:
    """The paths that reach an amplifying function, and whether with no activation mixed in."""
    reader = _Reader(kind)
    listed = any(name.isdecimal() for name in parameters)
    for base in kind.__mro__:
        for name in () if base.__module__.partition(".")[0] == "torch" else vars(base):
            method = _function(vars(base)[name])
            if method is None or _SET_UP.search(name):
                continue
            is_call = name == "forward"  # it may hand `self` to a function
            if is_call or listed or not parameters.isdisjoint(_names(method.__code__)):
                reachable = reader.reachable_names(method)
                reader.ranking = _RANKING if is_call else set()  # elsewhere it is for a report
                if reachable & (_AMPLIFYING | reader.ranking) and (
                    listed or reachable & parameters
                ):
                    reader.call(method, [frozenset(["self"])], {}, 0)
    return reader.found


def _function(value: object) -> FunctionType | None:
    """The plain function behind a method, a property or a decorator, unless it is torch's."""
    value = value.fget if isinstance(value, property) else value
    if isinstance(value, nn.Module):  # transformers turns functions that have kernels into these
        cells = getattr(type(value).forward, "__closure__", None) or ()
        value = next((c.cell_contents for c in cells if inspect.isfunction(c.cell_contents)), None)
    if not isinstance(value, (FunctionType, staticmethod)):
        return None
    value = inspect.unwrap(value)
    ours = isinstance(value, FunctionType) and str(value.__module__).partition(".")[0] != "torch"
    return value if ours else None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@functools.lru_cache(maxsize=256)
def _body(code: CodeType) -> list[ast.stmt] | None:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    return definition.body if isinstance(definition, ast.FunctionDef) else None


class _Reader:
    """Follows values through the functions of one class, taking every branch in turn."""

    def __init__(self, kind: type) -> None:
        self.found: set[tuple[str, bool]] = set()
        self.ranking: set[str] = set()
        self._kind = kind
        self._locals: dict[str, _Sources] = {}
        self._globals: dict[str, Any] = {}
        self._returned: set[str] = set()
        self._depth = 0

    def reachable_names(self, function: FunctionType) -> set[str]:
        """Those in its code and in what it calls. Most methods need then not be parsed."""
        names: set[str] = set()
        level = {function}
        for _ in range(_DEEPEST + 1):
            new = {(f, name) for f in level for name in _names(f.__code__) if name not in names}
            names.update(name for _, name in new)
            callees = (self._method(name) or _function(f.__globals__.get(name)) for f, name in new)
            level = set(filter(None, callees))
        return names

    def _method(self, name: str) -> FunctionType | None:
        return _function(next((vars(k)[name] for k in self._kind.__mro__ if name in vars(k)), None))

    def call(
        self, function: FunctionType, args: list[_Sources], named: dict[Any, _Sources], depth: int
    ) -> _Sources:
        """What the function returns."""
        code = function.__code__
        if (body := _body(code)) is None:  # typed at a prompt, say: names are all there is
            if not table.AMPLIFYING.isdisjoint(names := set(_names(code))):
                self.found.update((f"self.{name}", False) for name in names)
            return _UNKNOWN
        outer = self._locals, self._globals, self._returned, self._depth
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = dict(zip(arguments, args, strict=False))
        self._locals = {**dict.fromkeys(arguments, _UNKNOWN), **given, **named}
        self._globals, self._returned, self._depth = function.__globals__, set(), depth
        for statement in body:
            self._read(statement)
        returned = frozenset(self._returned)
        self._locals, self._globals, self._returned, self._depth = outer
        return returned

    def _read(self, node: Any) -> _Sources:
        match node:
            case ast.Name():
                return self._locals.get(node.id, frozenset())
            case ast.Attribute():
                return self._attribute(self._read(node.value), node.attr)
            case ast.Subscript():
                return self._read(node.value)
            case ast.Call():
                return self._read_call(node)
            case ast.Compare():
                return frozenset()
            case ast.BinOp(op=ast.MatMult()):
                return _multiplied(self._read(node.left) | self._read(node.right))
            case ast.BinOp(op=ast.Pow()):
                return self._apply("pow", [self._read(node.left), self._read(node.right)])
            case ast.Assign():
                return self._assign(node.targets, self._read(node.value))
            case ast.AnnAssign(value=ast.expr()) | ast.NamedExpr():
                return self._assign([node.target], self._read(node.value))
            case ast.AugAssign():
                return self._assign([node.target], self._read(node.target) | self._read(node.value))
            case ast.For() | ast.comprehension():
                self._assign([node.target], self._read(node.iter))
            case ast.If():
                before = dict(self._locals)
                self._all(node.body)
                taken, self._locals = self._locals, before
                self._all(node.orelse)
                for name, sources in taken.items():
                    self._locals[name] = sources | self._locals.get(name, sources)
                return frozenset()
            case ast.ListComp() | ast.GeneratorExp():
                self._all(node.generators)
                return self._read(node.elt)
            case ast.Return(value=ast.expr()):
                self._returned |= self._read(node.value)
                return frozenset()
        return self._all(ast.iter_child_nodes(node))

    def _all(self, nodes: Iterable[ast.AST]) -> _Sources:
        return frozenset().union(*map(self._read, nodes))

    def _assign(self, targets: list[Any], value: _Sources) -> _Sources:
        for target in targets:
            if isinstance(target, ast.Name):
                self._locals[target.id] = value
            elif isinstance(target, (ast.Tuple, ast.List)):
                self._assign(target.elts, value)
        return value

    def _attribute(self, owner: _Sources, name: str) -> _Sources:
        if name in _METADATA:
            return frozenset()
        if owner == {"self"} and self._depth < _DEEPEST and (getter := self._method(name)):
            return self.call(getter, [owner], {}, self._depth + 1)
        return frozenset(f"{s}.{name}" if s and s.count(".") < _DEEPEST else s for s in owner)

    def _read_call(self, node: ast.Call) -> _Sources:
        args = [self._read(each) for each in node.args]
        named = {each.arg: self._read(each.value) for each in node.keywords}
        if isinstance(node.func, ast.Attribute):
            name, owner = node.func.attr, self._read(node.func.value)
            callee = self._method(name) if owner == {"self"} else None
            if owner == {"self"} and callee is None and name not in _AMPLIFYING:
                return _UNKNOWN  # a submodule
            if name in _METADATA or name in _LIKE_ANOTHER:
                return owner if name in _LIKE_ANOTHER else frozenset()
            is_static = callee is not None and callee.__code__.co_varnames[:1] != ("self",)
            args = [owner, *args] if owner and not is_static else args
        elif isinstance(node.func, ast.Name) and node.func.id not in self._locals:
            name, callee = node.func.id, _function(self._globals.get(node.func.id))
        else:
            return _UNKNOWN
        values = [*args, *named.values()]
        if callee is None or name in _AMPLIFYING or name in ("rearrange", "repeat"):
            return self._apply(name, values)
        if self._depth < _DEEPEST and any(each - _UNKNOWN for each in values):
            return self.call(callee, args, named, self._depth + 1)
        return _UNKNOWN

    def _apply(self, name: str, values: list[_Sources]) -> _Sources:
        """For a function of torch's."""
        sources = frozenset().union(*values)
        if name in table.MULTIPLYING:
            return _multiplied(sources)
        if name in _NORMS or name.endswith("_like") or name.startswith("new_"):
            return _UNKNOWN
        alone = _ACTIVATION not in sources
        if name in self.ranking and alone:  # a layer's own weight is ranked only to prune it
            self.found.update((each, True) for each in sources if not each.endswith(".weight"))
        # A gate's sigmoid and a square magnify nothing.
        harmless = (name == "sigmoid" and not alone) or (name == "pow" and not any(values[1:]))
        if name in _AMPLIFYING and not harmless:
            periodic = name in table.PERIODIC or name == "polar"
            direct = (each for each in sources if periodic or not each.startswith(_MULTIPLIED))
            self.found.update((each, alone and name != "pow") for each in direct)
        return sources


def _multiplied(sources: _Sources) -> _Sources:
    """A product rounds its factors anyway, but one of frequencies is often kept in fp32."""
    once = (_MULTIPLIED + each for each in sources if each and not each.startswith(_MULTIPLIED))
    return _UNKNOWN.union(once)
