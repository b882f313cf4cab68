"""The names that users' code mentions. Nothing is run, and no source file is needed."""

import dis
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import paddle


def methods_of(kind: type) -> Iterator[tuple[str, types.CodeType]]:
    """The methods and properties of `kind` and its bases, but not those that every layer has."""
    for base in kind.__mro__[: kind.__mro__.index(paddle.nn.Layer) if issubclass(kind, paddle.nn.Layer) else -1]:
        for name, member in vars(base).items():
            method = member.fget if isinstance(member, property) else member
            if inspect.isroutine(method) and (code := getattr(inspect.unwrap(method), "__code__", None)):
                yield name, code


def names_in(code: types.CodeType, *, strings: bool = False) -> frozenset[str]:
    """Attributes and globals, and with `strings` the literals that could be keys."""
    inner = (names_in(each, strings=strings) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union((each for each in code.co_consts if strings and type(each) is str), *inner)


@functools.lru_cache(maxsize=512)
def names_used_by(kind: Any, *, strings: bool = False) -> frozenset[str]:
    """What an instance mentions once it has been made."""
    later = (code for name, code in methods_of(kind) if name == "__call__" or not name.startswith("__"))
    return frozenset().union(*(names_in(code, strings=strings) for code in later))


def names_stored_in(code: types.CodeType) -> set[str]:
    """The attributes that it assigns, of whatever object."""
    inner = (names_stored_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}.union(*inner)


def own_methods(kind: type) -> list[types.CodeType]:
    """Those that the class itself defines."""
    methods = (each.fget if isinstance(each, property) else each for each in vars(kind).values())
    found = (getattr(inspect.unwrap(each), "__code__", None) for each in methods if inspect.isfunction(each))
    return [each for each in found if each]


def any_calls(things: Iterable[Any], name: str) -> bool:
    """Whether code of the user's in one of `things` mentions `name`."""
    for thing in things:
        functions = [each for each in getattr(thing, "__dict__", {}).values() if isinstance(each, types.FunctionType)]
        for base in type(thing).__mro__:
            if base.__module__.partition(".")[0] not in ("paddle", "trainer"):
                functions += [each for each in vars(base).values() if isinstance(each, types.FunctionType)]
        if any(name in names_in(each.__code__) for each in functions):
            return True
    return False
