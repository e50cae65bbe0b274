"""The cases of `layertime check`: every tuned kernel, on shapes that reach each of its paths."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from layertime.graph.planner import make_plan
from layertime.layers.base import Shape
from layertime.measure.agreement import Agreement, layer_agreement
from layertime.runtime.bound import silent
from layertime.runtime.devices import open_device
from layertime.runtime.search import Progress
from layertime.settings import Settings
from layertime.spec.netspec import NetSpec, spec_from_text

MAPS = (3, 12, 17, 14)
LARGE = (2, 16, 70, 60)


@dataclass(frozen=True)
class Case:
    title: str
    type: str
    settings: str = ""
    bottoms: tuple[Shape, ...] = (MAPS,)
    tops: int = 1

    def spec(self) -> NetSpec:
        shapes = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in self.bottoms)
        inputs = [f"x{index}" for index in range(len(self.bottoms))]
        outputs = [f"y{index}" for index in range(self.tops)]
        return spec_from_text(
            f"force_backward: true layer {{ type: 'Input' top: {inputs} input_param {{ {shapes} }} "
            f"}}layer {{ type: '{self.type}' bottom: {inputs} top: {outputs} {self.settings} }}"
        )


def _conv(title: str, settings: str, shape: Shape = MAPS, type: str = "Convolution") -> Case:
    return Case(title, type, f"convolution_param {{ {settings} }}", (shape,))


def _pool(title: str, settings: str, shape: Shape = MAPS) -> Case:
    return Case(title, "Pooling", f"pooling_param {{ {settings} }}", (shape,))


CASES = (
    _conv("3×3", "num_output: 16 kernel_size: 3 pad: 1"),
    _conv("3×3, large map", "num_output: 24 kernel_size: 3 pad: 1", LARGE),
    _conv("3×3, many filters", "num_output: 192 kernel_size: 3 pad: 1", (2, 64, 7, 7)),
    _conv("5×5, groups", "num_output: 16 kernel_size: 5 pad: 2 group: 2"),
    _conv("11×11, stride 4", "num_output: 8 kernel_size: 11 stride: 4", (2, 3, 67, 59)),
    _conv("1×7", "num_output: 8 kernel_h: 1 kernel_w: 7 pad_h: 0 pad_w: 3 bias_term: false"),
    _conv("dilated, strided", "num_output: 6 kernel_size: 3 dilation: 2 stride: 2 pad: 2 group: 3"),
    _conv("1×1", "num_output: 20 kernel_size: 1"),
    _conv("1×1, stride 2", "num_output: 20 kernel_size: 1 stride: 2"),
    _conv("depthwise", "num_output: 12 kernel_size: 3 pad: 1 group: 12"),
    _conv("depthwise, stride 2", "num_output: 16 kernel_size: 3 pad: 1 stride: 2 group: 16", LARGE),
    _conv("depthwise, doubled", "num_output: 24 kernel_size: 3 group: 12"),
    _conv(
        "stride 2", "num_output: 6 kernel_size: 4 stride: 2 pad: 1 group: 2", type="Deconvolution"
    ),
    Case("from maps", "InnerProduct", "inner_product_param { num_output: 37 }"),
    Case(
        "transposed",
        "InnerProduct",
        "inner_product_param { num_output: 300 transpose: true }",
        ((9, 900),),
    ),
    _pool("max, overlapping", "pool: MAX kernel_size: 3 stride: 2", LARGE),
    _pool("max, padded", "pool: MAX kernel_size: 3 pad: 1"),
    _pool("max, 2×2", "pool: MAX kernel_size: 2 stride: 2"),
    _pool("average, padded", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    _pool("average, global", "pool: AVE global_pooling: true"),
    Case("beta 0.75", "LRN", "lrn_param { alpha: 0.5 }"),
    Case("beta 0.6", "LRN", "lrn_param { local_size: 3 beta: 0.6 k: 2 }", (LARGE,)),
    Case("plain", "ReLU", bottoms=(LARGE,)),
    Case("leaky", "ReLU", "relu_param { negative_slope: 0.1 }"),
    Case("plain", "ReLU6"),
    Case("ratio 0.3", "Dropout", "dropout_param { dropout_ratio: 0.3 }", (LARGE,)),
    Case("batch statistics", "BatchNorm", bottoms=(LARGE,)),
    Case("stored statistics", "BatchNorm", "batch_norm_param { use_global_stats: true }"),
    Case("scale and bias", "BatchNorm", "batch_norm_param { scale_bias: true }"),
    Case("with momentum", "BN"),
    Case("with bias", "Scale", "scale_param { bias_term: true }", (LARGE,)),
    Case("sum", "Eltwise", "eltwise_param { coeff: [1, -2, 0.5] }", (MAPS,) * 3),
    Case("product", "Eltwise", "eltwise_param { operation: PROD }", (MAPS,) * 3),
    Case("max", "Eltwise", "eltwise_param { operation: MAX }", (MAPS,) * 3),
    Case("channels", "Concat", bottoms=(MAPS, (3, 5, 17, 14))),
    Case("rows", "Slice", "slice_param { axis: 2 slice_point: 4 }", tops=2),
    Case("three ways", "Split", tops=3),
    Case("1000 classes", "Softmax", bottoms=((5, 1000),)),
    Case("each pixel", "Softmax"),
    Case("1000 classes", "SoftmaxWithLoss", bottoms=((5, 1000), (5,))),
    Case("ignored label", "SoftmaxWithLoss", "loss_param { ignore_label: 1 }", (MAPS, (3, 17, 14))),
)


def run_checks(
    settings: Settings, precisions: list[str], progress: Progress = silent
) -> Iterator[tuple[Case, Agreement]]:
    """Each case once for each precision and each engine that takes it."""
    for done, precision in enumerate(precisions):
        device = open_device(replace(settings, precision=precision))
        engines = [settings.conv] if settings.conv in device.engines else list(device.engines)
        for index, case in enumerate(CASES):
            progress("checking", done * len(CASES) + index, len(precisions) * len(CASES))
            plan = make_plan(case.spec(), settings)
            step, seen = plan.steps[-1], {"plain"}
            for engine in engines:
                if (name := device.kernel(step, engine).engine) not in seen:
                    seen.add(name)
                    yield case, layer_agreement(plan, step, replace(device.settings, conv=engine))
