"""Builds dataclasses from parsed JSON, holding every value to its field's annotation."""

import dataclasses
import types
import typing
from typing import Any

LARGEST = 1e30  # products and quotients of such numbers stay finite

_KIND_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class UnknownKeyError(ValueError):
    pass


def build(kind: Any, value: Any, place: str = "") -> Any:
    """`value` as a `kind`. A ValueError says where it is not one, as in `cases[2].shape.m`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else build(arguments[0], value, place)
    expected = dict if dataclasses.is_dataclass(kind) else origin or kind
    if type(value) is not expected and (expected, type(value)) != (float, int):
        raise ValueError(f"{place} is not {_KIND_NAMES[expected]}")
    if expected in (int, float) and not abs(value) < LARGEST:
        raise ValueError(f"{place} is out of range")
    if origin is list:
        return [build(arguments[0], item, f"{place}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: build(arguments[1], item, f"{place}[{key!r}]") for key, item in value.items()}
    return _build_record(kind, value, place) if expected is dict else value


def _build_record(kind: Any, values: dict[str, Any], place: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := [key for key in values if key not in fields]:
        raise UnknownKeyError(f"{place or 'it'} has the unknown key {unknown[0]!r}")
    built = {}
    for name, field in fields.items():
        inner = f"{place}.{name}" if place else name
        if name in values:
            built[name] = build(field.type, values[name], inner)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{inner} is missing")
    return kind(**built)
