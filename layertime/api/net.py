"""`Net` and its blobs: the part of pycaffe that people already know."""

from __future__ import annotations

import inspect
import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from layertime.api.listeners import Listener, run_with_listener, warn
from layertime.api.request import Path, request_from, text_or_file
from layertime.backends.plain import Plain
from layertime.binding.bound import BoundNet
from layertime.binding.memory import about_fp32_layers
from layertime.errors import InputError, did_you_mean
from layertime.graph.plan import Slot, Step, Weight
from layertime.graph.planner import make_plan
from layertime.layers.base import Array, Shape
from layertime.measure.recording import about_set_up
from layertime.measure.schedule import Schedule
from layertime.measure.setup import set_up
from layertime.measure.timing import time_bound
from layertime.options.keywords import keep_as_written, naming_keywords, takes_keywords
from layertime.options.records import TRAIN, DeviceOptions, phase_name
from layertime.options.table import DEFAULTS, options_of
from layertime.reports.document import printable
from layertime.results.result import Result
from layertime.spec.netspec import Source
from layertime.support import arguments
from layertime.support.units import batch_text, plural
from layertime.verify.net import verify_net

_REAL_KINDS = "biuf"  # booleans, integers and floats
Init = TypeVar("Init", bound=Callable[..., None])


def _shows_keywords(init: Init) -> Init:
    """For `help`, and for a notebook's completion."""
    *named, _ = inspect.signature(init).parameters.values()
    defaults = DEFAULTS | dict.fromkeys(vars(DeviceOptions()))  # None leaves those to the device
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name])
        for name in options_of("Net")
        if name not in ("model", "phase")
    ]
    vars(init)["__signature__"] = inspect.Signature([*named, *keywords])
    return init


class Net:
    """A net on a device, with seeded random inputs.

    `model` is a file, a bundled name or a prototxt's text. The keywords are the command's flags.
    """

    @takes_keywords
    @_shows_keywords
    def __init__(self, model: Path | Source, phase: int | str = TRAIN, **keywords: Any) -> None:
        request = request_from("Net", keywords)
        request.refuse_lists()
        fuse = arguments.switch("-fuse", request["fuse"])
        request = request.having(model=text_or_file(model), phase=phase_name(phase), fuse=fuse)
        request.load_plugins(Listener())
        options = request.net_options(share_arrays=False)
        request.device_options()  # wrong keywords are refused before a large file is read

        def bind(listener: Listener) -> BoundNet:
            plan = make_plan(request.spec(options, listener), options)
            return set_up(plan, request.device_options(plan.spec), listener.progress)

        self._bound = net = run_with_listener(bind)
        plan = net.plan
        self._request = request.having(model=plan.spec, weights=None)  # for use as a model
        self._names = [plan.name, *plan.blobs, *(step.name for step in plan.unfused)]
        self._findings = verify_net(net)
        in_fp32 = about_fp32_layers(net.kernels)  # a note in a result, but a Net has no notes
        for warning in (*plan.warnings, *in_fp32, *about_set_up(net, self._findings)):
            warn(str(warning))
        ragged = {
            edge: kernel
            for kernel in net.kernels
            if isinstance(kernel, Plain) and kernel.layer.ragged_axis is not None
            for edge in kernel.step.tops
        }
        blobs = {
            name: Blob(net, edge.data, edge.diff, edge.shape, ragged.get(edge))
            for name, edge in plan.blobs.items()
        }
        self.blobs = Blobs(blobs, plan.fused_away)
        self._views = ParameterViews()
        fixed = {weight for step in plan.steps if step.has_fixed_weights for weight in step.weights}
        self.params = {
            step.name: [
                FoldedParam(net, weight, param.shape, self._views)
                if weight in fixed
                else Blob(net, weight.data, weight.diff, param.shape)
                for weight, param in zip(step.weights, step.layer.params, strict=True)
            ]
            for step in plan.unfused
            if step.weights
        }
        self.inputs = [edge.name for edge in plan.inputs]
        self.outputs = sorted({edge.name for edge in plan.outputs})

    def __repr__(self) -> str:
        plan = self._bound.plan
        layers = plural(len(plan.unfused), "layer")
        return f"<Net: {printable(plan.name)}, {batch_text(plan.batch)}, {layers}>"

    def forward(self, /, **inputs: Array) -> dict[str, Array]:
        """Run every layer, after copying in any NumPy `inputs`. Returns the outputs' data."""
        net = self._bound
        with naming_keywords(*inputs, self._names):
            self._assign(inputs, self.inputs, "data")
            for edge in net.plan.inputs:
                # An input that in-place layers turn into an output is known by its last array.
                named = net.plan.blobs[edge.name]
                if named.data is not edge.data and named.shape == edge.shape:
                    net.arrays[edge.data][...] = net.arrays[named.data]
            self._refold()
            net.forward()
        return {name: self.blobs[name].data for name in self.outputs}

    def backward(self, /, **output_diffs: Array) -> None:
        """Compute the gradients of the latest forward. Parameter gradients are overwritten."""
        with naming_keywords(*output_diffs, self._names):
            self._assign(output_diffs, self.outputs, "diff")
            self._bound.backward()

    def _refold(self) -> None:
        self._bound.load_weights(self._views.take_suspects())

    def _assign(self, arrays: Mapping[str, Array], allowed: list[str], part: str) -> None:
        """Nothing is copied unless every array is acceptable."""
        device = self._bound.device
        copies = []
        for name, given in arrays.items():
            if name not in allowed:
                hint = did_you_mean(name, allowed)
                raise InputError(f"{name} is not one of {', '.join(allowed)}.", remedy=hint)
            target = getattr(self.blobs[name], part)
            values = checked_values(name, given, target.shape, device.xp.ndarray)
            if values.dtype.kind in "iu" and (values.astype(target.dtype) != values).any():
                cause = f"{name} has integers that {target.dtype} would round."
                raise InputError(cause, remedy="Use a wider precision, or pass them as floats.")
            if values.size < target.size:
                warn(
                    f"{name} has the shape {target.shape}, so the values given, of shape "
                    f"{values.shape}, are broadcast: repeated to fill it."
                )
            copies.append((target, values))
        with self._bound.running():
            for target, values in copies:
                device.upload(target, values)


@takes_keywords
def time_net(
    net: Net,
    iterations: int | str = DEFAULTS["iterations"],
    *,
    warmup: int = DEFAULTS["warmup"],
    epoch_size: int | None = None,
    time_limit: float = DEFAULTS["time_limit"],
    label: str = DEFAULTS["label"],
) -> Result:
    """Time every layer on the data and weights that the net holds. Gradients are overwritten.

    With `iterations="auto"`, it stops once the total is known to 2%, or after `time_limit` seconds.
    """
    if not isinstance(net, Net):
        raise arguments.wrong_type("net", 'a Net such as layertime.Net("lenet")', net)
    schedule = Schedule(iterations, warmup, time_limit, epoch_size, label=label)
    keep_as_written(net._names)
    net._refold()
    return run_with_listener(
        lambda listener: time_bound(net._bound, net._findings, schedule, listener.progress)
    )


class Blob:
    """`data` and `diff` are NumPy or CuPy views in Caffe's shape. Write with `data[...] = x`."""

    def __init__(
        self, net: BoundNet, data: Slot, diff: Slot, shape: Shape, ragged: Plain | None = None
    ) -> None:
        self._net, self._data, self._diff = net, data, diff
        self._shape, self._ragged = shape, ragged

    def _view(self, slot: Slot) -> Array:
        with self._net.running():
            array = self._net.arrays[slot].reshape(self._shape)
        if self._ragged is None:
            return array
        before = (slice(None),) * (self._ragged.layer.ragged_axis or 0)
        return array[(*before, slice(self._ragged.length))]

    @property
    def data(self) -> Array:
        return self._view(self._data)

    @property
    def diff(self) -> Array:
        return self._view(self._diff)

    @property
    def shape(self) -> Shape:
        return tuple(self._view(self._data).shape)


class Blobs(dict[str, Blob]):
    def __init__(self, blobs: Mapping[str, Blob], fused_away: Mapping[str, Step]) -> None:
        super().__init__(blobs)
        self._fused_away = fused_away

    def __missing__(self, name: str) -> Blob:
        if name not in self._fused_away:
            raise KeyError(name)
        raise FusedAwayError(
            f"Fusion has removed the blob {name}: it lies inside {self._fused_away[name].name}.",
            remedy="To see it, make the Net with fuse=False.",
        )


class FusedAwayError(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError's would put the message in quotes


class FoldedParam(Blob):
    """A parameter from which a kernel derives a copy, to be made again if it changes."""

    def __init__(self, net: BoundNet, weight: Weight, shape: Shape, views: ParameterViews) -> None:
        super().__init__(net, weight.data, weight.diff, shape)
        self._views = views

    @property
    def data(self) -> Array:
        return self._views.lend(self._data, super().data)


class ParameterViews:
    """A write cannot be seen. But it takes a view, and views come only from `lend`."""

    def __init__(self) -> None:
        self._recent: set[Slot] = set()
        self._open: weakref.WeakSet[_Loan] = weakref.WeakSet()
        self._untracked: set[Slot] = set()

    def lend(self, slot: Slot, array: Array) -> Array:
        self._recent.add(slot)
        if not isinstance(array, np.ndarray):  # nothing tells when CuPy's last view has gone
            self._untracked.add(slot)
            return array
        loan = _Loan(slot, array)
        self._open.add(loan)
        return np.asarray(loan)

    def take_suspects(self) -> set[Slot]:
        """Those of which a view has existed since the last call."""
        suspects = self._recent | self._untracked
        self._recent = {loan.slot for loan in self._open}
        return suspects


class _Loan:
    """NumPy keeps it alive for as long as any array that derives from it."""

    def __init__(self, slot: Slot, array: Array) -> None:
        self.slot, self._array = slot, array
        self.__array_interface__ = array.__array_interface__


def checked_values(name: str, given: object, shape: Shape, device_array: type) -> Array:
    """An array of real numbers that broadcasts to `shape`."""
    values: Array = given if isinstance(given, device_array) else _as_array(name, given)
    if values.dtype.kind not in _REAL_KINDS:
        values = _as_floats(name, given, values)
    given_shape = values.shape
    while values.ndim > len(shape) and len(values) == 1:  # as NumPy's assignment allows
        values = values.reshape(values.shape[1:])
    last_axes = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in last_axes):
        raise InputError(
            f"{name} has the shape {shape}, but the values given have {given_shape}.",
            remedy="Reshape them, or make the Net with another batch or shape.",
        )
    return values


def _as_array(name: str, given: object) -> Array:
    try:
        return np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The values for {name} do not make an array: {str(error).rstrip('.')}.",
            remedy="Give a NumPy array of numbers.",
        ) from None


def _as_floats(name: str, given: object, values: Array) -> Array:
    """NumPy would turn None into NaN, and read numbers out of strings."""
    if values.dtype.kind == "O" and all(isinstance(x, numbers.Number) for x in values.flat):
        try:
            return values.astype(float)
        except (TypeError, OverflowError):
            pass
    found = arguments.described(given)
    if hasattr(given, "dtype"):
        found = f"an array of {values.dtype}"
    raise InputError(
        f"The values for {name} must be real numbers, not {found}.",
        remedy=f"Give an array of numbers, or leave {name} out to keep what it holds.",
    )
