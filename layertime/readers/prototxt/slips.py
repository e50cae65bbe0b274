"""Tells a slip of the keyboard from a name that a fork of Caffe has added.

Forks build their names from other words and letters: `lstm_param`, `kernel_d`. A slip has the words
of a known name, but mistyped, cut short or with an ending: `kernel_sise`, `num_out`, `padding`.
Or it lacks one of them, as `size` for `local_size`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import NamedTuple

from layertime.layers.base import find_type
from layertime.layers.inputs import Input
from layertime.spec.netspec import Message
from layertime.spec.schema import DATA_BLOCKS, OPEN_ENUMS, OWN_BLOCKS, SCHEMA, members

_SHORTEST_WORD = 3  # below this, another letter is another meaning, as in pad_h and pad_d
_LONG_WORD = 9  # from here on, two letters may be wrong
_LONGEST_NAME = 60
_ENDING = re.compile(r"(?<=...)(ing|ion|ed|es|e|s)$")
_IDLE_WORDS = {"use", "no", "n", "num"}  # as in use_bias and n_groups
_INPUT_BLOCKS = (*DATA_BLOCKS, "input_param", "dummy_data_param")
_LAYER_FIELDS = [name for name in SCHEMA["layer"] if not name.endswith("_param")]


def squeezed(name: str) -> str:
    """What `inner_product_param` and the types InnerProduct and INNER_PRODUCT have in common."""
    return name.lower().removesuffix("_param").replace("_", "")


class LayerKind(NamedTuple):
    type: str
    has_bottoms: bool

    def blocks(self) -> tuple[str, ...]:
        """Those that it reads. No other is misspelt in it: an LSTM needs no `loss_param`."""
        _, kind = find_type(self.type) or (self.type, None)
        if kind is Input or (kind is None and not self.has_bottoms):
            return _INPUT_BLOCKS
        if kind is None:
            return ()
        names = [kind.block, getattr(kind, "c3d_block", "")]
        names += ["loss_param"] if kind.loss_weight else []
        # layertime's own types refuse an unknown block themselves, as a fork's.
        return tuple(name for name in names if name in SCHEMA and name not in OWN_BLOCKS)


def remedy(name: str, within: LayerKind | str) -> str:
    """For a name that is unknown in a layer or a block. Nothing if it may well be a fork's."""
    if isinstance(within, LayerKind):
        return _remedy_in_layer(name, within)
    known = [*SCHEMA[within], *(SCHEMA["other_data_param"] if within in DATA_BLOCKS else ())]
    meant = meant_by(name, [other for other in known if other != name])
    return _suggest(meant or _with_more_words(name, within))


def _with_more_words(written: str, block: str) -> str:
    """Forks do give data layers a plain `height`, and others a `filler`."""
    if block in (*_INPUT_BLOCKS, "net") or not (words := _stems(written)):
        return ""
    settings = [
        name for name, field in SCHEMA[block].items() if field.kind not in ("any", "filler")
    ]
    return next((name for name in settings if words <= _stems(name)), "")


def _stems(name: str) -> set[str]:
    return {_ENDING.sub("", word) for word in name.lower().split("_") if word not in _IDLE_WORDS}


def remedy_by_value(value: str, block: Message) -> str:
    """Whatever its name, `op: PROD` is meant for the unset field that can be PROD."""
    for name, field in SCHEMA[block.kind].items():
        if name not in block and field.kind not in OPEN_ENUMS and value in members(field.kind):
            return _suggest(name)
    return ""


def _remedy_in_layer(name: str, layer: LayerKind) -> str:
    blocks = layer.blocks()
    homes = [block for block in blocks if name in SCHEMA[block]]
    # Forks give a layer blocks of any name, and Intel's gives it an engine.
    if homes and not name.endswith(("_param", "engine")):
        return f"It belongs in {' or '.join(homes[:2])}."
    meant = meant_by(name, (*_LAYER_FIELDS, *blocks))
    # Forks name a block after its type, as in deconvolution_param.
    is_a_forks = squeezed(layer.type) == squeezed(name) != squeezed(meant)
    return "" if is_a_forks else _suggest(meant)


def _suggest(meant: str) -> str:
    return f"Did you mean {meant}?" if meant else ""


def meant_by(written: str, known: Iterable[str]) -> str:
    """The known name for which this one is a slip, or nothing."""
    if len(written) > _LONGEST_NAME:
        return ""
    near = [name for name in known if _is_slip(written.lower(), name.lower())]

    def distance(name: str) -> tuple[bool, int]:
        """`padding` means pad, although pad_d has more of its letters."""
        return name.count("_") != written.count("_"), _wrong_letters(written.lower(), name.lower())

    return min(near, key=distance, default="")


def _is_slip(written: str, known: str) -> bool:
    if written.replace("_", "") == known.replace("_", ""):
        return True
    words, known_words = written.split("_"), known.split("_")
    if len(words) == 1:  # it may be several, run together
        known_words = ["".join(known_words)]
    return len(words) == len(known_words) and all(map(_is_same_word, words, known_words))


def _is_same_word(written: str, known: str) -> bool:
    if written == known or written[:1] == known:  # kernel_height spells out kernel_h
        return True
    if min(len(written), len(known)) < _SHORTEST_WORD:
        return False
    if known.startswith(written) or sorted(written) == sorted(known):
        return True
    allowed = 2 if len(known) >= _LONG_WORD else 1
    stems = _ENDING.sub("", written), _ENDING.sub("", known)
    return min(_wrong_letters(written, known), _wrong_letters(*stems)) <= allowed


def _wrong_letters(a: str, b: str) -> int:
    shared = sum(run.size for run in SequenceMatcher(None, a, b).get_matching_blocks())
    return max(len(a), len(b)) - shared
