"""Every option, declared once. Flags, help, Python's keywords and defaults all come from here.

To add one, give it a row. A field of its name in `NetOptions`, `DeviceOptions` or `Schedule` then
gets its value, and checks it; a command can also read it as `request["name"]`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from layertime.errors import InputError
from layertime.options.engines import DEFAULT_ENGINE, OURS


@dataclass(frozen=True)
class Option:
    name: str  # the keyword; the flag has - for _
    metavar: str  # empty if the flag takes no value, and in brackets if it need not
    commands: str  # those that take it, with spaces between; `Net` counts as one
    help: str  # with fields for `str.format`, so a brace is written twice
    parse: Callable[[str], Any] = str  # from a word of the command line; None is as no flag
    default: Any = None
    default_help: str = ""  # what the help says of the default, if not just its value, which is {}
    repeatable: bool = False
    is_input: bool = False  # it names files, which no output may replace
    in_python: str = ""  # what to do there instead, if it is no keyword
    differs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # fields, by command

    @property
    def flag(self) -> str:
        return flag_of(self.name)


def flag_of(name: str) -> str:
    return f"-{name.replace('_', '-')}"


@cache
def options_of(command: str) -> Mapping[str, Option]:
    """In the order of its help."""
    return {
        option.name: replace(option, **option.differs.get(command, {}))
        for option in OPTIONS
        if command in option.commands.split()
    }


def switch(word: str) -> bool:
    if (plain := word.strip().lower()) in ("on", "true", "t", "yes", "y", "1"):
        return True
    if plain in ("off", "false", "f", "no", "n", "0"):
        return False
    raise ValueError(word)


def count_or_word(word: str) -> int | str:
    return int(word) if word.isascii() and word.isdigit() and len(word) < 20 else word


def _unless_empty(word: str) -> str | None:
    """As in Caffe, whose scripts pass variables that may be unset."""
    return word or None


def _gpu(word: str) -> int | None:
    if word in ("", "-1"):  # older Caffe wrote -1 for the CPU
        return None
    first = count_or_word("0" if word == "all" else word.split(",")[0].strip())
    if isinstance(first, str):
        raise InputError(f"-gpu {word} is not a device.", remedy="Give its number, such as -gpu 0.")
    return first


def _files(word: str) -> list[str]:
    """Caffe takes a list."""
    if os.path.exists(word):
        return [word]
    return [name.strip() for name in word.split(",") if name.strip()]


# The fields of a convolution that is in no file, by option.
LONE_FIELDS = {
    "kernel": "kernel_size",
    "filters": "num_output",
    "stride": "stride",
    "pad": "pad",
    "dilation": "dilation",
    "group": "group",
}
FORMATS = ("table", "markdown", "csv", "json", "caffe", "html", "trace")
RIVAL_FORMATS = tuple(name for name in FORMATS if name != "caffe")  # a log holds one run
OVERVIEW_FORMATS = ("table", "markdown", "csv", "json")
PROTOTXT = "prototxt"  # the format of a net
_MODEL_HELP = "A prototxt, a solver file, an ONNX model, or a name from `layertime models`."

_UNTIL_SETTLED = {"default_help": "{}, or fewer once the verdicts are settled or at -time-limit"}

_TIMING = "time compare sweep explain"
_READING = f"{_TIMING} inspect convert"
_NET = f"{_READING} Net"
_ENGINE = f"{_TIMING} inspect check Net"
_DEVICE = f"{_ENGINE} device_query"
_REPORTING = f"{_TIMING} inspect report check device_query models"

# A row is: name, metavar, commands; help; the parser, the default and the rest.
# fmt: off
OPTIONS = [
    Option("over", "NAME=A,B,C", "sweep",
           "What to vary: batch, width, size, threads, kernel or filters.", _unless_empty),
    Option("layer", "NAME", "explain", "The layer to explain; without it, the whole net."),
    Option("input", "N,C,H,W", "explain sweep", "Instead of -model: the input of one convolution."),
    *(Option(name, "N", "explain sweep", f"With -input: its {field}.")
      for name, field in LONE_FIELDS.items()),

    # The net
    Option("model", "FILE|NAME", f"{_NET} models", _MODEL_HELP, _unless_empty, is_input=True,
           differs={"models": {"metavar": "NAME", "help": "The same as NAME."},
                    "compare": {"help": f"{_MODEL_HELP} Repeat it to compare models.",
                                "repeatable": True}}),
    Option("batch", "N", f"{_NET} report", "The batch size, instead of the file's.", int,
           differs={"report": {"help": "The batch size of a Caffe log that does not show it."}}),
    Option("batch_axis", "N|none", f"{_NET} report",
           "The first input's axis that counts images, if the net doesn't show it."),
    Option("shape", "BLOB=N,C,H,W", _NET,
           "An input's shape; repeat it for more inputs.", default=(), repeatable=True),
    Option("width", "F", _NET, "Scale the channels of the hidden layers by this.", float, 1.0),
    Option("phase", "TRAIN|TEST", _NET,
           "Whose layers run.", _unless_empty, "TRAIN", "{}; for an inference export, TEST"),
    Option("stage", "A,B", _NET, "Stages, as in Caffe.", default=(), repeatable=True),
    Option("level", "N", _NET, "The level, as in Caffe.", int, 0),
    Option("backward", "full|caffe|none", _NET,
           "Which gradients to compute.", str, "full", "{}; for an inference export, none"),
    Option("inference", "", _READING, "Short for -phase TEST -backward none.", switch, False),
    Option("skip_unsupported", "", _NET,
           "Leave out unknown layers, and time the rest.", switch, False),
    Option("plugin", "FILE.py", f"{_READING} check",
           "Import a file that registers engines or layers; repeatable.",
           repeatable=True, is_input=True),

    # The device
    Option("runtime", "NAME", "time compare sweep",
           "Whose kernels run the model: layertime, onnxruntime or pytorch.", _unless_empty, OURS),
    Option("gpu", "N", _DEVICE, "Run on this GPU instead of the CPU.", _gpu),
    Option("precision", "TYPE", _DEVICE,
           "fp32 (strict) or fp64; on a GPU also tf32, fp16, or int8 for inference.",
           _unless_empty, "fp32", "{}; on a GPU, fp16 for an fp16 file"),
    Option("layout", "nchw|nhwc", _DEVICE,
           "How a GPU stores images; nhwc is channels-last.", _unless_empty, "nchw"),
    Option("launch", "graph|eager", _DEVICE,
           "Whether a GPU replays whole passes from CUDA graphs.", _unless_empty, "graph"),
    Option("threads", "N", _DEVICE, "CPU threads.", int, None,
           "OMP_NUM_THREADS, or else the physical cores at hand"),
    Option("memory", "SHARE|SIZE", _DEVICE, "A cap on device memory, such as 0.7 or 2GiB."),
    Option("devices", "cpu,N", "compare sweep", "Devices to set against each other."),
    Option("conv", "ENGINE", _ENGINE, "{engines} or auto.", _unless_empty, DEFAULT_ENGINE),
    Option("fuse", "[on|off]", _ENGINE,
           "Fold and fuse layers, as a runtime would.", str, False, "off"),
    Option("workspace", "SIZE", _ENGINE, "The most workspace that cuDNN may use.", str, "1GiB"),

    # The run
    Option("iterations", "N|auto", _TIMING, "Timed iterations; auto stops at ±2%.",
           count_or_word, 50, "{}, or fewer at -time-limit",
           differs={"explain": {"default": "auto", "default_help": ""},
                    **dict.fromkeys(("compare", "sweep"), _UNTIL_SETTLED)}),
    Option("warmup", "N", _TIMING, "Untimed iterations first.", int, 1),
    Option("time_limit", "SECONDS", _TIMING, "When timing stops, unless -iterations is a number.",
           float, 60, differs={"explain": {"default": 5}}),
    Option("seed", "N", f"{_TIMING} Net", "The seed of the synthetic data and weights.", int, 0),
    Option("weights", "FILE", f"{_TIMING} Net",
           "A .caffemodel to time with, instead of synthetic weights.", _files, is_input=True),
    Option("repeats", "N", "time", "Run in N fresh processes, for verdicts that hold.", int, 1),
    Option("label", "TEXT", "time", "A name for this run in comparisons.", str, ""),
    Option("epoch_size", "N", "time", "Images in an epoch; adds compute seconds per epoch.", int),
    Option("fail_if_slower", "PERCENT", "compare",
           "Exit 0 if a slowdown beyond this is ruled out, 1 if it is shown, and else 2.", float,
           in_python="Test the speedup and the verdict of the result's comparisons."),

    # The output
    Option("format", "FORMAT", _REPORTING, "{formats}.",
           default_help="table, or by -output's extension",
           in_python="Print the result, or use its records()."),
    Option("output", "FILE", f"{_REPORTING} convert",
           "Write the report here, and still show the table; repeatable.",
           default=(), repeatable=True, in_python="Save the result with layertime.save_result.",
           differs={"convert": {"help": "Write the prototxt here instead; repeatable."}}),
    Option("top", "N|all", "time inspect explain compare report",
           "Only the N costliest rows, and one for the rest.", count_or_word),
    Option("by", "ROW,COLUMN", "report",
           "A grid of images/s, over two of device, engine, runtime, precision, model, batch and "
           "label."),
    Option("details", "", _REPORTING,
           "Also print what the short report leaves out.", switch, False),
    Option("depth", "N", "time inspect compare report",
           "One row for each module at this depth, such as layer1 at 1 and layer1.0 at 2.", int),
    Option("plot", "FILE[:NAME]", f"{_TIMING} report",
           "Also write a figure as .png or .svg: the main one, or one by name, as in "
           "s.png:samples; repeatable.",
           default=(), repeatable=True, in_python="Use the result's plot()."),
]
# fmt: on
DEFAULTS = {option.name: option.default for option in OPTIONS}
