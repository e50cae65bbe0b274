"""Looks at the values of a whole pass: are they usable, and do rivals agree on them?"""

from __future__ import annotations

import math

import numpy as np

from layertime.binding.bound import BoundNet
from layertime.binding.filling import Stream, fill, sample
from layertime.binding.passes import Passes
from layertime.errors import RunError
from layertime.graph.plan import Edge, Step
from layertime.layers.activation import Dropout
from layertime.layers.base import Array, Arrays, Values
from layertime.layers.inputs import Constant
from layertime.options.engines import TOLERANCES
from layertime.options.records import DeviceOptions
from layertime.support.units import plural
from layertime.verify.net import Findings
from layertime.verify.reference import agreement_of, relative_error

MOST_DENORMALS = 1e-3
WHOLE_NET_MARGIN = 20  # over one layer's tolerance, since rounding builds up
SNAPSHOT_ELEMENTS = 2**16


def about_values(passes: Passes) -> list[str]:
    """Infinities and denormals change how fast a processor computes.

    It runs one iteration, and looks at each array as soon as it is written, before it is reused.
    """
    net = passes.net
    flaws: dict[str, list[tuple[str, float]]] = {"not finite": [], "denormal": []}
    # GPUs compute with denormal halves at full speed, and half-precision gradients abound in them.
    tiny = 0 if net.device.dtype == np.float16 else np.finfo(net.device.dtype).tiny
    masked: set[Edge] = set()  # those that a constant's -inf may reach on purpose
    tensors = dict(zip(net.plan.steps, net.tensors, strict=True))

    def look(step: Step, what: str, arrays: Arrays) -> None:
        for array in arrays:
            name, sizes = f"{what} of {step.name}", np.abs(sample(net.device, array))
            is_bad = ~np.isfinite(sizes) if masked.isdisjoint(step.tops) else np.isnan(sizes)
            if share := is_bad.mean():
                flaws["not finite"].append((name, share))
            if (share := ((sizes > 0) & (sizes < tiny)).mean()) > MOST_DENORMALS:
                flaws["denormal"].append((name, share))

    with net.running():
        passes.restore()
        for step, call in net.forward_calls.items():
            call()
            t = tensors[step]
            is_mask = isinstance(step.layer, Constant) and np.isinf(sample(net.device, t.y)).any()
            if is_mask or (not masked.isdisjoint(step.bottoms) and step.type != "Softmax"):
                masked.update(step.tops)
            look(step, "the output", t.tops)
        for step, call in net.backward_calls.items():
            call()
            look(step, "a gradient", tensors[step].gradients)
    passes.has_run = True
    advice = "Check that layer's settings, or try -precision fp64."
    if any(kernel.is_plugin for kernel in net.kernels):
        advice = "Check the plug-in and that layer's settings, or try -precision fp64."
    return [
        f"{found[0][1]:.1%} of the values in {found[0][0]} are {flaw} "
        f"({plural(len(found), 'array')} in all), which can distort times. {advice}"
        for flaw, found in flaws.items()
        if found
    ]


def check_translation(net: BoundNet, outputs: Arrays, options: DeviceOptions) -> None:
    """`outputs` are another runtime's, for the net's own inputs and weights and with no Dropout."""
    with net.running():
        for kernel, t in net.layers():
            if isinstance(kernel.layer, Dropout):
                t.y[...] = t.x
            else:
                kernel.forward(t)
    allowed = WHOLE_NET_MARGIN * max(TOLERANCES["fp32"], TOLERANCES[options.precision])
    for edge, got in zip(net.plan.outputs, outputs, strict=True):
        want = net.arrays[edge.data]
        error = relative_error(got, want) if got.shape == want.shape else math.inf
        if error > allowed:
            raise RunError(
                f"Translated for {options.runtime}, the net's output {edge.name} differs from "
                f"layertime's by {error:.1e} of its largest value, where {allowed:.0e} is allowed.",
                remedy="Try a wider -precision, or give the runtime a model in its own format.",
            )


class RivalOutputs:
    """Compares each rival that runs one model with the first, layer by layer."""

    def __init__(self) -> None:
        self._first: dict[int, Array] = {}
        self.warnings: list[str] = []

    def errors_of(self, net: BoundNet, label: str, findings: Findings) -> list[float | None]:
        """Rounding may build up along a net, so only an output that is not finite is a finding."""
        outputs = _outputs(net)
        self._first = self._first or outputs
        pairs: list[tuple[Array, Array]] = [
            (got, self._first.get(place)) for place, got in outputs.items()
        ]
        errors = [
            None if got is None or want is None else relative_error(got, want)
            for got, want in pairs
        ]
        if math.inf in errors:
            layer = errors.index(math.inf)
            kernel, (got, want) = net.kernels[layer], pairs[layer]
            if not np.isfinite(want).all():
                findings.was_checked = False
                self.warnings.append(
                    f"The outputs of {kernel.step.name} cannot be compared for {label}: some are "
                    "not finite. Run `layertime check`, or try a wider -precision."
                )
            elif not (np.isfinite(got).all() or findings.wrong):  # or else that is the cause
                findings.wrong[kernel.step] = agreement_of(kernel, math.inf)
        return errors


def _outputs(net: BoundNet) -> dict[int, Array]:
    """The first images of each step's output. Random layers' are replaced by seeded values.

    A step goes by its last layer's place in the unfused net.
    """
    places = {step: place for place, step in enumerate(net.plan.unfused)}
    found: dict[int, Array] = {}
    with net.running():
        for kernel, t in net.layers():
            kernel.forward(t)
            place = places[(kernel.step.members or [kernel.step])[-1]]
            top, random = t.y, kernel.layer.is_random
            if random:
                seed = (net.plan.options.seed, Stream.RANDOM_OUTPUTS, place)
                fill(net.device, top, Values(), seed)
            if random or top is None:
                found[place] = None
                continue
            part = top[: max(SNAPSHOT_ELEMENTS * len(top) // top.size, 1)] if top.ndim else top
            found[place] = np.array(net.device.download(part))
    return found
