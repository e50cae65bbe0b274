"""A block of typed fields, which knows where each value was written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from layertime.errors import Place, Problem
from layertime.spec.schema import SCHEMA


@dataclass
class Message:
    """A checked block of fields. `message["stride"]` gives the value or Caffe's default."""

    kind: str
    place: Place
    values: dict[str, list[Any]] = field(default_factory=dict)
    places: dict[str, list[Place]] = field(default_factory=dict)
    # In a layer: the blocks that may be a fork's, each with the reason.
    unread: dict[str, Problem] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list, compare=False)  # the names of forks' fields
    written: Sequence[Any] = field(default=(), compare=False)  # a layer's fields, if it was text

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        declared = SCHEMA[self.kind][name]
        if declared.repeated:
            return self.values.get(name, [])
        if name in self.values:
            return self.values[name][0]
        return Message(declared.kind, self.place) if declared.kind in SCHEMA else declared.default

    def get(self, name: str, otherwise: Any) -> Any:
        """The value as written, for fields whose default depends on something else."""
        return self.values.get(name, [otherwise])[0]

    def place_of(self, name: str, index: int = 0) -> Place:
        """Where a field is written, or where its block starts if it is absent."""
        places = self.places.get(name, [])
        return places[index] if index < len(places) else self.place

    def add(self, name: str, value: Any, place: Place) -> None:
        self.values.setdefault(name, []).append(value)
        self.places.setdefault(name, []).append(place)
