"""The messages of `caffe time`, in each known Caffe's wording, and the values that they hold."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate, product

from layertime.saved.caffe_log.transport import Entry, Joined
from layertime.saved.json_form import LARGEST, SMALLEST

# Lines that only our own logs have, for what Caffe's would not let a reader work out.
GRADIENTS_LINE = "Gradients computed: "
SKIPPED_LINE = "Partial net, left out: "
TYPE_LINE = "Layer type: "
WORK_LINE = "Layer work: "
ENGINE_LINE = "Timed by layertime with engine and precision: "
BATCH_LINE = "Images in a batch: "
FUSED_LINE = "Timed with fusion on."
WRONG_LINE = "Wrong results: "
WHOLE_MS_LINE = "Caffe cut each iteration to whole milliseconds."
_MOST_LINES = 100
_MOST_WRAPS_IN_A_SHAPE = 8
_LONGEST_SIZE = 18

_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][+-]?\d{1,3})?"
_TIME = rf"(?P<time>{_NUMBER}) (?P<unit>ms|milli seconds|seconds)\.?"
_SHAPE = r"(?P<sizes>[\d\s]{0,400})\((?P<count>\d{1,20})\)"


class Says(Enum):
    """What a message says, and its pattern. Any space may be missing, since a wrap can take it."""

    CPU = r"Use CPU\.?|Using CPU(?!\x20[a-z])"
    GPU = r"Use GPU with device (?:ID|id)|Using GPU(?!s|\x20[a-z])"
    GPU_NUMBER = r"Using Device_id="
    NET_BEGINS = r"Initializing net from parameters:?"
    NET_ENDS = r"Network initialization done"
    LAYER = r"Creating Layer"
    TOP = rf"Top shape:{_SHAPE}"
    LOSS = r"with loss weight"
    BENCHMARK_BEGINS = r"\*{0,3} Benchmark begins \*{0,3}"
    COUNT = r"Testing for (?P<count>\d{1,9}) iterations\.?"
    EARLY_COUNT = r"Testing for (?P<count>\d{1,9}) Iterations\.?"  # net_speed_benchmark starts so
    ITERATION = rf"Iteration: (?P<index>\d{{1,9}}) forward(?P<both>-backward)? time: (?:{_TIME})?"
    TABLE_BEGINS = r"Average time per layer:?"
    FORWARD = rf"(?:Average )?Forward pass: (?:{_TIME})?"
    BACKWARD = rf"(?:Average )?Backward pass: (?:{_TIME})?"
    BOTH = rf"Average Forward-Backward: (?:{_TIME})?"
    TOTAL = rf"Total Time: (?:{_TIME})?"
    BENCHMARK_ENDS = r"\*{0,3} Benchmark ends \*{0,3}"
    TRAINING = r"Starting Optimization|Learning Rate Policy:"
    FAILURE = r"Check failed|\*\*\* Check failure|\*\*\* Aborted at"

    INTEL_FORWARD = rf"###\d{{1,9}}:{_TIME}"
    NVIDIA_WARMUP = r"Average Initialization Forward/Backward pass:"  # wrapped, it can mislead
    NVIDIA_TYPE = r"Creating layer '.{0,2000}?' of type '(?P<type>\w{1,200})'"
    NVIDIA_PRECISION = r"Layer's types are Ftype:(?P<forward>[A-Z\d]{1,9}) Btype:"
    NVIDIA_LAYER = r"Created Layer(?P<name>.{0,2000}?)\(\d{1,9}\)"
    NVIDIA_TOP = rf"(?P<phase>TRAIN|TEST)? Top shape for layer \d{{1,9}} '.{{0,2000}}?'{_SHAPE}"

    OUR_ENGINE = (
        ENGINE_LINE + r"(?P<conv>\S{1,200}?) (?P<precision>[ft][pf]\d\d|int8|mixed|unknown)"
    )
    OUR_GRADIENTS = GRADIENTS_LINE + "(?P<gradients>all|parameters|none|unknown)"
    OUR_SKIPPED = SKIPPED_LINE.rstrip()
    OUR_TYPE = TYPE_LINE.rstrip()
    OUR_WORK = (
        WORK_LINE + r"parameters=(?P<parameters>\d{1,20}) gradients=(?P<gradients>[a-z,]{1,20}) "
        r"window=(?P<geometry>[^;]{0,400});"
    )
    OUR_WHOLE_MS = WHOLE_MS_LINE
    OUR_BATCH = BATCH_LINE + r"(?P<size>\d{1,18}|unknown) axis=(?P<axis>\d{1,2}|none);"
    OUR_FUSION = FUSED_LINE
    OUR_WRONG = (
        WRONG_LINE + r"layer=(?P<layer>[^=]*?) engine=(?P<engine>[^=]*?) array=(?P<array>[^=]*?) "
        rf"error=(?P<error>{_NUMBER}|not_finite) tolerance=(?P<tolerance>{_NUMBER});"
    )

    # These two follow a layer's name. All those above start a line.
    ROW = rf"(?<!force_)(?P<direction>forward|backward): (?:{_TIME})?"
    NEED = r"(?:(?P<needs>needs)|does not need) backward computation\.?"
    OTHER = ""


def _spaces_optional(pattern: str) -> str:
    return pattern.replace(" ", " {0,40}")


def _any_of(kinds: Iterable[Says]) -> re.Pattern[str]:
    """A pattern whose `lastgroup` names the kind."""
    unnamed = {kind.name: re.sub(r"\(\?P<\w+>", "(?:", kind.value) for kind in kinds}
    choices = "|".join(f"(?P<{name}>{pattern})" for name, pattern in unnamed.items())
    return re.compile(_spaces_optional(choices))


_PATTERNS = {kind: re.compile(_spaces_optional(kind.value)) for kind in Says}
_AFTER_A_NAME = _any_of([Says.ROW, Says.NEED])
_AT_LINE_START = _any_of(kind for kind in Says if kind not in (Says.ROW, Says.NEED, Says.OTHER))
_OPEN_ENDED = (Says.GPU, Says.GPU_NUMBER, Says.LAYER, Says.OUR_SKIPPED, Says.OUR_TYPE)


@dataclass(frozen=True)
class Message:
    says: Says
    values: dict[str, str | None]
    # The text of which only a reader can tell how much belongs, or where it had spaces: what
    # precedes a row, what follows an open-ended message, a shape's sizes, or all of an OTHER.
    lines: list[str]
    process: str | None
    follows_header: bool = False  # so nothing foreign comes first in `lines`

    def __getitem__(self, name: str) -> str:
        return self.values.get(name) or ""


def messages_of(entry: Entry) -> Iterator[Message]:
    joined = Joined(entry.lines)
    found = list(_line_starts(joined))
    gap_ends = [match.start() for _, match in found] + [len(joined.text)]
    yield from _messages_between(entry, joined, 0, gap_ends[0])
    for (says, match), gap_end in zip(found, gap_ends[1:], strict=True):
        lines = []
        if says in _OPEN_ENDED:
            lines = joined.lines(match.end(), gap_end)
            if joined.is_break(match.end()):
                lines.insert(0, "")
        elif "sizes" in match.re.groupindex:
            lines = joined.lines(*match.span("sizes"))
        follows_header = entry.has_header and not match.start()
        yield Message(says, match.groupdict(), lines, entry.process, follows_header)
        yield from _messages_between(entry, joined, match.end(), gap_end)


def _line_starts(joined: Joined) -> Iterator[tuple[Says, re.Match[str]]]:
    end = 0
    for start in joined.breaks[:-1]:
        if start >= end and (found := _AT_LINE_START.match(joined.text, start)):
            end = found.end()
            yield _identified(found)


def _messages_between(entry: Entry, joined: Joined, start: int, end: int) -> Iterator[Message]:
    if start == end:
        return
    for found in _AFTER_A_NAME.finditer(joined.text, start, end):
        says, match = _identified(found)
        lines = joined.lines(start, match.start())
        yield Message(says, match.groupdict(), lines, entry.process, entry.has_header and not start)
        start = match.end()
    if start < end:
        yield Message(Says.OTHER, {}, joined.lines(start, end), entry.process)


def _identified(found: re.Match[str]) -> tuple[Says, re.Match[str]]:
    says = Says[found.lastgroup or ""]
    return says, _PATTERNS[says].match(found.string, *found.span()) or found


def key_of(name: str) -> str:
    """What identifies a layer, even if a wrap has taken a space from its name."""
    return name.replace(" ", "")


def beginnings(lines: list[str]) -> list[str]:
    """The first line, the first two joined, and so on."""
    return [text.strip() for text in accumulate(lines[:_MOST_LINES])]


def longest_beginning(lines: list[str], pattern: str) -> str:
    """The most lines that match together, or else the first that has any text."""
    texts = list(filter(None, beginnings(lines))) or [""]
    return next((text for text in reversed(texts) if re.fullmatch(pattern, text)), texts[0])


def name_after(lines: list[str], known: Container[str]) -> str:
    """The layer's name with which these lines begin."""
    for text in reversed(beginnings(lines)):
        if key_of(text) in known:
            return text
    return longest_beginning(lines, r"\S+")


def name_before(message: Message, known: Container[str]) -> str:
    """The layer's name with which a message's lines end."""
    if message.follows_header:
        return "".join(message.lines).strip()
    lines = message.lines[-_MOST_LINES:]
    texts = ["".join(lines[first:]).strip() for first in range(len(lines))]
    last_word = texts[-1].rpartition(" ")[2]
    for text in [*texts, last_word]:
        if key_of(text) in known:
            return text
    return next((text for text in texts if " " not in text), texts[-1])


def shape_of(message: Message) -> list[int] | None:
    """Caffe prints the sizes' product too, which tells the wraps that took a space."""
    first, *rest = message.lines
    if len(rest) > _MOST_WRAPS_IN_A_SHAPE:
        return None
    for joints in product((" ", ""), repeat=len(rest)):
        text = first + "".join(joint + line for joint, line in zip(joints, rest, strict=True))
        if any(len(size) > _LONGEST_SIZE for size in text.split()):
            continue
        shape = [int(size) for size in text.split()]
        if math.prod(shape) == int(message["count"]):
            return shape
    return None


def milliseconds(message: Message | None) -> float | None:
    """None unless the message has a time that a result can hold."""
    if message is None or not message["time"]:
        return None
    value = float(message["time"])
    if message["unit"] == "seconds":
        value *= 1000
    return value if value == 0 or 1e9 * SMALLEST < value < LARGEST / 1e9 else None
