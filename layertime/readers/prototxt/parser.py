"""Parses protobuf's text format into a tree of fields, without knowing what they mean."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from layertime.errors import InputError, Place
from layertime.readers.files import decode_name
from layertime.support.text import with_plain_newlines

MAX_DEPTH = 100
MAX_LAYERS = 100_000
_IF_PLACEHOLDER = "If this is a template's placeholder, replace it with a value."
_CLOSERS = {"{": "}", "<": ">"}
_DEPTH_CHANGE = {"{": 1, "<": 1, "}": -1, ">": -1}
_OUTLINE = re.compile(r"""[{}<>]|layers?\b|#.*|//.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
# Besides Unicode's spaces: zero-width ones, and DOS's end mark.
_TOKEN = re.compile(
    r"""
    (?P<word>    [A-Za-z_][A-Za-z0-9_]* )
  | (?P<symbol>  [{}<>\[\]:;,\-\u2212] )
  | (?P<space>   [\s\u200b-\u200f\u2060\ufeff\x1a]+ | \#[^\n]* | //[^\n]* | /\*[\s\S]*?\*/ )
  | (?P<number>  \.?[0-9] (?: [0-9A-Za-z_.] | (?<=[eE])[+-] )* )
  | (?P<string>  "[^"\\\n]*(?:\\.[^"\\\n]*)*" | '[^'\\\n]*(?:\\.[^'\\\n]*)*'
               | [\u201c\u201d\u201e][^\u201c\u201d"\n]*[\u201c\u201d"]
               | [\u2018\u2019][^\u2018\u2019'\n]*[\u2018\u2019'] )
  | (?P<stray>   . )
    """,
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(
    r"""
    \$\{[^}\n]{0,60}\}                            # ${size}
  | %\(\w{1,60}\)\w?                              # %(size)d
  | [$%@]{1,3} \#\w{1,60}\# [$%@]{0,3}            # $#size#$
  | [$%@]{1,3} [(\[<{]{1,2} \w{1,60} [)\]>}]{1,2}  # $(size)
  | [$%@]{1,3} \w{1,60} [$%@]{0,3}                # $size, @size@ or %d
  | %=? [ ]? \w{1,60} [ ]? %                      # <%= size %>
  | \$ [^\s{}]{1,60}
  | \?+
    """,
    re.VERBOSE,
)
_ESCAPE = re.compile(
    rb"\\(?:([0-7]{1,3})|[xX]([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5})|(.))"
)
_SIMPLE_ESCAPES = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\"", strict=True))


class Token(NamedTuple):
    kind: str  # word, symbol, number, string or end
    text: str  # a string's is unquoted and unescaped
    place: Place

    def __str__(self) -> str:
        if self.kind == "end":
            return "the end of the file"
        text = self.text if len(self.text) <= 40 else self.text[:40] + "..."
        return f'"{text}"' if self.kind == "string" else f"`{text}`"


class Field(NamedTuple):
    """`name: value` or `name { fields }`. A `[a, b]` list becomes one field for each item."""

    name: str
    value: Token | list[Field]
    place: Place


def parse(text: str, file: str) -> list[Field]:
    text = with_plain_newlines(text)
    if text.count("layer") > MAX_LAYERS:
        _check_layer_count(text, file)
    return _Parser(text, file).fields(opener=None, depth=0)


def _check_layer_count(text: str, file: str) -> None:
    """Skims brackets and layers alone, because parsing that many would take a while."""
    count = depth = 0
    for match in _OUTLINE.finditer(text):
        depth += _DEPTH_CHANGE.get(match[0], 0)
        count += depth == 0 and match[0].startswith("layer")
        if count > MAX_LAYERS:
            line, start = text.count("\n", 0, match.start()), text.rfind("\n", 0, match.start())
            cause = f"more than the limit of {MAX_LAYERS:,} layers."
            raise InputError(
                cause, Place(file, line + 1, match.start() - start), remedy="Time the net in parts."
            )


class _Parser:
    def __init__(self, text: str, file: str) -> None:
        self.tokens = tokenize(text, file)
        self.next = next(self.tokens)

    def take(self) -> Token:
        token = self.next
        self.next = next(self.tokens, token)
        return token

    def accept(self, symbols: str) -> Token | None:
        return self.take() if self.next.kind == "symbol" and self.next.text in symbols else None

    def fields(self, opener: Token | None, depth: int) -> list[Field]:
        found: list[Field] = []
        while not (self.accept(_CLOSERS[opener.text]) if opener else self.next.kind == "end"):
            name = self.take()
            if name.kind != "word":
                raise _not_a_field(name, opener)
            colon = self.accept(":")
            values = self.items(name, depth) if self.accept("[") else [self.value(name, depth)]
            if not colon and values and isinstance(values[0], Token):
                raise InputError(
                    f"a colon is missing after {name}.", name.place, remedy="Write `name: value`."
                )
            found += [Field(name.text, value, name.place) for value in values]
            self.accept(";,")
        return found

    def items(self, name: Token, depth: int) -> list[Token | list[Field]]:
        values: list[Token | list[Field]] = []
        while not self.accept("]"):
            if values and not self.accept(","):
                raise InputError(f"expected `,` or `]`, found {self.next}.", self.next.place)
            values.append(self.value(name, depth))
        return values

    def value(self, name: Token, depth: int) -> Token | list[Field]:
        if opener := self.accept("{<"):
            if depth >= MAX_DEPTH:
                cause = f"nested deeper than the limit of {MAX_DEPTH} levels."
                raise InputError(cause, name.place, remedy="Is a `}` missing?")
            return self.fields(opener, depth + 1)
        minus = self.accept("-\u2212")
        token = self.take()
        if token.kind == "end":
            raise InputError(
                f"the file ends before {name} has a value.",
                token.place,
                remedy="It may have been cut short.",
            )
        if token.kind == "symbol" or (minus and token.kind == "string"):
            remedy = _IF_PLACEHOLDER if token.text in ("}", ">") else ""  # {size} or <size>
            cause = f"expected a value for {name}, found {token}."
            raise InputError(cause, token.place, remedy=remedy)
        if token.kind == "string" and self.next.kind == "string":
            parts = [token.text]
            while self.next.kind == "string":
                parts.append(self.take().text)
            return token._replace(text="".join(parts))
        return Token(token.kind, "-" + token.text, minus.place) if minus else token


def _not_a_field(token: Token, opener: Token | None) -> InputError:
    cause, remedy = f"expected a field name, found {token}.", "Fields are written as `name: value`."
    if opener and token.kind == "end":
        cause = f"the file ends before the {opener} on line {opener.place.line} is closed."
        remedy = f"It may have been cut short, or a `{_CLOSERS[opener.text]}` is missing."
    elif token.kind == "symbol" and token.text in "}>":
        cause = f"this {token} closes nothing."
        remedy = "Delete it, or add the bracket that opens it."
    elif token.kind == "symbol" and token.text in "{<":
        remedy = _IF_PLACEHOLDER
    return InputError(cause, token.place, remedy=remedy)


def tokenize(text: str, file: str) -> Iterator[Token]:
    """Every token of `text`, then one of kind `end`."""
    line, line_start = 1, 0
    for match in _TOKEN.finditer(text):
        kind, written = match.lastgroup or "", match[0]
        if kind == "space":
            if "\n" in written:
                line += written.count("\n")
                line_start = match.start() + written.rindex("\n") + 1
            continue
        place = Place(file, line, match.start() - line_start + 1)
        if kind == "stray":
            cause, remedy = _explain_stray(text, match.start())
            raise InputError(cause, place, remedy=remedy)
        yield Token(kind, _unquote(written) if kind == "string" else written, place)
    yield Token("end", "", Place(file, line, len(text) - line_start + 1))


def _unquote(written: str) -> str:
    body = written[1:-1]
    if body.isascii() and "\\" not in body:
        return body
    return decode_name(_ESCAPE.sub(_unescape, body.encode("utf-8", "replace")))


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, short, long, other = match.groups()
    if octal or hexadecimal:
        return bytes([(int(octal, 8) if octal else int(hexadecimal, 16)) & 0xFF])
    if short or long:
        return chr(int(short or long, 16)).encode("utf-8", "replace")
    # An unknown escape is most likely a Windows path, so it stays as written.
    return bytes([_SIMPLE_ESCAPES[other[0]]]) if other[0] in _SIMPLE_ESCAPES else match[0]


def _explain_stray(text: str, start: int) -> tuple[str, str]:
    """The cause and the remedy."""
    character = text[start]
    if placeholder := _PLACEHOLDER.match(text, start):
        return f"{placeholder[0]} is a template's placeholder.", "Replace it with a value."
    if character in "\"'\u201c\u201d\u2018\u2019":
        if "\n" not in text[start:].rstrip():
            return "the file ends inside this string.", "It may have been cut short; copy it again."
        return "this string has no closing quote on its line.", 'End it with a straight quote (").'
    if character == "\x1b":
        return "this is a terminal's colour code.", "Save the text again without colours."
    plain = unicodedata.normalize("NFKC", character)
    name = unicodedata.name(character, f"U+{ord(character):04X}").lower()
    if plain != character and plain.isascii():
        return f"unexpected {name} ({character}).", f"Type {plain} instead."
    shown = f" ({character})" if character.isprintable() else ""
    return (
        f"unexpected {name}{shown}.",
        "Fields are written as `name: value`; comments start with #.",
    )
