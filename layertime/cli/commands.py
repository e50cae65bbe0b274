"""`layertime time`"""

from __future__ import annotations

import contextlib
import filecmp
from dataclasses import replace
from typing import Any

import click

from layertime import api
from layertime.api.commands import ITERATIONS, TIME_LIMIT_S
from layertime.api.comparing import refuse_flags_of_a_run
from layertime.binding.memory import open_device
from layertime.cli import flags as f
from layertime.cli.destinations import PROTOTXT, STANDARD_STREAM
from layertime.cli.output import Output
from layertime.cli.parsing import refuse_if_typed, typed_flags
from layertime.cli.repeats import MOST_REPEATS, Processes
from layertime.errors import InputError, did_you_mean
from layertime.graph.planner import make_plan
from layertime.graph.rewritten import with_planned_inputs, with_proper_types, with_width
from layertime.measure.inspection import inspect_plan
from layertime.measure.timing import time_plan
from layertime.options.records import DeviceOptions, NetOptions
from layertime.readers.files import bundled_files, bundled_nets
from layertime.readers.prototxt.printer import to_prototxt
from layertime.readers.prototxt.reader import spec_from_text
from layertime.reports.document import remarks_of
from layertime.reports.kinds import FORMATS, RIVAL_FORMATS, rows_of
from layertime.reports.pages.overviews import device_document, inspection_document, models_document
from layertime.results.gate import Gate
from layertime.saved.files import load_comparison, load_every_and_last
from layertime.saved.overwriting import check_replaceable
from layertime.support import arguments
from layertime.support.units import listing

TIME_EXAMPLES = (
    "-model caffenet -iterations 5",
    "-model model.onnx -inference -repeats 5 -label before -output old.json",
    "-model deploy.prototxt -gpu 0 -conv cudnn",
    "-model train_val.prototxt -batch 32 -conv auto -output report.html",
)
TIME_FLAGS = [
    f.flag(
        "repeats", "N", "Run in N fresh processes, for verdicts that hold.", type=int, default=1
    ),
    f.flag("label", "TEXT", "A name for this run in comparisons."),
    f.flag("epoch-size", "N", "Images in an epoch; adds compute seconds per epoch.", type=int),
]


@f.command(
    "time",
    TIME_EXAMPLES,
    f.NET,
    f.DEVICE,
    f.ENGINE,
    f.schedule_flags(),
    TIME_FLAGS,
    f.output_flags(FORMATS),
    f.TOP,
    f.PLOT,
)
def time(**flags: Any) -> None:
    """Time every layer forward and backward, and report images/s."""
    output = Output(flags, FORMATS)
    console, request = output.console, f.request_from(flags, output.console)
    schedule = replace(
        request.schedule(), epoch_size=flags["epoch_size"], label=flags["label"] or ""
    )
    repeats = arguments.count("-repeats", flags["repeats"], 1, MOST_REPEATS)
    plan, options = request.prepared(output)
    if repeats == 1:
        output.run(lambda: time_plan(plan, options, schedule, console.progress))
        return
    processes = Processes(plan, options, schedule, console.progress, flags["plugin"])
    output.run(lambda: processes.run(repeats))
    if processes.failure:
        raise processes.failure


REPORT_EXAMPLES = (
    "run.json -output run.html",
    "old.json new.json -format markdown",
    "run.json -plot slide.png",
)
REPORT_FLAGS = [
    click.argument("files", nargs=-1, required=True),
    f.flag("batch", "N", "The batch size of a Caffe log that does not show it.", type=int),
    f.BATCH_AXIS,
]


@f.command("report", REPORT_EXAMPLES, REPORT_FLAGS, f.output_flags(FORMATS), f.TOP, f.PLOT)
def report(files: tuple[str, ...], batch: int | None, batch_axis: str | None, **flags: Any) -> None:
    """Render saved results or `caffe time` logs; several are compared."""
    output = Output(flags, FORMATS, files)
    if len(files) > 1:
        output.record(load_comparison(files, batch, every_run=True, batch_axis=batch_axis))
        return
    # The caffe format describes a single run: of a log's several, the last.
    [file] = files
    every_run, last_run = load_every_and_last(file, batch, batch_axis)
    output.record(last_run if output.formats() == {"caffe"} else every_run, for_caffe=last_run)


COMPARE_EXAMPLES = (
    "-model caffenet -batch 32 -iterations 10",
    "-model old.prototxt -model new.onnx -inference",
    "-model caffenet -gpu 0 -conv im2col,cudnn",
    "-model resnet20 -gpu 0 -launch eager,graph",
    "-model resnet20 -devices cpu,0",
    "-model resnet50 -batch 1 -inference -fuse off,on",
    "old.json new.json -fail-if-slower 10",
    "caffe-time.log new.json",
)
COMPARE_FLAGS = [
    click.argument("files", nargs=-1),
    f.flag(
        "fail-if-slower",
        "PERCENT",
        "Exit 0 if a slowdown beyond this is ruled out, 1 if it is shown, and else 2.",
        type=float,
    ),
]
FOR_SAVED_FILES = [*(option.opts[0] for option in report.params), "-fail-if-slower"]


@f.command(
    "compare",
    COMPARE_EXAMPLES,
    f.MODELS,
    f.NET_SETTINGS,
    f.DEVICE,
    f.RIVALS,
    f.ENGINE,
    f.schedule_flags(),
    COMPARE_FLAGS,
    f.output_flags(RIVAL_FORMATS),
    f.TOP,
    f.PLOT,
)
def compare(files: tuple[str, ...], fail_if_slower: float | None, **flags: Any) -> None:
    """Say which is faster, where, and whether that is real.

    Several -models, and the lists in -conv, -devices, -precision, -layout, -launch and -fuse,
    run interleaved; with none of them, the device's engines do. FILES are saved results or
    `caffe time` logs. The first rival is the baseline.
    """
    output = Output(flags, RIVAL_FORMATS, files)
    gate = None if fail_if_slower is None else Gate(fail_if_slower)
    if bool(files) == any(flags["model"]):
        raise InputError("Give either -model, to run rivals now, or two or more saved files.")
    if files:
        refuse_flags_of_a_run(typed_flags(), FOR_SAVED_FILES)
        comparison = load_comparison(
            files, flags["batch"], for_gate=gate is not None, batch_axis=flags["batch_axis"]
        )
        output.record(comparison)
    else:
        keywords = f.keywords(flags, output.console, takes_lists=True)
        if gate and "-iterations" not in typed_flags():
            keywords["iterations"] = gate
        comparison = output.run(lambda: api.compare(**keywords))
    if gate:
        gate.enforce(comparison)


SWEEP_EXAMPLES = (
    "-model caffenet -over batch=1,8,32 -conv im2col,dft -iterations 5",
    "-model lenet -over width=0.5,1,4 -devices cpu,0",
    "-model resnet20 -over threads=1,2",
    "-model resnet50 -batch 1 -inference -over size=224,320",
    "-input 16,64,28,28 -filters 64 -over kernel=1,3,5,7 -plot stages.png",
)
SWEEP_FLAGS = [
    f.flag("over", "NAME=A,B,C", "What to vary: batch, width, size, threads, kernel or filters.")
]


@f.command(
    "sweep",
    SWEEP_EXAMPLES,
    SWEEP_FLAGS,
    f.NET,
    f.LONE,
    f.DEVICE,
    f.RIVALS,
    f.ENGINE,
    f.schedule_flags(),
    f.output_flags(RIVAL_FORMATS),
    f.PLOT,
)
def sweep(over: str | None, **flags: Any) -> None:
    """Time a net, or one convolution, over a range of one setting; find the crossover.

    -conv, -devices, -precision, -layout, -launch and -fuse take lists.
    """
    output = Output(flags, RIVAL_FORMATS)
    keywords = f.keywords(flags, output.console, takes_lists=True)
    output.run(lambda: api.sweep(over=over or None, **keywords))


EXPLAIN_EXAMPLES = (
    "-model caffenet -layer conv2",
    "-model caffenet",
    "-input 128,96,27,27 -kernel 5 -filters 256 -pad 2 -group 2",
)
EXPLAIN_FORMATS = (*f.OVERVIEW_FORMATS, "html")
EXPLAIN_FLAGS = [
    f.flag("layer", "NAME", "The layer to explain; without it, the whole net."),
    *f.LONE,
]


@f.command(
    "explain",
    EXPLAIN_EXAMPLES,
    EXPLAIN_FLAGS,
    f.NET,
    f.DEVICE,
    f.ENGINE,
    f.schedule_flags(ITERATIONS, TIME_LIMIT_S),
    f.output_flags(EXPLAIN_FORMATS),
    f.PLOT,
)
def explain(layer: str | None, **flags: Any) -> None:
    """Show why a layer, or a whole net, costs what it does."""
    output = Output(flags, EXPLAIN_FORMATS)
    keywords = f.keywords(flags, output.console)
    output.run(lambda: api.explain(layer=layer, **keywords))


INSPECT_EXAMPLES = (
    "-model caffenet",
    "-model train_val.prototxt -shape data=64,1,28,28 -format json",
)


@f.command(
    "inspect", INSPECT_EXAMPLES, f.NET, f.DEVICE, f.ENGINE, f.output_flags(f.OVERVIEW_FORMATS)
)
def inspect(**flags: Any) -> None:
    """Show shapes, parameters, MACs, gradients and memory, without running."""
    output = Output(flags, f.OVERVIEW_FORMATS)
    with output.listening():
        net = api.inspect(**f.keywords(flags, output.console))
    layers = [vars(layer) for layer in net.layers]
    output.overview(inspection_document(net), vars(net) | {"layers": layers}, rows_of(net))


MODELS_FLAGS = [
    click.argument("name", required=False),
    f.flag("model", "NAME", "The same as NAME."),
]


@f.command(
    "models",
    ("", "caffenet -output mine.prototxt"),
    MODELS_FLAGS,
    f.output_flags(f.OVERVIEW_FORMATS),
)
def models(name: str | None, model: str | None, **flags: Any) -> None:
    """List the bundled nets, or print one."""
    if name:
        refuse_if_typed("-model", f"NAME is {name}")
    if chosen := name or model:
        _print_one(chosen, flags)
    else:
        _list_all(flags)


def _list_all(flags: dict[str, Any]) -> None:
    output = Output(flags, f.OVERVIEW_FORMATS, _bundled_paths())
    options = NetOptions(share_arrays=True)
    texts = bundled_nets()
    plans = {name: make_plan(spec_from_text(text), options) for name, text in texts.items()}
    nets = {name: inspect_plan(plan, DeviceOptions()) for name, plan in plans.items()}
    figures = ("batch", "parameters", "forward_macs", "memory_bytes")
    rows = [
        {"name": name} | {key: getattr(net, key) for key in figures} for name, net in nets.items()
    ]
    output.overview(models_document(nets), {"models": rows}, rows)


def _print_one(name: str, flags: dict[str, Any]) -> None:
    refuse_if_typed("-format", "a net is printed as a prototxt")
    output = Output(flags | {"format": PROTOTXT}, [PROTOTXT], _bundled_paths())
    texts = bundled_nets()
    if name not in texts:
        hint = did_you_mean(name, texts) or f"There are {listing(list(texts), most=20)}."
        raise InputError(f"No bundled net is named {name}.", remedy=hint)
    for path in flags["output"]:
        # The copy is there to be edited, and running the command again must not undo that.
        if path != STANDARD_STREAM and not _is_a_copy(path, name):
            check_replaceable(path)
    output.prototxt(texts[name])


def _is_a_copy(path: str, name: str) -> bool:
    with contextlib.suppress(OSError):
        return filecmp.cmp(path, str(bundled_files()[name]), shallow=False)
    return False


def _bundled_paths() -> list[str]:
    return [str(file) for file in bundled_files().values()]


CONVERT_EXAMPLES = ("-model model.onnx -output net.prototxt", "-model caffenet -batch 8")
CONVERT_FLAGS = [
    f.flag("output", "FILE", "Write the prototxt here instead; repeatable.", multiple=True)
]


@f.command("convert", CONVERT_EXAMPLES, f.NET, CONVERT_FLAGS)
def convert(**flags: Any) -> None:
    """Print any model as a prototxt to edit, without its weights."""
    output = Output(flags | {"format": "prototxt"}, ["prototxt"])
    request = f.request_from(flags, output.console)
    options = request.net_options()
    spec = request.spec(options, output)
    warnings, notes = spec.warnings, spec.notes
    # A prototxt may need flags to run at all, so without them it is printed unchecked.
    if spec.source or options.batch or options.shape or options.width != 1:
        plan = make_plan(spec, options)
        warnings, notes = tuple(plan.warnings), tuple(plan.notes)
        if not spec.source and (options.batch or options.shape):
            spec = with_planned_inputs(spec, plan)
        spec = with_width(spec, options)
    output.remark(list(map(str, warnings)), list(map(str, notes)))
    output.prototxt(to_prototxt(with_proper_types(spec)))


@f.command(
    "device_query", ("", "-gpu 0 -precision tf32"), f.DEVICE, f.output_flags(f.OVERVIEW_FORMATS)
)
def device_query(**flags: Any) -> None:
    """Show the device, its libraries and its measured ceilings."""
    output = Output(flags, f.OVERVIEW_FORMATS)
    options = f.device_options(flags, output.console)
    device = open_device(options)
    problems = device.load_libraries()
    machine, ceilings = device.describe(), device.ceilings()
    document = device_document(machine, ceilings, options.precision)
    document.remarks = remarks_of(problems, [])
    content: dict[str, Any] = {"machine": machine, "ceilings": ceilings, "problems": problems}
    content["precisions"] = device.precisions()
    output.overview(document, content, [machine | ceilings])
