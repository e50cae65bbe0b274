"""Finds who makes and who reads each value, and swaps groups of drafts for single ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from layertime.spec.onnx.drafts import Draft, Sketch
from layertime.spec.onnx.values import Value

# It looks back from a draft, and gives the draft that has taken its place, if any.
Rule = Callable[["Web", Draft], Draft | None]


class Web:
    def __init__(self, sketch: Sketch) -> None:
        self.sketch, self.outputs = sketch, set(sketch.outputs)
        self.order: dict[Draft, int] = {}
        # Each with the places among its bottoms, so that a wide Concat is never searched.
        self.readers: dict[Value, dict[Draft, list[int]]] = defaultdict(dict)
        self.examined: set[object] = set()  # by rules that look at all of a value's readers
        self._makers: dict[Value, Draft] = {}
        self._places_among_tops: dict[Value, int] = {}
        for index, draft in enumerate(sketch.drafts):
            self.add(draft, index)

    def rewrite(self, rules: Sequence[Rule]) -> None:
        """One pass from the inputs on, so a rule finds all that lies behind it rewritten."""
        for first in self.sketch.drafts:
            draft = first if first in self.order else None
            while draft in self.order:
                draft = next((new for rule in rules if (new := rule(self, draft))), None)
        self.sketch.drafts = sorted(self.order, key=self.order.__getitem__)

    def maker(self, value: Value, *types: str) -> Draft | None:
        """The draft that makes a value, if it has one of these types."""
        draft = self._makers.get(value)
        return draft if draft and (draft.type in types or not types) else None

    def is_closed(self, group: Sequence[Draft]) -> bool:
        """Whether, of all that the group makes, only its last draft's tops are seen outside it."""
        inner = [top for draft in group if draft is not group[-1] for top in draft.tops]
        return self.outputs.isdisjoint(inner) and all(
            reader in group for top in inner for reader in self.readers[top]
        )

    def swap(self, group: Sequence[Draft], new: Draft) -> Draft | None:
        """Put `new` in the place of the group's last draft, if the group is closed."""
        if not self.is_closed(group):
            return None
        index = self.order[group[-1]]
        for draft in dict.fromkeys(group):
            self.remove(draft)
        self.add(new, index)
        return new

    def add(self, draft: Draft, index: int) -> None:
        self.order[draft] = index
        draft.bottoms = list(draft.bottoms)  # its own, since `redirect` writes into it
        self._makers.update(dict.fromkeys(draft.tops, draft))
        self._places_among_tops.update((value, place) for place, value in enumerate(draft.tops))
        for place, value in enumerate(draft.bottoms):
            self.readers[value].setdefault(draft, []).append(place)

    def remove(self, draft: Draft) -> None:
        del self.order[draft]
        for value in draft.tops:
            del self._makers[value]
        for value in draft.bottoms:
            self.readers[value].pop(draft, None)

    def redirect(self, old: Value, new: Value) -> None:
        """The readers of one value get another."""
        for reader, places in self.readers.pop(old, {}).items():
            for place in places:
                reader.bottoms[place] = new
            self.readers[new].setdefault(reader, []).extend(places)

    def give_top(self, maker: Draft, old: Value, new: Value) -> None:
        place = self._places_among_tops[new] = self._places_among_tops.pop(old)
        maker.tops[place] = new
        self._makers[new] = self._makers.pop(old)
