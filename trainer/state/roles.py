"""What a class's source says its attributes are for: timers, caches, and flags that guard a file or a connection."""

import abc
import ast
import functools
import inspect
import itertools
import re
import sys
import sysconfig
import textwrap
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN_BASES = (object, tuple, list, dict, types.SimpleNamespace, abc.ABC, Generic, Protocol)
_TRANSFORMS = "paddle.vision.transforms."
_PER_PROCESS = re.compile(
    r"(time|perf_counter|monotonic|process_time)(_ns)?|(utc)?now|default_timer|getpid|gethostname|uuid\d|mk[ds]temp"
)
_OPENS = re.compile(
    r"open|connect|init|login|start(_run)?|addHandler|basicConfig|register_\w*hook|\w*Writer|tqdm|makedirs|mkdir"
)
_PATCHED = ("forward", "backward", "step", "compute_loss", "training_step")
_DRAWS = re.compile(r"rand(n|int|perm|om)?(_like)?|(standard_)?normal|uniform|permutation|choice|bernoulli")
_MUTATES = re.compile(r"append(left)?|extend|insert|add|update|setdefault|set_value|\w*[^_]_")


@dataclass
class Guard:
    """An `if` or `try` that asks whether something has been done yet, and what its branches do."""

    tested: set[str]
    # Those of `tested` that are only asked whether they are set: `not self.x`, `self.x is None`, `self.x == 0`.
    flags: set[str]
    # Those of `tested` that say which one is there: `if shard != self.x: self.x = shard`.
    keys: set[str]
    # Whether it asks about nothing but `flags`.
    is_first_use: bool
    assigned: set[str]
    # Those of `assigned` that are given another object, and not only added to.
    bound: set[str]
    opens: bool


@dataclass
class Roles:
    has_source: bool = True
    # Whether any method opens a file or a connection, or registers a hook.
    opens: bool = False
    # Assigned from a clock or the identity of the process.
    timers: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    # Only ever added to or replaced, and never looked at.
    logs: set[str] = field(default_factory=set)
    # Changed in place.
    added_to: set[str] = field(default_factory=set)
    # Changed by `+=` and the like.
    counters: set[str] = field(default_factory=set)
    # Written only where they are found missing, or made again by `set_epoch`.
    recomputed: set[str] = field(default_factory=set)
    # Assigned from a random draw, and so not to be made again.
    drawn: set[str] = field(default_factory=set)
    guards: list[Guard] = field(default_factory=list)
    # Where a hook or a patch is installed unless it is there: what says that it is, and all that is set with it.
    # The object's own attributes begin with `self.`.
    markers: set[str] = field(default_factory=set)
    installed: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=512)
def roles_in(kind: type) -> Roles:
    """Reads the methods that `kind` does not inherit from Paddle or from this package. It runs none of them."""
    roles, methods = Roles(), {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] not in ("builtins", "paddle", "trainer"):
            for name, member in vars(base).items():
                if inspect.isfunction(function := member.fget if isinstance(member, property) else member):
                    try:
                        methods[base, name] = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
                    except (OSError, SyntaxError):
                        # A dataclass's generated methods have no source, and change nothing.
                        roles.has_source &= name.startswith("__") and name not in ("__call__", "__getitem__")
    # In doubt an attribute is state: it may have been drawn, and is no timer.
    roles.drawn = _assigned_from(_DRAWS, list(methods.values()), by_field=False)
    roles.timers = _assigned_from(_PER_PROCESS, list(methods.values()), by_field=True)
    roles.opens = _opens([node for method in methods.values() for node in ast.walk(method)])
    by_name = {name: method for (_, name), method in methods.items()}
    later = [method for (_, name), method in methods.items() if name not in ("__init__", "__post_init__")]
    roles.read = set().union(*map(_attributes, later))
    filling: set[ast.AST] = set()
    for tests, branches in (each for method in later for each in _conditions(method)):
        nodes = list(_reached(branches, by_name))
        assigned = {name for node in nodes for name in _written(node)}
        bound = {
            _own(each) for node in nodes if not isinstance(node, ast.Call) for each in map(_container, _targets(node))
        }
        tested, flags, keys = (set().union(*map(find, tests)) for find in (_attributes, _flags, _keys))
        names = {node.id for test in tests for node in ast.walk(test) if isinstance(node, ast.Name)}
        is_first_use = tested == flags and names <= {"self", "getattr", "hasattr"}
        roles.guards.append(Guard(tested, flags, keys & bound, is_first_use, assigned, bound, _opens(nodes)))
        if any(map(_installs, nodes)):
            stored = {_any_attribute(_container(each)) for node in nodes for each in _targets(node)} - {""}
            if markers := stored.intersection(name for test in tests for name in _asked_for(test)):
                roles.markers |= markers
                roles.installed |= stored
        if tested & assigned:
            filling.update(node for node in nodes if not isinstance(node, ast.AugAssign))
    filling.update(_reached([by_name["set_epoch"]] if "set_epoch" in by_name else [], by_name))
    writes = [(node, name) for method in later for node in ast.walk(method) for name in _written(node)]
    filling.update(node for node, _ in writes if _called(node) == "setdefault")
    receivers = {_container(each) for node, _ in writes for each in _targets(node) if _called(node) != "setdefault"}
    consulted = {_own(node) for method in later for node in ast.walk(method) if node not in receivers}
    roles.written = {name for _, name in writes}
    roles.logs = roles.written - consulted
    roles.added_to = {
        name for node, name in writes if any(_own(each) != name for each in _targets(node)) or _called(node)
    }
    roles.counters = {name for node, name in writes if isinstance(node, ast.AugAssign)}
    roles.recomputed = roles.written - {name for node, name in writes if node not in filling}
    return roles


@functools.lru_cache(maxsize=512)
def is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its attributes, so that it can be made again without running its code."""
    bases = [base for base in kind.__mro__ if base not in _PLAIN_BASES]
    if not all(is_users_module(base.__module__) or base.__module__.startswith(_TRANSFORMS) for base in bases):
        return False
    is_more = hasattr(kind, "state_dict") or hasattr(kind, "__del__") or roles_in(kind).opens or roles_in(kind).timers
    return not is_more and (bool(bases) or kind is types.SimpleNamespace)


def is_users_module(module: str) -> bool:
    return module.partition(".")[0] not in ("trainer", "checkpoint") and not is_installed(module)


@functools.cache
def is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    return path.startswith(_LIBRARY_FOLDERS) if path else module.partition(".")[0] in sys.stdlib_module_names


def _conditions(method: ast.AST) -> Iterator[tuple[list[ast.AST], list[ast.AST]]]:
    """Each condition with the statements that depend on it. After an early return, those are all that follow."""
    for parent in ast.walk(method):
        block = body if isinstance(body := getattr(parent, "body", None), list) else []
        for number, node in enumerate(block + (parent.orelse if isinstance(parent, ast.If) else [])):
            if isinstance(node, ast.Try):
                yield [*node.body], [*node.handlers]
            elif isinstance(node, ast.If):
                rest = block[number + 1 :] if isinstance(node.body[-1], ast.Return | ast.Continue) else []
                # `found = self.cache.get(key)`, and then `if found is None`.
                names = {each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)} - {"self"}
                lookups = [
                    each.value
                    for each in block[:number]
                    if isinstance(each, ast.Assign) and getattr(each.targets[0], "id", None) in names
                ]
                yield [node.test, *lookups], [*node.body, *node.orelse, *rest]


def _reached(statements: Iterable[ast.AST], methods: dict[str, ast.stmt]) -> Iterator[ast.AST]:
    """The nodes of `statements`, and of the object's own methods that they call."""
    waiting, seen = list(statements), set()
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            if isinstance(node, ast.Call) and (name := _own(node.func)) in methods and name not in seen:
                seen.add(name)
                waiting.append(methods[name])


def _opens(nodes: list[ast.AST]) -> bool:
    closed_again = {node.context_expr for node in nodes if isinstance(node, ast.withitem)}
    return any(isinstance(node, ast.Global) or _OPENS.fullmatch(_called(node)) for node in set(nodes) - closed_again)


def _installs(node: ast.AST) -> bool:
    is_patch = isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", "") in _PATCHED
    return (is_patch and not _own(_targets(node)[0])) or re.fullmatch(r"register_\w*hook", _called(node)) is not None


def _asked_for(test: ast.AST) -> set[str]:
    """The attributes of which `test` asks whether they are set, or whether they hold something."""
    match test:
        case ast.BoolOp(values=parts):
            return set().union(*map(_asked_for, parts))
        case ast.UnaryOp(op=ast.Not(), operand=part) | ast.Compare(left=part, ops=[ast.Is() | ast.IsNot()]):
            return _asked_for(part)
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[part]):
            return _asked_for(part)
    return {_any_attribute(test)}


def _any_attribute(node: ast.AST) -> str:
    """As `_own`, but `self.x`; and `x` where it is another object's."""
    match node:
        case (
            ast.Attribute(attr=name)
            | ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=str(name)), *_])
        ):
            return f"self.{name}" if _own(node) else name
    return ""


def _assigned_from(calls: re.Pattern[str], methods: list[ast.stmt], by_field: bool) -> set[str]:
    """The attributes whose value comes from one of `calls`. `by_field` tells a record's fields apart."""
    tainted: set[str] = set()
    variables: set[tuple[ast.AST, str]] = set()
    keys: set[str] = set()

    def is_tainted(method: ast.AST, node: ast.AST) -> bool:
        if by_field and (key := _key_of(node)) is not None:
            return key in keys
        if by_field and (fields := _fields(node)):
            found = [(key, is_tainted(method, value)) for key, value in fields]
            keys.update(key for key, is_found in found if is_found and key)
            return all(is_found for _, is_found in found)
        return bool(
            (isinstance(node, ast.Call) and not _own(node.func) and calls.fullmatch(_called(node)))
            or _own(node) in tainted
            or (isinstance(node, ast.Name) and (method, node.id) in variables)
            or any(is_tainted(method, each) for each in ast.iter_child_nodes(node))
        )

    # A reading seldom passes through more variables than this.
    for _ in range(3):
        for method in methods:
            for node in itertools.chain.from_iterable(map(_unpacked, ast.walk(method))):
                values = node.args if isinstance(node, ast.Call) else [getattr(node, "value", None)]
                if (targets := _targets(node)) and any(value and is_tainted(method, value) for value in values):
                    tainted.update(_written(node))
                    variables.update((method, each.id) for each in targets if isinstance(each, ast.Name))
                    keys.update(filter(None, map(_key_of, targets)))
    return tainted


def _key_of(node: ast.AST) -> str | None:
    """The `k` of `x["k"]` or `x.get("k")`."""
    match node:
        case (
            ast.Subscript(slice=ast.Constant(value=str(key)))
            | ast.Call(func=ast.Attribute(attr="get" | "pop"), args=[ast.Constant(value=str(key)), *_])
        ):
            return key
    return None


def _fields(node: ast.AST) -> list[tuple[Any, ast.AST]]:
    """The values in a dict, list or tuple that is written out, or in a call of a class, each with its key if any."""
    if isinstance(node, ast.Dict):
        return [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
    if isinstance(node, ast.Call) and (_called(node) == "dict" or _called(node)[:1].isupper()):
        return [*((None, each) for each in node.args), *((each.arg, each.value) for each in node.keywords)]
    return [(None, each) for each in node.elts] if isinstance(node, ast.List | ast.Tuple) else []


def _unpacked(node: ast.AST) -> list[ast.AST]:
    """`a, b = x, y` as two assignments."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if len(targets) == len(values):
            return [ast.Assign([target], value) for target, value in zip(targets, values, strict=True)]
    return [node]


def _targets(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Assign):
        return [each for target in node.targets for each in getattr(target, "elts", [target])]
    if isinstance(node, ast.AugAssign | ast.AnnAssign):
        return [node.target]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _MUTATES.fullmatch(node.func.attr):
        return [node.func.value]
    return []


def _written(node: ast.AST) -> Iterator[str]:
    if _called(node) == "register_buffer" and isinstance(node, ast.Call) and node.args:
        yield str(getattr(node.args[0], "value", ""))
    for target in _targets(node):
        if name := _own(_container(target)):
            yield name


def _container(target: ast.AST) -> ast.AST:
    return _container(target.value) if isinstance(target, ast.Subscript) else target


def _flags(test: ast.AST) -> set[str]:
    match test:
        case ast.BoolOp(values=parts):
            return set().union(*map(_flags, parts))
        case ast.UnaryOp(op=ast.Not(), operand=part):
            return _flags(part)
        case ast.Compare(
            left=part, ops=[ast.Is() | ast.IsNot() | ast.Eq() | ast.NotEq()], comparators=[ast.Constant()]
        ):
            return _flags(part) if getattr(test.comparators[0], "value", None) in (None, False, True) else set()
    return {_own(test)} - {""}


def _keys(test: ast.AST) -> set[str]:
    differing = (node for node in ast.walk(test) if isinstance(node, ast.Compare) and type(node.ops[0]) is ast.NotEq)
    return {_own(side) for node in differing for side in (node.left, node.comparators[0])} - {""}


def _attributes(node: ast.AST) -> set[str]:
    """Those that `node` reads."""
    return {_own(each) for each in ast.walk(node) if not isinstance(getattr(each, "ctx", None), ast.Store)} - {""}


def _own(node: ast.AST) -> str:
    """The `x` of `self.x`, `getattr(self, "x")` or `hasattr(self, "x")`, or else nothing."""
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
        case ast.Call(
            func=ast.Name(id="getattr" | "hasattr"), args=[ast.Name(id="self"), ast.Constant(value=text), *_]
        ):
            return str(text)
    return ""


def _called(node: ast.AST) -> str:
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""
