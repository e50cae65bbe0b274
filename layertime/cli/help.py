"""What each command is for, and its help. That must not wait for NumPy, so this imports little."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import click

from layertime.options.engines import ENGINES
from layertime.options.table import (
    FORMATS,
    OVERVIEW_FORMATS,
    PROTOTXT,
    RIVAL_FORMATS,
    Option,
    options_of,
)
from layertime.support.streams import STDOUT

PURPOSE = (
    "Show where a CNN's time goes: run a Caffe or ONNX model layer by layer, in NumPy or CuPy."
)
EXAMPLES = (
    "time -model caffenet -iterations 5",
    "time -model model.onnx -inference",
    "explain -model caffenet -layer conv2",
    "compare --help",
)


@dataclass(frozen=True)
class Command:
    name: str
    help: str
    formats: Sequence[str]
    examples: Sequence[str]
    arguments: str = ""  # the words that belong to no flag, as the help shows them


_COMMANDS = [
    Command(
        "time",
        """Time every layer forward and backward, and report images/s.""",
        FORMATS,
        [
            "-model caffenet -iterations 5",
            "-model model.onnx -inference -repeats 5 -label before -output old.json",
            "-model model.onnx -runtime onnxruntime -top 10",
            "-model deploy.prototxt -gpu 0 -conv cudnn",
            "-model train_val.prototxt -batch 32 -conv auto -output report.html",
        ],
    ),
    Command(
        "inspect",
        """Show shapes, parameters, MACs, gradients and memory, without running.""",
        OVERVIEW_FORMATS,
        ["-model caffenet", "-model train_val.prototxt -shape data=64,1,28,28 -format json"],
    ),
    Command(
        "compare",
        """Say which is faster, where, and whether that is real.

        Several -models, and the lists in -runtime, -conv, -devices, -precision, -layout, -launch
        and -fuse, run interleaved; with none of them, the device's engines do. FILES are saved
        results or `caffe time` logs. The first rival is the baseline.
        """,
        RIVAL_FORMATS,
        [
            "-model caffenet -batch 32 -iterations 10",
            "-model old.prototxt -model new.onnx -inference",
            "-model caffenet -gpu 0 -conv im2col,cudnn",
            "-model resnet20 -gpu 0 -launch eager,graph",
            "-model resnet20 -devices cpu,0",
            "-model resnet20 -inference -runtime layertime,pytorch,onnxruntime",
            "-model resnet50 -batch 1 -inference -fuse off,on",
            "old.json new.json -fail-if-slower 10",
            "caffe-time.log new.json",
        ],
        "[FILES]...",
    ),
    Command(
        "sweep",
        """Time a net, or one convolution, over a range of one setting; find the crossover.

        -runtime, -conv, -devices, -precision, -layout, -launch and -fuse take lists.
        """,
        RIVAL_FORMATS,
        [
            "-model caffenet -over batch=1,8,32 -conv im2col,dft -iterations 5",
            "-model lenet -over width=0.5,1,4 -devices cpu,0",
            "-model resnet20 -over threads=1,2",
            "-model resnet50 -batch 1 -inference -over size=224,320",
            "-input 16,64,28,28 -filters 64 -over kernel=1,3,5,7 -plot stages.png",
        ],
    ),
    Command(
        "explain",
        """Show why a layer, or a whole net, costs what it does.""",
        (*OVERVIEW_FORMATS, "html"),
        [
            "-model caffenet -layer conv2",
            "-model caffenet",
            "-input 128,96,27,27 -kernel 5 -filters 256 -pad 2 -group 2",
        ],
    ),
    Command(
        "report",
        """Render saved results or `caffe time` logs; several are compared, or make a grid.""",
        FORMATS,
        [
            "run.json -output run.html",
            "old.json new.json -format markdown",
            "run.json -plot slide.png",
            "*.json *.log -by device,engine",
        ],
        "FILES...",
    ),
    Command(
        "convert",
        """Print any model as a prototxt to edit, without its weights.""",
        [PROTOTXT],
        ["-model model.onnx -output net.prototxt", "-model caffenet -batch 8"],
    ),
    Command(
        "check",
        """Compare this device's kernels with the plain version.

        All engines and precisions run, unless -conv or -precision names one. On a GPU, so do both
        layouts, unless -layout names one, all plain layers and a test of the timers; the defaults
        go first, and each part is reported as it ends. -fuse runs only the fused kernels, and -fuse
        off only the others.
        """,
        OVERVIEW_FORMATS,
        ["", "-gpu 0", "-gpu 0 -conv cudnn -precision fp16"],
    ),
    Command(
        "device_query",
        """Show the device, its libraries and its measured ceilings.""",
        OVERVIEW_FORMATS,
        ["", "-gpu 0 -precision tf32"],
    ),
    Command(
        "models",
        """List the bundled nets, or print one.""",
        OVERVIEW_FORMATS,
        ["", "caffenet -output mine.prototxt"],
        "[NAME]",
    ),
]
COMMANDS = {command.name: command for command in _COMMANDS}


def show_help(page: click.Command, name: str) -> None:
    """As a report is written, in case stdout is closed or full."""
    context = click.Context(
        page, None, name, help_option_names=["--help", "-h"], max_content_width=100
    )
    STDOUT.write(page.get_help(context) + "\n")


def program_help() -> click.Command:
    return click.Group(
        commands=[click.Command(name, help=each.help) for name, each in COMMANDS.items()],
        params=[click.Option(["--version"], is_flag=True, help="Show the version and exit.")],
        help=PURPOSE,
        epilog=_examples(EXAMPLES),
    )


def command_help(command: Command) -> click.Command:
    return click.Command(
        command.name,
        params=[_option_help(option, command) for option in options_of(command.name).values()],
        help=command.help,
        epilog=_examples([f"{command.name} {example}" for example in command.examples]),
        options_metavar=f"[OPTIONS] {command.arguments}".rstrip(),
    )


def _option_help(option: Option, command: Command) -> click.Option:
    text = option.help.format(engines=", ".join(ENGINES), formats=", ".join(command.formats))
    if option.default_help or (option.metavar and option.default not in (None, "", ())):
        text += f"  [default: {(option.default_help or '{}').format(option.default)}]"
    return click.Option(
        [option.flag], is_flag=not option.metavar, metavar=option.metavar, help=text
    )


def _examples(lines: Sequence[str]) -> str:
    return "\n".join(["\b", "Examples:", *(f"  layertime {line}".rstrip() for line in lines)])
