"""Sorts a log's messages into runs, and a run's set-up into nets and their echoed prototxt."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from layertime.errors import InputError
from layertime.readers.prototxt.parser import Field, parse
from layertime.saved.caffe_log.messages import Message, Says, beginnings, shape_of
from layertime.saved.caffe_log.transport import Joined

_STARTS = (Says.CPU, Says.GPU, Says.EARLY_COUNT, Says.OUR_ENGINE)
_SET_UP = (
    Says.NET_BEGINS,
    Says.NVIDIA_TYPE,
    Says.NVIDIA_PRECISION,
    Says.LAYER,
    Says.NVIDIA_LAYER,
    Says.OUR_TYPE,
    Says.OUR_WORK,
    Says.TOP,
    Says.NVIDIA_TOP,
    Says.LOSS,
    Says.NEED,
    Says.NET_ENDS,
)
# The order in which a run says things. To go back in it is to start another run.
_STEPS = (
    (Says.EARLY_COUNT,),
    (Says.CPU, Says.GPU),
    (Says.OUR_ENGINE,),
    _SET_UP,
    (Says.BENCHMARK_BEGINS,),
    (Says.COUNT,),
    (Says.ITERATION,),
    (Says.TABLE_BEGINS,),
    (Says.ROW,),
    (Says.FORWARD,),
    (Says.BACKWARD,),
    (Says.BOTH,),
    (Says.TOTAL,),
    (Says.BENCHMARK_ENDS, Says.FAILURE),
)
_STEP = {says: step for step, kinds in enumerate(_STEPS) for says in kinds}
_REPEATED = (*_SET_UP, Says.ITERATION, Says.ROW, Says.FAILURE)
# Protobuf prints one of these on each line.
_FIELD = re.compile(
    r"""\ * ( \} | [a-z_]\w{0,80} \ * (?: \{ | : \ * (?:
        "(?:[^"\\]|\\.){0,2000}" | true | false | -?inf | nan | [A-Z][A-Z\d_]{0,80}
      | -?\d{1,30} (?:\.\d{0,30})? (?:e[+-]?\d{1,3})?
    )))""",
    re.VERBOSE | re.ASCII,
)
_LAYER_OPENS = re.compile(r"layers? *\{")


@dataclass
class CreatedLayer:
    name_lines: list[str]
    type: str = ""
    precision: str = ""
    tops: list[list[int] | None] = field(default_factory=list)
    ours: dict[Says, Message] = field(default_factory=dict)


@dataclass
class LoggedNet:
    """What `Net::Init` printed."""

    is_announced: bool = False  # so `echo` starts at the net's first field
    echo: list[list[str]] = field(default_factory=list)  # the lines of each stretch of other text
    layers: list[CreatedLayer] = field(default_factory=list)
    ownerless_tops: list[list[int] | None] = field(default_factory=list)  # no layer came before
    needs: list[Message] = field(default_factory=list)
    phase: str = ""
    has_loss: bool = False
    is_nvidia: bool = False
    upcoming: CreatedLayer = field(default_factory=lambda: CreatedLayer([]))

    def read(self, message: Message) -> None:
        says = message.says
        if says is Says.NVIDIA_TYPE:  # NVCaffe describes a layer before it creates it
            self.upcoming.type = message["type"]
        elif says is Says.NVIDIA_PRECISION:
            self.upcoming.precision = message["forward"]
        elif says in (Says.LAYER, Says.NVIDIA_LAYER):
            self.is_nvidia = says is Says.NVIDIA_LAYER
            self.upcoming.name_lines = message.lines or [message["name"]]
            self.layers.append(self.upcoming)
            self.upcoming = CreatedLayer([])
        elif says is Says.LOSS:
            self.has_loss = True
        elif says is Says.NEED:
            self.needs.append(message)
        elif says in (Says.TOP, Says.NVIDIA_TOP):
            tops = self.layers[-1].tops if self.layers else self.ownerless_tops
            tops.append(shape_of(message))
            self.phase = message["phase"] or self.phase
        elif self.layers:
            self.layers[-1].ours[says] = message

    def possible_names(self) -> list[str]:
        return [name for layer in self.layers for name in beginnings(layer.name_lines)]


@dataclass
class Run:
    process: str | None = None
    step: int = -1
    has_headers: bool = False
    said: dict[Says, list[Message]] = field(default_factory=dict)
    # A recurrent or Python layer sets up a net of its own, in the middle of the outer one's lines.
    nets: list[LoggedNet] = field(default_factory=list)
    open_nets: list[LoggedNet] = field(default_factory=list)

    def every(self, says: Says) -> list[Message]:
        return self.said.get(says, [])

    def last(self, *kinds: Says) -> Message | None:
        return next((self.said[says][-1] for says in kinds if says in self.said), None)

    @property
    def is_empty(self) -> bool:
        """A stray line or two, such as one that a mail quotes, make no run."""
        has_net = any(net.is_announced or net.layers for net in self.nets)
        return not (has_net or self.last(Says.ROW, Says.ITERATION, Says.FAILURE, Says.COUNT))

    def is_over_at(self, message: Message) -> bool:
        says = message.says
        if says not in _STEP:
            return False
        if says is Says.ROW and message["direction"] == "backward":
            return self.step > _STEP[Says.FORWARD]  # in 2014 they followed the forward total
        if says is Says.ITERATION and self.step == _STEP[says]:
            return int(message["index"]) <= int(self.said[says][-1]["index"])
        return _STEP[says] < self.step or (_STEP[says] == self.step and says not in _REPEATED)

    def read(self, message: Message) -> None:
        says = message.says
        self.has_headers |= message.follows_header
        self.step = max(self.step, _STEP.get(says, -1))
        if says is Says.NET_BEGINS:
            self._open(LoggedNet(is_announced=True))
        elif says is Says.NET_ENDS:
            del self.open_nets[-1:]
        elif says in _SET_UP:
            self._net().read(message)
        elif says is not Says.OTHER:
            self.said.setdefault(says, []).append(message)
        elif self.step <= _STEP[Says.LAYER] and not self._net().layers:
            self._net().echo.append(message.lines)

    def _net(self) -> LoggedNet:
        if not self.open_nets:
            self._open(LoggedNet())
        return self.open_nets[-1]

    def _open(self, net: LoggedNet) -> None:
        self.nets.append(net)
        self.open_nets.append(net)


def runs_of(messages: Sequence[Message]) -> list[Run]:
    """In the order in which they start. Processes that ran at once are told apart by their ids."""
    last_heard = {message.process: index for index, message in enumerate(messages)}
    run = Run()
    runs = [run]
    by_process: dict[str | None, Run] = {}
    upcoming = _next_with_a_header(messages)
    for index, message in enumerate(messages):
        run = by_process.get(message.process, run)
        if _is_prose(message, run) or _is_stray(message, run, upcoming[index]):
            continue
        has_fallen_silent = last_heard.get(run.process, index) < index
        if _is_another_process(message, run, has_fallen_silent) or run.is_over_at(message):
            run = Run()
            runs.append(run)
        if message.process and not run.process and message.says in _STEP:
            run.process = message.process
            by_process[run.process] = run
        run.read(message)
    return [run for run in runs if not run.is_empty]


def _next_with_a_header(messages: Sequence[Message]) -> list[Message | None]:
    """For each message, the next step that its process logs through glog."""
    latest: dict[str | None, Message] = {}
    upcoming = []
    for message in reversed(messages):
        upcoming.append(latest.get(message.process))
        if message.follows_header and message.says in _STEP:
            latest[message.process] = message
    return upcoming[::-1]


def _is_stray(message: Message, run: Run, upcoming: Message | None) -> bool:
    """Another program's line: it has no header, and is out of order between two that have."""
    if message.follows_header or message.says not in _STEP or not run.has_headers:
        return False
    if upcoming is None or run.is_over_at(upcoming):
        return False
    with_it = Run(step=_STEP[message.says], said={message.says: [message]})
    return run.is_over_at(message) or with_it.is_over_at(upcoming)


def _is_prose(message: Message, run: Run) -> bool:
    """Outside a table, `forward:` with no time after it is no row."""
    in_table = _STEP[Says.BENCHMARK_BEGINS] <= run.step <= _STEP[Says.FORWARD]
    return message.says is Says.ROW and not message["time"] and not in_table


def _is_another_process(message: Message, run: Run, has_fallen_silent: bool) -> bool:
    """glog gives a thread's id, so a new one alone does not prove a new process."""
    if not message.process or not run.process or message.process == run.process:
        return False
    return message.says in _STARTS or (has_fallen_silent and message.says in _STEP)


@dataclass
class EchoedLayer:
    text: str
    fields: list[Field]

    @property
    def name(self) -> str:
        return value_of(self.fields, "name")


@dataclass
class Echo:
    is_whole: bool = False  # if so, what it does not set has its default
    head: str = ""  # all but the layers
    fields: list[Field] = field(default_factory=list)  # those of `head`
    layers: list[EchoedLayer] = field(default_factory=list)


def read_echo(net: LoggedNet) -> Echo:
    echo = Echo()
    head: list[str] = []
    for block in _blocks([text for lines in net.echo for text in _fields(Joined(lines))]):
        text = "\n".join(block) + "\n"
        if block == ["}"]:  # the log starts inside a block, so what came before was not the net's
            if not net.is_announced:
                head, echo.fields = [], []
            continue
        try:
            [parsed] = parse(text, "log")
        except InputError:
            continue
        if _LAYER_OPENS.match(text) and isinstance(parsed.value, list):
            echo.layers.append(EchoedLayer(text, parsed.value))
        elif not echo.layers or net.is_announced:
            head.append(text)
            echo.fields.append(parsed)
    echo.head = "".join(head)
    echo.is_whole = bool(echo.layers) and (net.is_announced or bool(value_of(echo.fields, "name")))
    return echo


def _fields(joined: Joined) -> Iterator[str]:
    """Each field, however it was wrapped. Lines that are part of none are another program's."""
    end = 0
    for start in joined.breaks[:-1]:
        if start < end:
            continue
        while found := _field_at(joined, start):
            yield found[1]
            start = end = found.end()


def _field_at(joined: Joined, start: int) -> re.Match[str] | None:
    found = _FIELD.match(joined.text, start)
    if found and joined.line_start(found.end()) <= start and joined.text[found.end()] == " ":
        return found  # a log that has lost its newlines
    while found and not joined.is_break(found.end()):
        # Its value has run on into a line that does not continue it.
        found = _FIELD.match(joined.text, start, joined.line_start(found.end()))
    return found


def _blocks(fields: list[str]) -> Iterator[list[str]]:
    """The outermost fields, each with all that is inside it. A lost brace costs only its layer."""
    block: list[str] = []
    depth = 0
    for text in fields:
        if _LAYER_OPENS.fullmatch(text):
            block, depth = [], 0
        block.append(text)
        if text.endswith("{"):
            depth += 1
        elif text == "}":
            depth -= 1
        if depth <= 0:
            yield block
            block, depth = [], 0


def values_of(fields: list[Field], *path: str) -> list[str]:
    """Every value at a path such as `state`, `phase`."""
    found = []
    for name, value, _ in fields:
        if name == path[0] and isinstance(value, list):
            found += values_of(value, *path[1:]) if path[1:] else []
        elif name == path[0] and not isinstance(value, list) and not path[1:]:
            found.append(value.text)
    return found


def value_of(fields: list[Field], *path: str) -> str:
    return next(iter(values_of(fields, *path)), "")
