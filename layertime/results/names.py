"""What a layer is called wherever people read it or type it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

_SPLIT = re.compile(r"(\S+)_(\d+)_split\b")  # Caffe's name: blob, layer, and which top


def short_names(names: Sequence[str]) -> dict[str, str]:
    """What each is shown as: a Split is named after the layer whose top it copies."""
    known = {member for name in names for member in re.split(r"\+| → ", name)}

    def short(split: re.Match[str]) -> str:
        both, top = split[1], split[2]
        # Either name may hold underscores. Most layers are named as their blobs are.
        ends = (both[i + 1 :] for i, character in enumerate(both) if character == "_")
        layer = next((end for end in ends if end in known or both == f"{end}_{end}"), both)
        return f"{layer} split" + f" {top}" * (top != "0")

    made = {name: _SPLIT.sub(short, name) for name in names if "_split" in name}
    uses = Counter([*made.values(), *names])
    return {name: made[name] if name in made and uses[made[name]] == 1 else name for name in names}
