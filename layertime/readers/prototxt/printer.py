"""Prints a `NetSpec` as prototxt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from layertime.readers.prototxt.parser import Field, Token
from layertime.spec.netspec import Message, NetSpec
from layertime.spec.schema import SCHEMA

WIDTH = 100
MOST_REPEATS = 6  # more values of one field are written as a list
Entry = tuple[str, "str | list[Entry]"]


def to_prototxt(spec: NetSpec) -> str:
    return "".join(f"{line}\n" for line in _lines(_entries(spec.fields), indent=""))


def _entries(message: Message) -> list[Entry]:
    if message.written:  # which keeps the fields that layertime does not read
        return _as_written(message.written)
    entries: list[Entry] = []
    for name in sorted(message.values, key=lambda name: name == "layer"):
        kind = SCHEMA[message.kind][name].kind
        for value in message.values[name] if kind != "any" else ():
            entries.append((name, _entries(value) if kind in SCHEMA else _scalar(value, kind)))
    return entries


def _as_written(fields: Sequence[Field]) -> list[Entry]:
    return [
        (name, _scalar(value.text, value.kind) if isinstance(value, Token) else _as_written(value))
        for name, value, _ in fields
    ]


def _scalar(value: Any, kind: str) -> str:
    if kind == "string":
        return '"' + "".join(map(_escaped, value)) + '"'
    if kind == "bool":
        return str(value).lower()
    return str(value).removesuffix(".0") if kind == "float" else str(value)


def _escaped(character: str) -> str:
    """A terminal would obey a control or a bidirectional character. Any Caffe reads octal bytes."""
    if character in '"\\':
        return f"\\{character}"
    if character.isprintable():
        return character
    return "".join(f"\\{byte:03o}" for byte in character.encode("utf-8", "replace"))


def _lines(entries: list[Entry], indent: str) -> Iterator[str]:
    for name, run in groupby(entries, key=lambda entry: entry[0]):
        values = [value for _, value in run]
        texts = [value for value in values if isinstance(value, str)]
        if len(texts) == len(values) > MOST_REPEATS and name not in ("bottom", "top"):
            yield from _list(name, texts, indent)
            continue
        for value in values:
            line = f"{indent}{_in_one_line(name, value)}"
            if isinstance(value, str) or (indent and len(line) <= WIDTH):
                yield line
            else:
                yield f"{indent}{name} {{"
                yield from _lines(value, f"{indent}  ")
                yield f"{indent}}}"


def _in_one_line(name: str, value: str | list[Entry]) -> str:
    if isinstance(value, str):
        return f"{name}: {value}"
    return " ".join([f"{name} {{", *(_in_one_line(*entry) for entry in value), "}"])


def _list(name: str, texts: list[str], indent: str) -> Iterator[str]:
    each = max((WIDTH - len(indent) - 2) // (max(map(len, texts)) + 2), 1)
    rows = [", ".join(texts[start : start + each]) for start in range(0, len(texts), each)]
    yield f"{indent}{name}: ["
    yield from (f"{indent}  {row}," for row in rows[:-1])
    yield from (f"{indent}  {rows[-1]}", f"{indent}]")
