"""Shorthand for writing small nets and results in tests."""

from pathlib import Path

import numpy as np

from layertime.graph.planner import make_plan
from layertime.options.records import NetOptions
from layertime.readers.prototxt.reader import spec_from_text
from layertime.results.result import (
    Ceilings,
    LayerResult,
    NetInfo,
    Result,
    RunSettings,
    Timing,
    Totals,
)

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
QUICK_CEILINGS = {"GEMM_SIDE": 96, "STREAM_BYTES": 2**22, "GEMM_SECONDS": 0, "STREAM_SECONDS": 0}
FORCE = "force_backward: true\n"


def slope_by_differences(objective, values, direction, step=1e-6):
    """Moves the values, which the objective reads, a step each way and back."""
    values += step * direction
    above = objective()
    values -= 2 * step * direction
    below = objective()
    values += step * direction
    return (above - below) / (2 * step)


def inputs(**shapes):
    written = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return f'layer {{ name: "in" type: "Input" top: {list(shapes)} input_param {{ {written} }} }}\n'


def layer(kind, bottoms, tops, settings="", name=None):
    name = name or [*tops.split(), kind][0]
    return (
        f'layer {{ name: "{name}" type: "{kind}" bottom: {bottoms.split()} top: {tops.split()} '
        f"{settings} }}\n"
    )


def conv(bottom, top, settings="num_output: 4 kernel_size: 3 pad: 1", more="", kind="Convolution"):
    return layer(kind, bottom, top, f"convolution_param {{ {settings} }} {more}")


def dense(bottom, top, outputs=4, more=""):
    return layer(
        "InnerProduct", bottom, top, f"inner_product_param {{ num_output: {outputs} }} {more}"
    )


def plan_of(text, **settings):
    return make_plan(spec_from_text(text), NetOptions(**settings))


def assert_close(got, want, tolerance=1e-5):
    """Largest error over largest value. A NaN fails."""
    got, want = np.asarray(got, float), np.asarray(want, float)
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= tolerance * np.abs(want).max()


# CaffeNet's kinds of layer, small enough for any test.
SMALL_CAFFENET = (
    'name: "small"\n'
    + inputs(data=(4, 3, 35, 35))
    + conv("data", "conv1", "num_output: 8 kernel_size: 7 stride: 2")
    + layer("ReLU", "conv1", "conv1", name="relu1")
    + layer("Pooling", "conv1", "pool1", "pooling_param { kernel_size: 3 stride: 2 }")
    + layer("LRN", "pool1", "norm1", "lrn_param { alpha: 0.01 }")
    + conv("norm1", "conv2", "num_output: 12 kernel_size: 3 pad: 1 group: 2")
    + layer("ReLU", "conv2", "conv2", name="relu2")
    + dense("conv2", "fc3", 32)
    + layer("Dropout", "fc3", "fc3", name="drop3")
    + dense("fc3", "fc4", 10)
    + layer("Softmax", "fc4", "prob")
)


def result_of(layers, batch=10, backward=2.0, **settings):
    """A result with these forward samples; backward takes `backward` times as long."""

    def timing(samples, factor):
        flops = int(1e6 * batch * factor)
        scaled = [sample * factor for sample in samples]
        return Timing(samples_ms=scaled, flops=flops, executed_flops=flops, bytes=flops // 10)

    totals = [sum(column) for column in zip(*layers.values(), strict=True)]
    return Result(
        net=NetInfo(name="net", batch=batch, memory_bytes=2**20),
        settings=RunSettings(iterations=len(totals), **settings),
        machine={"device": "cpu", "name": "Some CPU", "threads": 2},
        ceilings=Ceilings(gemm_flops_per_s=1e11, memory_bytes_per_s=1e10, call_overhead_s=1e-6),
        layers=[
            LayerResult(
                name=name,
                type="ReLU",
                engine="tuned",
                shape=[batch, 8],
                forward=timing(samples, 1),
                backward=timing(samples, backward) if backward else None,
            )
            for name, samples in layers.items()
        ],
        totals=Totals(
            forward_samples_ms=totals,
            backward_samples_ms=[total * backward for total in totals if backward],
        ),
    )
