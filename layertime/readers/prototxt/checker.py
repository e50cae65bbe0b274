"""Gives a tree of fields its types, by the schema."""

from __future__ import annotations

import contextlib
import math
import re
from itertools import product
from typing import Any

from layertime.errors import InputError, Kind, Place, Problem, did_you_mean
from layertime.readers.prototxt import slips
from layertime.readers.prototxt.parser import Field, Token
from layertime.spec.netspec import Message
from layertime.spec.schema import (
    DATA_BLOCKS,
    ENUMS,
    OPEN_ENUMS,
    OWN_BLOCKS,
    SCHEMA,
    FieldType,
    expected,
    fits,
    members,
)
from layertime.support.units import listing

_INTEGER = re.compile(r"(-?)(?:0[xX]([0-9a-fA-F]{1,30})|0([0-7]{0,30})|([1-9][0-9]{0,30}))")
_FLOAT = re.compile(r"(-?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)[fF]?")
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_MOST_WARNINGS = 100
_MOST_JUDGED = 1000  # different unknown names, since looking for a near one is slow
# Where layertime's own types keep their settings, by names without case or underscores.
_BLOCKS_BY_TYPE = {slips.squeezed(name): name for name in OWN_BLOCKS}
_BLOCKS_BY_TYPE["logsoftmax"] = "softmax_param"


class Checker:
    """Turns fields into messages, collecting every problem rather than stopping at the first."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self._unknown: dict[tuple[str, str], list[Place]] = {}
        self._partly_read: dict[str, tuple[list[Field], Place]] = {}
        self._unknown_members: dict[tuple[str, str], list[Token]] = {}
        self._misplaced: list[Problem] = []
        self._layer = slips.LayerKind("", False)  # the one being read
        self._slips: dict[tuple[str, slips.LayerKind | str], str] = {}

    def message(self, kind: str, fields: list[Field], place: Place) -> Message:
        message = Message(kind, place)
        if kind == "layer":
            message.unread, message.written = _unread_blocks(fields), fields
            has_bottoms = any(item.name == "bottom" for item in fields)
            self._layer = slips.LayerKind(_written_type(fields), has_bottoms)
            fields = self._without_clues(message, fields)
        for item in fields:
            try:
                self._add(message, item)
            except InputError as error:
                self.problems += error.problems
        if kind == "layer":
            self._find_misplaced(message)
        return message

    def _find_misplaced(self, layer: Message) -> None:
        """A setting of this layer in another type's block. Caffe runs such a net, so we do too."""
        own = self._layer.blocks() if self._layer.has_bottoms else ()
        for other in (name for name in layer.values if name.endswith("_param") and name not in own):
            for home, name in product(own, layer[other].values):
                if name in SCHEMA[home] and name not in layer[home]:
                    cause = f"{name} is ignored in {other}, as in Caffe."
                    place, remedy = layer[other].place_of(name), f"It belongs in {home}."
                    self._misplaced.append(Problem(Kind.UNKNOWN_FIELD, cause, remedy, place))

    def _without_clues(self, layer: Message, fields: list[Field]) -> list[Field]:
        """Read the sizes that forks name alike, and return the fields that are still to check."""
        is_data_layer = not self._layer.has_bottoms
        rest = []
        for item in fields:
            entries = [] if isinstance(item.value, Token) else item.value
            if not is_data_layer and _declared(layer, item.name) is None:
                _read_clues(layer, "other_param", entries, item.place)
            elif is_data_layer and entries and item.name in DATA_BLOCKS:
                stock = [entry for entry in entries if entry.name in SCHEMA[item.name]]
                added = [entry for entry in entries if entry.name not in SCHEMA[item.name]]
                unread = _read_clues(layer, "other_data_param", added, item.place)
                item = item._replace(value=stock + unread)
            elif is_data_layer and entries and self._is_a_forks(layer, item):
                unread = _read_clues(layer, "other_data_param", entries, item.place)
                if len(unread) < len(entries):
                    if unread:
                        self._partly_read.setdefault(item.name, (unread, item.place))
                    continue
            rest.append(item)
        return rest

    def _is_a_forks(self, layer: Message, item: Field) -> bool:
        return _declared(layer, item.name) is None and not self._slip(layer, item.name)

    def _slip(self, message: Message, name: str) -> str:
        """How to put an unknown name right. Nothing if it is taken for a fork's."""
        key = (name, self._layer if message.kind == "layer" else message.kind)
        if key not in self._slips and len(self._slips) < _MOST_JUDGED:
            self._slips[key] = slips.remedy(*key)
        return self._slips.get(key, "")

    def _add(self, message: Message, item: Field) -> None:
        declared = _declared(message, item.name)
        if declared is None:
            self._add_unknown(message, item)
        elif item.name in message and not declared.repeated:
            cause = f"{item.name} is already set on line {message.place_of(item.name).line}."
            raise InputError(cause, item.place, remedy="Keep one of the two.")
        elif member := _unknown_member(item, declared.kind):
            self._add_unknown_member(message, item.name, declared.kind, member)
        else:
            message.add(item.name, self._value(item, declared.kind), item.place)

    def _add_unknown(self, message: Message, item: Field) -> None:
        """A fork's field is ignored. Ignoring a slip would time another net than the one meant."""
        self._unknown.setdefault((message.kind, item.name), []).append(item.place)
        message.ignored.append(item.name)
        message.places.setdefault(item.name, []).append(item.place)
        if item.name == "layer":
            cause = f"a layer starts inside the block from line {message.place.line}."
            raise InputError(cause, item.place, remedy="Add the missing `}`.")
        remedy = ""
        if isinstance(item.value, Token) and message.kind.endswith("_param"):
            remedy = slips.remedy_by_value(item.value.text, message)
        if remedy := remedy or self._slip(message, item.name):
            raise InputError(
                f"unknown field {item.name}.",
                item.place,
                remedy=f"{remedy} If it is a fork's own, remove it.",
                kind=Kind.MISSPELT_FIELD,
                field=f"{message.kind}.{item.name}",
            )

    def _add_unknown_member(self, message: Message, name: str, enum: str, member: Token) -> None:
        if meant := slips.meant_by(member.text, members(enum)):
            cause, remedy = f"unknown {name} {member}.", f"Did you mean {meant}?"
            raise InputError(cause, member.place, remedy=remedy, kind=Kind.MISSPELT_FIELD)
        self._unknown_members.setdefault((name, member.text), []).append(member)
        message.ignored.append(name)

    def _value(self, item: Field, kind: str) -> Any:
        if kind == "any":
            return None
        if kind not in SCHEMA:
            return scalar(item, kind)
        return self.message(kind, block(item), item.place)

    def first_problem(self, settings: Field) -> Problem | None:
        """What keeps a block of settings from being read in full, if anything does."""
        try:
            self.message(settings.name, block(settings), settings.place)
        except InputError as error:
            return error.problems[0]
        for (kind, name), places in self._unknown.items():
            hint = did_you_mean(name, SCHEMA[kind], cutoff=0.8)
            return Problem(Kind.BAD_SETTING, f"layertime's {kind} has no {name}.", hint, places[0])
        return next(iter(self.problems), None)

    def warnings(self) -> list[Problem]:
        """One for each unknown field, however often it recurs."""
        found = self._misplaced[:_MOST_WARNINGS]
        for (block_kind, name), places in list(self._unknown.items())[:_MOST_WARNINGS]:
            cause = f"unknown field {name} is ignored{_again(len(places))}."
            field = f"{block_kind}.{name}"
            found.append(Problem(Kind.UNKNOWN_FIELD, cause, "", places[0], field=field))
        if (rest := len(self._unknown) - _MOST_WARNINGS) > 0:
            found.append(Problem(Kind.UNKNOWN_FIELD, f"{rest} more unknown fields are ignored."))
        for name, (unread, place) in list(self._partly_read.items())[:_MOST_WARNINGS]:
            names = listing(list(dict.fromkeys(entry.name for entry in unread)), most=8)
            cause = f"unknown block {name} is read for the input's shape, ignoring {names}."
            found.append(Problem(Kind.UNKNOWN_FIELD, cause, "", place, field=f"layer.{name}"))
        for (name, _), uses in list(self._unknown_members.items())[:_MOST_WARNINGS]:
            cause = f"unknown {name} {uses[0]} is ignored{_again(len(uses))}."
            found.append(Problem(Kind.UNKNOWN_FIELD, cause, "", uses[0].place, field=name))
        return found


def _declared(message: Message, name: str) -> FieldType | None:
    """A fork's block is unknown, even if one of layertime's own has its name."""
    if name in OWN_BLOCKS and name in message.unread:
        return None
    return SCHEMA[message.kind].get(name)


def _written_type(layer: list[Field]) -> str:
    written = next((item.value for item in layer if item.name == "type"), None)
    return written.text if isinstance(written, Token) else ""


def _unread_blocks(layer: list[Field]) -> dict[str, Problem]:
    """The blocks of settings that would make one of layertime's own types a fork's, and why."""
    type_name, unread = _written_type(layer), {}
    for item in layer:
        if item.name.endswith("_param") and (problem := _why_unread(item, type_name)):
            unread[item.name] = problem
    return unread


def _why_unread(item: Field, type_name: str) -> Problem | None:
    if item.name == _BLOCKS_BY_TYPE.get(slips.squeezed(type_name)):
        return Checker().first_problem(item)  # on trial, so that a fork's leaves no errors behind
    if item.name in OWN_BLOCKS or item.name not in SCHEMA["layer"]:
        return Problem(Kind.BAD_SETTING, f"{item.name} is unknown.", place=item.place)
    return None


def _again(count: int) -> str:
    return f" (and {count - 1} more like it)" if count > 1 else ""


def _unknown_member(item: Field, kind: str) -> Token | None:
    """The value of an enum that forks extend, if it is none of the known ones."""
    if kind not in OPEN_ENUMS or not isinstance(item.value, Token):
        return None
    return None if fits(_convert(item.value, kind), kind) else item.value


def _read_clues(layer: Message, home: str, entries: list[Field], place: Place) -> list[Field]:
    """Copy to the layer's block `home` the entries that it knows, and return the others."""
    clues, known, unread = layer[home], SCHEMA[home], []
    for entry in entries:
        if entry.name in known and (known[entry.name].repeated or entry.name not in clues):
            with contextlib.suppress(InputError):  # the fork may mean something else by the name
                clues.add(entry.name, scalar(entry, known[entry.name].kind), entry.place)
                continue
        unread.append(entry)
    if clues.values and home not in layer:
        layer.add(home, clues, place)
    return unread


def block(item: Field) -> list[Field]:
    """The fields inside `name { ... }`."""
    if isinstance(item.value, Token):
        raise InputError(
            f"{item.name} is a block.", item.place, remedy=f"Write `{item.name} {{ ... }}`."
        )
    return item.value


def scalar(item: Field, kind: str) -> Any:
    """The value of `name: value` as a Python string, number or boolean."""
    token = item.value
    if not isinstance(token, Token):
        raise InputError(
            f"{item.name} takes one value.", item.place, remedy=f"Write `{item.name}: value`."
        )
    value = _convert(token, kind)
    if not fits(value, kind):
        remedy = did_you_mean(token.text, members(kind), cutoff=0.6)
        if token.kind == "word" and kind in ("int", "uint", "float"):
            remedy = "If that is a template's placeholder, replace it with a value."
        cause = f"{item.name} must be {expected(kind)}, not {token}."
        raise InputError(cause, token.place, remedy=remedy)
    return value


def _convert(token: Token, kind: str) -> Any:
    """The token as a Python value of this kind, or None if it is not written as one."""
    if kind in ENUMS:
        number = None if token.kind == "string" else _integer(token.text)
        by_number = number is not None and 0 <= number < len(ENUMS[kind])
        return ENUMS[kind][number or 0] if by_number else token.text
    if (kind == "string") != (token.kind == "string"):
        return None
    if kind == "string":
        return token.text
    if kind == "bool":
        return _BOOLEANS.get(token.text.lower())
    return _float(token.text) if kind == "float" else _integer(token.text)


def _integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    if not match:
        return None
    sign, hexadecimal, octal, decimal = match.groups()
    size = int(hexadecimal, 16) if hexadecimal else int(decimal or "0") or int(octal or "0", 8)
    return -size if sign else size


def _float(text: str) -> float | None:
    if text.lower().lstrip("-") in ("inf", "infinity"):
        return -math.inf if text.startswith("-") else math.inf
    match = _FLOAT.fullmatch(text)
    return float(match[1]) if match and math.isfinite(float(match[1])) else None
