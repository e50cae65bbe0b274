"""`layertime check`: tests a device's kernels against the plain version, and its timers."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from layertime.backends.device import UNLIMITED, Device, TimerCheck
from layertime.backends.kernel import AnyKernel
from layertime.backends.plain import Plain
from layertime.binding.allocation import allocate
from layertime.binding.memory import open_device
from layertime.errors import LayertimeError, RunError
from layertime.errors.places import anonymous
from layertime.graph.layout import place_among_images
from layertime.graph.plan import Plan
from layertime.graph.planner import isolate, make_plan
from layertime.layers.base import Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.dense import InnerProduct
from layertime.layers.fused import FusedConvolution
from layertime.options.engines import AUTO, ENGINES, INT8, TOLERANCES, engine_names
from layertime.options.records import GRAPH, LAYOUTS, DeviceOptions, NetOptions
from layertime.support.progress import Progress, silent
from layertime.support.units import listing
from layertime.verify import cases as check_cases
from layertime.verify.cases import FUSED_CASES, Case, FusedCase
from layertime.verify.layer import layer_agreement
from layertime.verify.reference import CheckResult

# In every precision and layout, this budget holds the columns of some images but not all. The
# batch is a prime, so the last chunk is then shorter than the others.
LITTLE_SCRATCH = 2**16
CHUNKED_CASE = Case(
    "3×3, little scratch",
    "Convolution",
    {"convolution_param": {"num_output": 8, "kernel_size": 3, "pad": 1}},
    bottoms=((23, 4, 9, 7),),
    tops=1,
)
CASES = (*check_cases.CASES, *FUSED_CASES, CHUNKED_CASE)


@dataclass(frozen=True)
class Refusal:
    """A case that a healthy engine did not take. That alone is no failure."""

    type: str
    case: str
    engine: str
    precision: str
    layout: str | None
    reason: str


@dataclass
class Findings:
    machine: dict[str, Any]
    checks: list[tuple[Case, CheckResult]] = field(default_factory=list)
    timers: list[TimerCheck] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # what could not be tested at all
    never_ran: list[tuple[str, str]] = field(default_factory=list)  # an engine, and a sentence


def check_device(
    options: DeviceOptions,
    precision: str | None,
    progress: Progress = silent,
    fuse: bool | None = None,
    tell: Callable[[str], None] = lambda line: None,
) -> Findings:
    """Without a `precision`, all that the device has. No failure stops the other tests.

    `fuse` chooses the fused cases alone, or the others alone. `tell` gets a line as each part ends.
    """
    device = open_device(replace(options, precision=precision or "fp32", conv=None))
    precisions = [precision] if precision else device.precisions()
    device.load_libraries()  # for their versions; an engine that lacks one fails its own cases
    # Described first, because a kernel that crashes leaves a card unable to answer.
    findings = Findings(device.describe())
    try:
        findings.timers = device.check_timers()
    except RunError as error:
        findings.problems.append(f"The timers could not be tested: {_reason(error)}")
    if findings.timers:
        tell(_tally("timers", {timer.what: timer.passed for timer in findings.timers}))
    try:
        for part, checks in run_checks(options, precisions, findings.refusals, progress, fuse):
            findings.checks += checks
            verdicts = {f"{c.type} ({c.title}, {x.engine})": x.passed for c, x in checks}
            if device.needs_verifying:  # elsewhere all of it takes a moment
                tell(_tally(part, verdicts))
    except RunError as error:
        findings.problems.append(f"The checks stopped early: {_reason(error)}")
    if fuse:  # none of those cases is in int8
        precisions = [each for each in precisions if each != INT8]
    findings.never_ran = _engines_that_never_ran(options, precisions, findings)
    return findings


def run_checks(
    options: DeviceOptions,
    precisions: list[str],
    refusals: list[Refusal],
    progress: Progress,
    fuse: bool | None = None,
) -> Iterator[tuple[str, list[tuple[Case, CheckResult]]]]:
    """A part for each precision and layout, the defaults first: each case under each kernel."""
    rounds = list(itertools.product(precisions, _layouts(options)))
    plans = {each: list(_plans(*each, fuse)) for each in rounds}
    done, total = 0, sum(map(len, plans.values()))
    for (precision, layout), cases in plans.items():
        device = open_device(replace(options, precision=precision, layout=layout, conv=None))
        engines, checks = _engines(options, precision), []
        progress("compiling", done, total)
        device.compile(_layers_to_compile(cases, device, engines), apart=True)
        # One convolution shows whether each engine's library can be captured.
        first = next((case for case, plan in cases if _convolves(plan)), None)
        for case, plan in cases:
            replays = case is first and options.gpu_launch == GRAPH
            progress("checking", done, total)
            done += 1
            found = _check_case(case, plan, device, engines, refusals, replays)
            checks += [(case, each) for each in found]
        yield ", ".join(filter(None, [precision, layout])), checks


def _tally(part: str, verdicts: dict[str, bool]) -> str:
    failed = [name for name, passed in verdicts.items() if not passed]
    line = f"{part}: {len(verdicts) - len(failed)} of {len(verdicts)} passed"
    return f"{line}; not {listing(failed)}" if failed else line


def _layers_to_compile(
    cases: list[tuple[Case, Plan]], device: Device, engines: list[str]
) -> Iterator[tuple[AnyKernel, Tensors]]:
    for case, plan in cases:
        alone, device.scratch_budget = isolate(plan, plan.steps[-1]), _scratch_budget(case)
        for engine in engines if _convolves(plan) else engines[:1]:
            with contextlib.suppress(Exception):  # the case itself will report it
                kernels = [device.kernel(step, engine) for step in alone.steps]
                yield allocate(alone, device, kernels).layers()[-1]


def _scratch_budget(case: Case) -> int:
    return LITTLE_SCRATCH if case is CHUNKED_CASE else UNLIMITED


def _convolves(plan: Plan) -> bool:
    return isinstance(plan.steps[-1].layer, Convolution | FusedConvolution)


def _layouts(options: DeviceOptions) -> Sequence[str | None]:
    return [options.layout] if options.layout or options.gpu is None else LAYOUTS


def _plans(precision: str, layout: str | None, fuse: bool | None) -> Iterator[tuple[Case, Plan]]:
    """Channels-last concerns the cases with blobs of four axes, which all become images."""
    for case in CASES:
        options = case.options() if isinstance(case, FusedCase) else NetOptions()
        if fuse not in (None, options.fuse):
            continue
        if precision == INT8:
            options = replace(options, backward="none")
        plan = make_plan(case.spec(), options)
        if precision == INT8 and not isinstance(plan.steps[-1].layer, Convolution | InnerProduct):
            continue
        plan.steps[-1].is_view = False  # it is the kernel that copies which needs a test
        if layout != "nhwc" or place_among_images(plan.steps[-1]):
            yield case, plan


def _check_case(
    case: Case,
    plan: Plan,
    device: Device,
    engines: list[str],
    refusals: list[Refusal],
    replays: bool,
) -> Iterator[CheckResult]:
    step, precision, layout = plan.steps[-1], device.options.precision, device.options.gpu_layout
    device.scratch_budget = budget = _scratch_budget(case)
    # On the CPU the plain version is the reference itself.
    seen = set() if device.needs_verifying else {Plain.engine}
    for engine in engines:
        name = engine if _convolves(plan) else "tuned"
        try:
            kernel = device.kernel(step, engine)
            if kernel.precision != precision:
                continue  # int8 leaves it to a kernel that is checked under fp32
            name = kernel.engine
            if engine in kernel.refusals:
                why = anonymous(kernel.refusals[engine])
                refusals.append(Refusal(case.type, case.title, engine, precision, layout, why))
            if name in seen:
                continue
            own = replace(device.options, conv=engine)
            found = layer_agreement(plan, step, own, budget, replays and not kernel.is_plugin)
        except Exception as error:  # whatever it is, it belongs in the report
            tolerance, why = TOLERANCES[precision], _reason(error)
            found = CheckResult(name, precision, math.inf, tolerance, failure=why, layout=layout)
        seen.add(name)
        yield found


def _engines(options: DeviceOptions, precision: str) -> list[str]:
    names = engine_names(options.kind, precision)
    return [name for name in names if options.conv in (name, AUTO, None)]


def _engines_that_never_ran(
    options: DeviceOptions, precisions: list[str], findings: Findings
) -> list[tuple[str, str]]:
    settled = {
        (found.engine, found.precision, found.layout)
        for _, found in findings.checks
        if not found.failure
    }
    settled |= {
        (refusal.engine, refusal.precision, refusal.layout)
        for refusal in findings.refusals
        if (refusal.precision, refusal.layout) in ENGINES[refusal.engine].may_refuse
    }
    layouts = _layouts(options)
    missing: dict[tuple[str, str], list[str]] = {}
    for precision in precisions:
        for engine in _engines(options, precision):
            absent = [each for each in layouts if (engine, precision, each) not in settled]
            if absent:
                where = "" if len(absent) == len(layouts) else f" under {absent[0]}"
                missing.setdefault((engine, where), []).append(precision)
    return [
        (engine, f"{engine} never ran in {listing(names, conjunction='or')}{where}.")
        for (engine, where), names in missing.items()
    ]


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, LayertimeError) else f"{type(error).__name__}: {error}"
    return anonymous(" ".join(text.split()))
