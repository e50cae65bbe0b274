"""Finds the batch's axis in a graph's inputs, and drafts the graph at -batch.

The graph's own shape arithmetic is trusted only where it was made for any batch. Otherwise it is
traced at the batch that it was made for, and `batch.py` changes that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from layertime.errors import InputError
from layertime.layers.base import Shape
from layertime.options.records import NetOptions
from layertime.readers.onnx import inputs
from layertime.readers.onnx.batch import Trail, locate_batch, rebatch
from layertime.readers.onnx.drafts import DraftNet
from layertime.readers.onnx.model import Model
from layertime.readers.onnx.operators.direct import batch_axes_of_states
from layertime.spec.batching import (
    Batching,
    BatchPlace,
    Fate,
    axis_in_other_input,
    find_batch,
    images_first,
    with_length,
)

Shapes = Mapping[str, Shape]
Axes = Mapping[str, int]  # by input


class Batcher:
    def __init__(
        self, model: Model, options: NetOptions, trace: Callable[[Shapes], DraftNet]
    ) -> None:
        order = images_first({name: x.dims or () for name, x in model.inputs.items()}, options)
        model = replace(model, inputs={name: model.inputs[name] for name in order})
        self.model, self.options, self._trace = model, options, trace
        self.first = next(iter(model.inputs))
        self.named_axis = inputs.named_batch_axis(model.inputs[self.first])
        self.presumed = inputs.presumed_batch_axis(model, options)
        self.shapes = {name: tuple(shape) for name, shape in options.shape.items()}
        self.shapes |= inputs.input_shapes(model, options.shape, self.presumed)
        self._nets: dict[tuple[Shape, ...], DraftNet] = {}

    def draft(self) -> tuple[DraftNet, Batching]:
        survey, shape = self._survey(), self.shapes[self.first]
        fate_of = partial(self._first_fate, survey)
        found = find_batch(
            self.first, shape, fate_of, self.options, self.model.place, self.named_axis
        )
        if found.axis != self.presumed and (found.size or self.presumed):
            self._require_shape()
        if found.size is None or found.axis is None:
            net = self._traced(self.shapes)
            _follow(net, {})
            return net, found
        axes, batch = self._axes(found.axis, survey), self.options.batch or found.size
        return _first_that_works(
            partial(self._rebatched, axes, start, batch) for start in self._starts(found.axis)
        ), Batching(batch, axes)

    def _survey(self) -> DraftNet:
        """The graph at any shapes at which it runs, in which to look for the batch."""
        trials, declared = [self.shapes], self.model.inputs[self.first].dims
        if self.presumed < len(self.shapes[self.first]):
            axes = self._axes(self.presumed)
            trials = [self._at(axes, start) for start in self._starts(self.presumed)]
        if self.first in self.options.shape and self._is_dynamic(self.presumed):
            trials.insert(0, self.shapes)  # -batch may belong to another axis
        if declared is not None and not any(map(self._is_dynamic, range(len(declared)))):
            with contextlib.suppress(InputError):
                trials.append(self.shapes | inputs.input_shapes(self.model, {}, self.presumed))
        try:
            return _first_that_works(partial(self._traced, shapes) for shapes in trials)
        except InputError:
            if self.presumed and self.presumed not in (self.named_axis, self.options.batch_axis):
                self._require_shape()
            raise

    def _require_shape(self) -> None:
        """Only a batch may be 1 for want of a size."""
        has_axes = bool(self.shapes[self.first])
        if has_axes and self.first not in self.options.shape and self._is_dynamic(self.presumed):
            raise inputs.needs_shape(self.model, self.first)

    def _first_fate(self, net: DraftNet, axis: int) -> Fate:
        fate = _follow(net, self._axes(axis, net))
        if fate.baked and self._is_dynamic(axis):
            with contextlib.suppress(InputError):
                axes = self._axes(axis, net)
                return _follow(self._traced(self._at(axes, fate.baked)), axes)
        return fate

    def _axes(self, axis: int, net: DraftNet | None = None) -> dict[str, int]:
        """Of every input that has the batch, if the first has it on this axis."""
        axes, batch = {self.first: axis}, self.shapes[self.first][axis]
        states = batch_axes_of_states(net) if net else {}
        for name in list(self.model.inputs)[1:]:

            def fate_of(other: int, name: str = name) -> Fate:
                if name in states:
                    return Fate(is_batched=other == states[name])
                return _follow(net, {name: other}) if net and axis else Fate()

            own = axis_in_other_input(self.shapes[name], batch, axis, fate_of)
            if own is not None and (self._is_dynamic(own, name) or not self._is_dynamic(axis)):
                axes[name] = own
        return axes

    def _is_dynamic(self, axis: int, name: str | None = None) -> bool:
        return inputs.is_dynamic(self.model.inputs[name or self.first], axis)

    def _starts(self, axis: int) -> list[int]:
        """The batches at which to trace. Some files call it dynamic, and still have 1 baked in."""
        dims = self.model.inputs[self.first].dims
        if dims and not self._is_dynamic(axis):
            return [int(dims[axis])]
        return list(dict.fromkeys([self.options.batch or self.shapes[self.first][axis], 1]))

    def _at(self, axes: Axes, batch: int) -> dict[str, Shape]:
        changed = {name: with_length(self.shapes[name], axis, batch) for name, axis in axes.items()}
        return self.shapes | changed

    def _traced(self, shapes: Shapes) -> DraftNet:
        key = tuple(shapes.values())
        if key not in self._nets:
            self._nets[key] = self._trace(shapes)
        return self._nets[key]

    def _rebatched(self, axes: Axes, old: int, new: int) -> DraftNet:
        net = self._traced(self._at(axes, old))
        fate = _follow(net, axes)
        if fate.baked and self._is_dynamic(axes[self.first]):
            old, net = fate.baked, self._traced(self._at(axes, fate.baked))
            fate = _follow(net, axes)
        if fate.mixed and old != new:
            raise self.model.error(
                f"its batch cannot change from {old} to {new}: {fate.mixed}.",
                "Export the model at that batch, or with a dynamic one.",
            )
        rebatch(net, old, new)
        return net


def _follow(net: DraftNet, axes: Axes) -> Trail:
    """An input whose size at this tracing is not the first's cannot share its axis."""
    values = [value for value in net.inputs if value.name in axes]
    length = values[0].shape[axes[values[0].name]] if values else 1
    for value in net.inputs:
        has_it = value.name in axes and value.shape[axes[value.name]] == length
        value.batch = BatchPlace(axes[value.name]) if has_it else None
    return locate_batch(net, length)


def _first_that_works(attempts: Iterable[Callable[[], DraftNet]]) -> DraftNet:
    errors = []
    for attempt in attempts:
        try:
            return attempt()
        except InputError as error:
            errors.append(error)
    raise errors[0]
