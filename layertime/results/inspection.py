"""What `inspect` finds."""

from __future__ import annotations

from dataclasses import dataclass

from layertime.results.shown import Shown


@dataclass(kw_only=True)
class PlannedLayer:
    name: str
    type: str
    engine: str
    precision: str
    shape: list[int] | None
    parameters: int
    forward_macs: int
    data_gradient: bool
    parameter_gradient: bool
    members: list[str]  # the names of a fused step's layers


@dataclass(kw_only=True, repr=False)
class Inspection(Shown):
    """MACs are for a batch. `parameters` counts a shared one once."""

    name: str
    batch: int | None
    batch_axis: int | None
    stored_precision: str | None
    exported_for_inference: bool
    fuse: bool
    blobs: dict[str, list[int]]
    params: dict[str, list[list[int]]]
    layers: list[PlannedLayer]
    parameters: int
    forward_macs: int
    memory_bytes: int
    memory: dict[str, int]
    skipped: list[str]
    kept: int = 0  # the file's layers that run, not counting inputs
    warnings: list[str]
    notes: list[str]
