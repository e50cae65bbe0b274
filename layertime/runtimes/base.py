"""What the timing loop asks of another runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field

from layertime.graph.plan import Step
from layertime.layers.base import Arrays


@dataclass(eq=False)
class Row:
    """What a runtime ran as one. It has no steps if layertime cannot compute it."""

    name: str
    type: str
    steps: list[Step] = field(default_factory=list)
    module: str = ""

    @classmethod
    def of(cls, steps: list[Step]) -> Row:
        """It counts for the module of its largest product, and not of a Pad before that."""
        names, types = zip(*((step.name, step.type) for step in steps), strict=True)
        module = max(steps, key=lambda step: step.layer.macs).module
        return cls("+".join(names), "+".join(types), steps, module)


@dataclass
class RowTimes:
    """One profiled iteration, in seconds by each row's name."""

    forward: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    backward: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class Runner(ABC):
    version: str

    @abstractmethod
    def run(self) -> tuple[float, float]:
        """The seconds of forward and of backward, with no profiler."""

    @abstractmethod
    def profile(self) -> RowTimes:
        """One iteration under the profiler. Its times may be filled in only by `rows`."""

    @abstractmethod
    def rows(self) -> list[Row]:
        """In the model's order, once the last iteration has run."""

    @abstractmethod
    def outputs(self) -> Arrays:
        """Of a translated model, with nothing dropped out."""

    def close(self) -> None:  # noqa: B027
        """Removes its files, if it has any."""
