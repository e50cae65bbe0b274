"""The commands: each one's help, and its call to `api/`."""

from __future__ import annotations

import contextlib
import filecmp
from collections.abc import Callable, Sequence
from dataclasses import replace

from layertime.api import commands, overviews
from layertime.cli.destinations import PROTOTXT, STANDARD_STREAM
from layertime.cli.output import Output
from layertime.cli.parsing import Command, Line
from layertime.errors import InputError
from layertime.readers.files import bundled_files
from layertime.reports.kinds import FORMATS, RIVAL_FORMATS, rows_of
from layertime.reports.pages.overviews import inspection_document
from layertime.saved.overwriting import check_replaceable

OVERVIEW_FORMATS = ("table", "markdown", "csv", "json")
COMMANDS: dict[str, Command] = {}


def command(
    formats: Sequence[str], *examples: str, arguments: str = ""
) -> Callable[[Callable[[Line], None]], None]:
    """The function's name is the command's, and its docstring is the help."""

    def register(run: Callable[[Line], None]) -> None:
        COMMANDS[run.__name__] = Command(run.__name__, run, formats, examples, arguments)

    return register


@command(
    FORMATS,
    "-model caffenet -iterations 5",
    "-model model.onnx -inference -repeats 5 -label before -output old.json",
    "-model model.onnx -runtime onnxruntime -top 10",
    "-model deploy.prototxt -gpu 0 -conv cudnn",
    "-model train_val.prototxt -batch 32 -conv auto -output report.html",
)
def time(line: Line) -> None:
    """Time every layer forward and backward, and report images/s."""
    Output(line).run(commands.time)


@command(
    OVERVIEW_FORMATS,
    "-model caffenet",
    "-model train_val.prototxt -shape data=64,1,28,28 -format json",
)
def inspect(line: Line) -> None:
    """Show shapes, parameters, MACs, gradients and memory, without running."""
    output = Output(line)
    net = commands.inspect(line.request, output)
    content = vars(net) | {"layers": [vars(layer) for layer in net.layers]}
    net.depth = line.request.depth()
    output.send(overviews.Overview(inspection_document(net), content, rows_of(net)))


@command(
    RIVAL_FORMATS,
    "-model caffenet -batch 32 -iterations 10",
    "-model old.prototxt -model new.onnx -inference",
    "-model caffenet -gpu 0 -conv im2col,cudnn",
    "-model resnet20 -gpu 0 -launch eager,graph",
    "-model resnet20 -devices cpu,0",
    "-model resnet20 -inference -runtime layertime,pytorch,onnxruntime",
    "-model resnet50 -batch 1 -inference -fuse off,on",
    "old.json new.json -fail-if-slower 10",
    "caffe-time.log new.json",
    arguments="[FILES]...",
)
def compare(line: Line) -> None:
    """Say which is faster, where, and whether that is real.

    Several -models, and the lists in -runtime, -conv, -devices, -precision, -layout, -launch and
    -fuse, run interleaved; with none of them, the device's engines do. FILES are saved results or
    `caffe time` logs. The first rival is the baseline.
    """
    comparison = Output(line).run(commands.compare)
    if gate := commands.gate_of(line.request):
        gate.enforce(comparison)


@command(
    RIVAL_FORMATS,
    "-model caffenet -over batch=1,8,32 -conv im2col,dft -iterations 5",
    "-model lenet -over width=0.5,1,4 -devices cpu,0",
    "-model resnet20 -over threads=1,2",
    "-model resnet50 -batch 1 -inference -over size=224,320",
    "-input 16,64,28,28 -filters 64 -over kernel=1,3,5,7 -plot stages.png",
)
def sweep(line: Line) -> None:
    """Time a net, or one convolution, over a range of one setting; find the crossover.

    -runtime, -conv, -devices, -precision, -layout, -launch and -fuse take lists.
    """
    Output(line).run(commands.sweep)


@command(
    (*OVERVIEW_FORMATS, "html"),
    "-model caffenet -layer conv2",
    "-model caffenet",
    "-input 128,96,27,27 -kernel 5 -filters 256 -pad 2 -group 2",
)
def explain(line: Line) -> None:
    """Show why a layer, or a whole net, costs what it does."""
    Output(line).run(commands.explain)


@command(
    FORMATS,
    "run.json -output run.html",
    "old.json new.json -format markdown",
    "run.json -plot slide.png",
    arguments="FILES...",
)
def report(line: Line) -> None:
    """Render saved results or `caffe time` logs; several are compared."""
    output = Output(line)
    output.send(*commands.report(line.request))


@command([PROTOTXT], "-model model.onnx -output net.prototxt", "-model caffenet -batch 8")
def convert(line: Line) -> None:
    """Print any model as a prototxt to edit, without its weights."""
    Output(line).run(overviews.convert)


@command(OVERVIEW_FORMATS, "", "-gpu 0", "-gpu 0 -conv cudnn -precision fp16")
def check(line: Line) -> None:
    """Compare this device's kernels with the plain version.

    All engines and precisions run, unless -conv or -precision names one. On a GPU, so do both
    layouts, unless -layout names one, all plain layers and a test of the timers; the defaults go
    first, and each part is reported as it ends. -fuse runs only the fused kernels, and -fuse off
    only the others.
    """
    Output(line).run(overviews.check)


@command(OVERVIEW_FORMATS, "", "-gpu 0 -precision tf32")
def device_query(line: Line) -> None:
    """Show the device, its libraries and its measured ceilings."""
    Output(line).run(overviews.device_query)


@command(OVERVIEW_FORMATS, "", "caffenet -output mine.prototxt", arguments="[NAME]")
def models(line: Line) -> None:
    """List the bundled nets, or print one."""
    request, bundled = line.request, {name: str(file) for name, file in bundled_files().items()}
    for name in filter(None, request.saved):
        _refuse_if_given(line, "model", f"NAME is {name}")
        request = request.having(model=name)
    if request["model"]:
        _refuse_if_given(line, "format", "a net is printed as a prototxt")
    formats = [PROTOTXT] if request["model"] else line.formats
    output = Output(replace(line, request=request, formats=formats, inputs=[*bundled.values()]))
    found = overviews.models(request, output)
    for path in request["output"] if request["model"] else ():
        # The copy is there to be edited, and running the command again must not undo that.
        if path != STANDARD_STREAM and not _is_a_copy(path, bundled[request["model"]]):
            check_replaceable(path)
    output.send(found)


def _refuse_if_given(line: Line, name: str, because: str) -> None:
    if name in line.request.given:
        raise InputError(f"-{name} has no effect, because {because}.", remedy="Leave it out.")


def _is_a_copy(path: str, original: str) -> bool:
    with contextlib.suppress(OSError):
        return filecmp.cmp(path, original, shallow=False)
    return False
