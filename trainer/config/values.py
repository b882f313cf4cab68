"""From what was written to a value of the type that its key declares."""

import dataclasses
import re
import types
import typing
import unicodedata
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import PydanticSchemaGenerationError

from trainer.config.schema import BadKey, coerce
from trainer.config.settings import Bare

_NULLS = ("", "~", "null", "Null", "NULL", "None")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,99}(?<!_)")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Key:
    """A dataclass field with its type resolved."""

    field: dataclasses.Field
    annotation: Any

    def takes(self, kind: Any) -> bool:
        return any(each is kind or typing.get_origin(each) is kind for each in alternatives(self.annotation))

    def convert(self, value: Any) -> Any:
        name = self.field.name
        value = _interpret(value, self.annotation)
        if value is None and self.field.default is None:
            return None
        if value is None and not (self.takes(list) or self.takes(types.NoneType)):
            raise BadKey(name, "has no value; give it one, or leave the key out for its default")
        try:
            value = coerce(name, self.annotation, value)
        except PydanticSchemaGenerationError:
            # argparse's convention for a type that it does not know.
            value = alternatives(self.annotation)[0](value) if isinstance(value, str) else value
        choices = self.field.metadata.get("choices")
        if choices and any(each not in choices for each in (value if isinstance(value, list) else [value])):
            raise BadKey(name, f"should be one of {', '.join(map(str, choices))}, but it is {value!r:.80}")
        if value != value:
            raise BadKey(name, "should be a number, but it is NaN")
        return value


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return alternatives(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(annotation) for each in alternatives(member)]
    return [annotation]


def _interpret(value: Any, annotation: Any) -> Any:
    kinds = alternatives(annotation)
    if isinstance(value, dict):
        # No schema says what these are, and a model would take "false" for true.
        return {name: _untyped(_unquoted(each)) for name, each in value.items()}
    if isinstance(value, list):
        items = [typing.get_args(kind) for kind in kinds if typing.get_origin(kind) is list]
        return [_interpret(each, items[0][0] if items and items[0] else Any) for each in value]
    if not isinstance(value, str):
        return value
    if isinstance(value, Bare) and value in _NULLS:
        return None
    word = unicodedata.normalize("NFKC", value).strip().lower()
    for choice in (choice for kind in kinds if typing.get_origin(kind) is Literal for choice in typing.get_args(kind)):
        if word == str(choice).lower():
            return choice
    if bool in kinds and word in _BOOLEANS:
        return _BOOLEANS[word]
    if not {int, float, bool, Any}.isdisjoint(kinds) and str not in kinds:
        if Any in kinds:
            return _untyped(value)
        return None if word == "none" and types.NoneType in kinds else _untyped(Bare(word)) if word else ""
    if any(typing.get_origin(kind) is Literal for kind in kinds) and _BOOLEANS.get(word) is False:
        return False
    return str(value)


def _unquoted(value: Any) -> Any:
    is_typed = isinstance(value, str) and (_FLOAT.fullmatch(value) or value.lower() in ("true", "false"))
    return Bare(value) if is_typed else value


def _untyped(value: Any) -> Any:
    """As YAML 1.2 reads it, and with yes and no as booleans."""
    if isinstance(value, dict):
        return {name: _untyped(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_untyped(each) for each in value]
    if not isinstance(value, Bare):
        return value
    if value in _NULLS:
        return None
    if _INTEGER.fullmatch(value):
        return int(value.replace("_", ""))
    return float(value) if _FLOAT.fullmatch(value) else _BOOLEANS.get(value.lower(), str(value))
