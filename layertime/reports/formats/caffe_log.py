"""A result as the log of `caffe time`, for the scripts that parse one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import datetime
from statistics import fmean
from urllib.parse import quote

from layertime.options.engines import DEFAULT_ENGINE
from layertime.reports.document import printable
from layertime.results.result import UNKNOWN, LayerResult, Result, WrongLayer
from layertime.results.verdicts import took_no_layer
from layertime.saved.caffe_log.messages import (
    BATCH_LINE,
    ENGINE_LINE,
    FUSED_LINE,
    GRADIENTS_LINE,
    SKIPPED_LINE,
    TYPE_LINE,
    WHOLE_MS_LINE,
    WORK_LINE,
    WRONG_LINE,
)

FLOAT_BYTES = 4


def render(result: Result, now: datetime, process: int) -> str:
    prefix = f"I{now:%m%d %H:%M:%S.%f} {process:5d}"
    return "".join(f"{prefix} {source}] {line}\n" for source, line in _lines(result))


def _ms(value: float) -> str:
    """Scripts want a decimal point, no exponent, and nothing after the unit."""
    return f"{value:.6f} ms."


def _work(layer: LayerResult) -> str:
    """In ASCII, as Caffe's lines are, and with no space inside a value for a wrap to take."""
    gradients = UNKNOWN if layer.gradients is None else ",".join(layer.gradients) or "none"
    window = layer.geometry.replace("×", "x").replace(" ", "_")
    return f"{WORK_LINE}parameters={layer.parameters} gradients={gradients} window={window};"


def _wrong(wrong: WrongLayer) -> str:
    layer, engine, array = map(quote, map(printable, (wrong.layer, wrong.engine, wrong.array)))
    error = "not_finite" if wrong.error is None else f"{wrong.error:.6g}"
    return (
        f"{WRONG_LINE}layer={layer} engine={engine} array={array} error={error} "
        f"tolerance={wrong.tolerance:.6g};"
    )


def _engine(result: Result) -> str:
    """A log names no layer's engine, so it could not show that the one asked for never ran."""
    return DEFAULT_ENGINE if took_no_layer(result) else result.settings.conv


def _lines(result: Result) -> Iterator[tuple[str, str]]:
    settings, device = result.settings, str(result.machine.get("device"))
    if device.startswith("gpu"):
        yield "caffe.cpp:348", printable(f"Use GPU with device ID{device.removeprefix('gpu')}")
    elif device == "cpu":
        yield "caffe.cpp:348", "Use CPU."
    yield "caffe.cpp:352", printable(f"{ENGINE_LINE}{_engine(result)} {settings.precision}")
    yield "caffe.cpp:352", printable(GRADIENTS_LINE + settings.gradients)
    if settings.fuse:
        yield "caffe.cpp:352", FUSED_LINE
    if (axis := result.net.batch_axis) != 0:  # readers would take the first axis
        batch = f"{result.net.batch or UNKNOWN} axis={axis or 'none'};"
        yield "caffe.cpp:352", BATCH_LINE + batch
    for wrong in result.wrong_layers:
        yield "caffe.cpp:352", _wrong(wrong)
    if result.net.skipped:
        yield "caffe.cpp:352", printable(SKIPPED_LINE + ", ".join(result.net.skipped))
    if result.totals.resolution_ms:
        yield "caffe.cpp:352", WHOLE_MS_LINE
    yield "net.cpp:51", printable(f'name: "{result.net.name}"')
    if settings.phase != UNKNOWN:
        yield "net.cpp:51", printable(f"  phase: {settings.phase}")
    names, memory = [printable(layer.name) for layer in result.layers], 0
    for name, layer in zip(names, result.layers, strict=True):
        yield "net.cpp:84", f"Creating Layer {name}"
        yield "net.cpp:84", printable(f"{TYPE_LINE}{layer.type}")
        yield "net.cpp:84", printable(_work(layer))
        if layer.shape is not None:
            sizes = "".join(f"{size} " for size in layer.shape)
            yield "net.cpp:129", f"Top shape: {sizes}({math.prod(layer.shape)})"
        memory += FLOAT_BYTES * (layer.outputs or math.prod(layer.shape or [0]))
        yield "net.cpp:137", f"Memory required for data: {memory}"
    for name in result.net.untimed:
        yield "net.cpp:84", printable(f"Creating Layer {name}")
    yield "caffe.cpp:372", "*** Benchmark begins ***"
    yield "caffe.cpp:373", f"Testing for {settings.iterations} iterations."
    for index, ms in enumerate(result.samples_ms, 1):
        yield "caffe.cpp:400", f"Iteration: {index} forward-backward time: {_ms(ms)}"
    yield "caffe.cpp:403", "Average time per layer: "
    for name, layer in zip(names, result.layers, strict=True):
        yield "caffe.cpp:406", f"{name:>10}\tforward: {_ms(layer.forward.mean_ms)}"
        yield (
            "caffe.cpp:409",
            f"{name:>10}\tbackward: {_ms(layer.backward.mean_ms if layer.backward else 0)}",
        )
    whole = result.mean_ms
    yield "caffe.cpp:414", f"Average Forward pass: {_ms(fmean(result.totals.forward_samples_ms))}"
    yield (
        "caffe.cpp:416",
        f"Average Backward pass: {_ms(fmean(result.totals.backward_samples_ms or [0]))}",
    )
    yield "caffe.cpp:418", f"Average Forward-Backward: {_ms(whole)}"
    yield "caffe.cpp:420", f"Total Time: {_ms(whole * settings.iterations)}"
    yield "caffe.cpp:421", "*** Benchmark ends ***"
