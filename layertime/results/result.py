"""One timed run. It holds raw samples; every other figure is derived from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from statistics import fmean, median
from typing import Any

from layertime.options.engines import DEFAULT_ENGINE, INT8, OURS
from layertime.results.displayable import Displayable
from layertime.results.statistics import percentile, spread

OWN_WORK = "Runtime"  # the type of a row that belongs to no layer, such as a change of layout
UNKNOWN = "unknown"  # a setting that a Caffe log does not state
OUT_OF_TIME, SETTLED = "time limit", "verdicts"  # what may stop a run short of its planned count
# The figures that a result derives from its totals.
TOTAL_FIGURES = (
    *("forward_s", "backward_s", "forward_images_per_s", "images_per_s", "epoch_s"),
    *("p50_ms", "p90_ms", "p99_ms"),
)


@dataclass(kw_only=True)
class GemmShape:
    """(M × K) times (K × N), `count` times over."""

    purpose: str
    m: int
    n: int
    k: int
    count: int
    runs: bool = True


@dataclass(kw_only=True)
class StageWork:
    """What a kernel declared that one stage does, for a batch."""

    flops: int = 0
    may_execute_fewer: bool = False  # a library chose an algorithm that it does not count
    bytes: int = 0
    gemms: list[GemmShape] = field(default_factory=list)


@dataclass(kw_only=True)
class Timing:
    """One direction of one layer. FLOPs and bytes are for a batch, and None if unknown."""

    samples_ms: list[float]
    flops: int | None = None
    executed_flops: int | None = None
    bytes: int | None = None
    stage_samples_ms: dict[str, list[float]] = field(default_factory=dict)
    launch_ms: float | None = None  # on a GPU, the host's mean time to queue the layer
    stage_work: dict[str, StageWork] = field(default_factory=dict)  # empty in logs and old files

    def __post_init__(self) -> None:
        self._owners: tuple[Result, LayerResult] | None = None  # set by the result

    @property
    def mean_ms(self) -> float:
        return fmean(self.samples_ms)

    @property
    def median_ms(self) -> float:
        return median(self.samples_ms)

    @property
    def spread(self) -> float | None:
        return spread(self.samples_ms)

    @property
    def roofline_share(self) -> float | None:
        if self._owners is None:
            return None
        result, layer = self._owners
        return result.ceilings.for_layer(layer).share(self) if result.ceilings else None

    @property
    def stages_ms(self) -> dict[str, float]:
        return {stage: fmean(samples) for stage, samples in self.stage_samples_ms.items()}


@dataclass(kw_only=True)
class LayerResult:
    name: str
    type: str
    members: list[str] = field(default_factory=list)  # the names of a fused row's layers
    module: str = ""  # its path, such as layer1.0.conv1; empty at the model's top level
    engine: str = ""
    precision: str = ""  # that it computed in; empty if not recorded
    why_not_int8: str = ""  # for a convolution or inner product that int8 left in fp32
    error_against_fp32: float | None = None  # of an int8 layer's output, earlier layers' included
    details: dict[str, str] = field(default_factory=dict)
    shape: list[int] | None = None  # of the first top
    outputs: int = 0  # values in all tops
    parameters: int = 0
    shared_parameters: int = 0  # those of them that an earlier layer also has
    geometry: str = ""  # its window, if it has one
    gradients: list[str] | None = None  # of "data" and "parameters", those that it computed
    needs_backward: bool | None = None  # as a Caffe log says, if the net has a loss
    weight_uses: list[int] = field(default_factory=list)  # for each weight matrix, in a forward
    functions: list[str] = field(default_factory=list)  # the transcendental ones that it evaluates
    traits: list[str] = field(default_factory=list)  # see `layers/work.py`
    forward: Timing
    backward: Timing | None = None

    @property
    def layer_count(self) -> int:
        return len(self.members) or 1

    @property
    def timings(self) -> list[Timing]:
        return [self.forward, self.backward] if self.backward else [self.forward]

    @property
    def passes(self) -> list[tuple[str, Timing]]:
        """`timings`, each with its direction."""
        return list(zip(("forward", "backward"), self.timings, strict=False))

    @property
    def samples_ms(self) -> list[float]:
        """Forward plus backward, for each iteration."""
        return [sum(both) for both in zip(*(t.samples_ms for t in self.timings), strict=True)]

    @property
    def mean_ms(self) -> float:
        return sum(timing.mean_ms for timing in self.timings)

    @property
    def flops(self) -> int:
        return sum(timing.flops or 0 for timing in self.timings)

    @property
    def executed_flops(self) -> int | None:
        counts = [timing.executed_flops for timing in self.timings]
        return None if None in counts else sum(filter(None, counts))

    @property
    def bytes(self) -> int:
        return sum(timing.bytes or 0 for timing in self.timings)


@dataclass(kw_only=True)
class NetInfo:
    name: str
    batch: int | None  # None if it can't be told
    batch_axis: int | None = 0  # of the first input; None if it has none, or none is known
    digest: str | None = None  # of its layers, unless layertime knows only its input
    stored_precision: str | None = None
    exported_for_inference: bool = False
    skipped: list[str] = field(default_factory=list)
    memory_bytes: int | None = None
    untimed: list[str] = field(default_factory=list)  # layers that ran, but whose rows a log lost
    may_lack_layers: bool = False  # a log starts in its table, and can't name the rows that it lost


@dataclass(kw_only=True)
class RunSettings:
    iterations: int
    iterations_planned: int | None = None  # for each process, if it stopped short of that by itself
    stopped_by: str = ""  # then OUT_OF_TIME or SETTLED
    runtime: str = OURS  # whose kernels ran; "caffe" in its log
    translated: bool = False  # that runtime ran a translation, and not the user's own model
    conv: str = DEFAULT_ENGINE  # under another runtime, that one's name
    backward: str = "full"
    precision: str = "fp32"
    layout: str | None = None  # of images on a GPU; None on the CPU, or if it was not recorded
    launch: str | None = None  # how a GPU really launched whole passes
    why_eager: str = ""  # if it was asked to replay graphs
    gradients: str = "all"  # what the backward mode came to: all, parameters, none or unknown
    phase: str = "TRAIN"
    warmup: int = 1
    epoch_size: int | None = None
    width: float = 1.0
    fuse: bool = False


@dataclass(kw_only=True)
class Totals:
    """Whole-net passes. A Caffe log has only their means, but samples of both together."""

    forward_samples_ms: list[float]
    backward_samples_ms: list[float] = field(default_factory=list)
    iteration_samples_ms: list[float] = field(default_factory=list)
    resolution_ms: float = 0.0  # 1 if Caffe cut each iteration to whole milliseconds

    def __post_init__(self) -> None:
        self._result: Result | None = None  # set by the result

    def __getattr__(self, name: str) -> Any:
        """The JSON has the result's own figures here."""
        if name not in TOTAL_FIGURES:
            raise AttributeError(f"Totals has no attribute {name}")
        return getattr(self._result, name)


@dataclass(kw_only=True)
class Ceilings:
    gemm_flops_per_s: float
    memory_bytes_per_s: float
    call_overhead_s: float
    fp32_gemm_flops_per_s: float | None = None  # under int8, for the layers that stay in fp32

    @staticmethod
    def best_of(samples: Sequence[Ceilings]) -> Ceilings:
        """Whatever disturbs a measurement can only make the device look slower."""
        in_fp32 = [sample.fp32_gemm_flops_per_s for sample in samples]
        return Ceilings(
            gemm_flops_per_s=max(sample.gemm_flops_per_s for sample in samples),
            memory_bytes_per_s=max(sample.memory_bytes_per_s for sample in samples),
            call_overhead_s=min(sample.call_overhead_s for sample in samples),
            fp32_gemm_flops_per_s=max(filter(None, in_fp32), default=None),
        )

    def for_layer(self, layer: LayerResult) -> Ceilings:
        """With the GEMM ceiling of the precision that the layer computed in."""
        if self.fp32_gemm_flops_per_s is None or layer.precision == INT8:
            return self
        return replace(self, gemm_flops_per_s=self.fp32_gemm_flops_per_s)

    def limits_ms(self, timing: Timing) -> tuple[float, float]:
        """The least time that the arithmetic, and that the memory traffic, would take."""
        flops = timing.flops if timing.executed_flops is None else timing.executed_flops
        compute = (flops or 0) / self.gemm_flops_per_s
        return 1e3 * compute, 1e3 * (timing.bytes or 0) / self.memory_bytes_per_s

    def share(self, *timings: Timing) -> float | None:
        """The roofline's time over the measured time: 1 is as fast as the hardware allows."""
        limit = sum(max(self.limits_ms(timing)) for timing in timings)
        taken = sum(timing.mean_ms for timing in timings)
        return limit / taken if limit and taken else None


@dataclass(kw_only=True)
class Energy:
    watts: float
    joules_per_image: float | None
    images_per_s_per_watt: float | None
    seconds: float

    def at_batch(self, batch: int | None) -> Energy:
        """Only the power is known if the batch is not."""
        return self if batch else replace(self, joules_per_image=None, images_per_s_per_watt=None)


@dataclass(kw_only=True)
class Process:
    """One of the processes whose samples lie end to end in a result."""

    iterations: int
    # The share of its cores that other processes took; None if that was not measured.
    foreign_load: float | None = None


@dataclass(kw_only=True)
class WrongLayer:
    """A layer whose kernel disagrees with the plain version in float64."""

    layer: str
    engine: str
    array: str  # "output", "data gradient" or "parameter gradient"
    error: float | None = None  # the largest error over the largest value, if that is finite
    tolerance: float


@dataclass(kw_only=True, repr=False)
class Result(Displayable):
    """The attributes are those of the JSON form, which `docs/result-format.md` describes."""

    net: NetInfo
    settings: RunSettings
    label: str = ""
    date: str = ""  # when it was timed, in ISO 8601
    machine: dict[str, Any] = field(default_factory=dict)
    ceilings: Ceilings | None = None
    ceiling_samples: list[Ceilings] = field(default_factory=list)  # before the run, and after
    layers: list[LayerResult]
    totals: Totals
    processes: list[Process] = field(default_factory=list)  # empty in a log
    was_checked: bool = False  # its kernels were compared with the plain version
    wrong_layers: list[WrongLayer] = field(default_factory=list)
    dropped_engines: list[str] = field(default_factory=list)  # by `auto`, which found them wrong
    energy: Energy | None = None
    # Under int8, each output's error against fp32; None if that is not finite.
    output_errors: dict[str, float | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Its parts derive some figures from the whole. A copy leaves the original's parts be."""
        self.totals = replace(self.totals)
        self.totals._result = self
        for layer in self.layers:
            for timing in layer.timings:
                timing._owners = timing._owners or (self, layer)

    @property
    def ceiling_drift(self) -> dict[str, float] | None:
        """How far each ceiling rose during the run, as a share of where it began."""
        if len(self.ceiling_samples) < 2:
            return None
        before, after = self.ceiling_samples[0], self.ceiling_samples[-1]
        return {
            "gemm": after.gemm_flops_per_s / before.gemm_flops_per_s - 1,
            "memory": after.memory_bytes_per_s / before.memory_bytes_per_s - 1,
        }

    @property
    def images(self) -> int | None:
        return self.net.batch and self.net.batch * self.settings.iterations

    @property
    def forward_s(self) -> float:
        return self._seconds(self.totals.forward_samples_ms)

    @property
    def backward_s(self) -> float | None:
        samples = self.totals.backward_samples_ms
        return self._seconds(samples) if samples else None

    @property
    def forward_images_per_s(self) -> float | None:
        return self.images and self.images / self.forward_s

    @property
    def images_per_s(self) -> float | None:
        if self.images is None or self.backward_s is None:
            return None
        return self.images / (self.forward_s + self.backward_s)

    @property
    def epoch_s(self) -> float | None:
        size, rate = self.settings.epoch_size, self.images_per_s or self.forward_images_per_s
        return size / rate if size and rate else None

    @property
    def samples_ms(self) -> list[float]:
        """Each whole iteration: forward, and backward if it ran."""
        totals = self.totals
        if totals.iteration_samples_ms or not totals.backward_samples_ms:
            return totals.iteration_samples_ms or totals.forward_samples_ms
        return [
            f + b
            for f, b in zip(totals.forward_samples_ms, totals.backward_samples_ms, strict=True)
        ]

    @property
    def mean_ms(self) -> float:
        """Of a whole iteration."""
        return fmean(self.samples_ms)

    @property
    def p50_ms(self) -> float | None:
        return self._percentile(50)

    @property
    def p90_ms(self) -> float | None:
        return self._percentile(90)

    @property
    def p99_ms(self) -> float | None:
        return self._percentile(99)

    @property
    def is_repeated(self) -> bool:
        return len(self.processes) > 1

    def process_means(self, samples: Sequence[float]) -> list[float]:
        """Of one of this result's lists of samples."""
        edges = [0, *accumulate(process.iterations for process in self.processes)]
        return [fmean(samples[start:stop]) for start, stop in pairwise(edges)]

    def _percentile(self, percent: int) -> float | None:
        has_only_a_mean = len(self.samples_ms) == 1 < self.settings.iterations
        return None if has_only_a_mean else percentile(self.samples_ms, percent)

    def _seconds(self, samples_ms: list[float]) -> float:
        return fmean(samples_ms) * self.settings.iterations / 1e3
