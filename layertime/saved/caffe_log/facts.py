"""What one run of a log says about its net, device, settings and times. The rest is unknown."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple
from urllib.parse import unquote

from layertime.errors import InputError, Kind
from layertime.graph.plan import Plan
from layertime.layers.base import find_type
from layertime.layers.recurrent import LSTM, RNN
from layertime.options.records import PHASES, UNBATCHED
from layertime.results.result import UNKNOWN, LayerResult, Timing, Totals, WrongLayer
from layertime.saved.caffe_log.messages import (
    Says,
    beginnings,
    key_of,
    longest_beginning,
    milliseconds,
    name_after,
    name_before,
)
from layertime.saved.caffe_log.runs import Echo, LoggedNet, Run, read_echo, value_of, values_of
from layertime.saved.caffe_log.work import Key, keys_of

_PRECISIONS = {"FLOAT": "fp32", "FLOAT16": "fp16", "DOUBLE": "fp64"}
# Intel Caffe and the OpenCL branch choose other number types with these.
_OTHER_NUMBERS = re.compile(r"^(?:quantization_param|\w*data_type)\b", re.MULTILINE)
_RECURRENT = {name.lower() for name in (*LSTM.types, *RNN.types)}


class Stated(NamedTuple):
    """-batch and -batch-axis, for what a log does not show."""

    size: int | None = None
    axis: int | str | None = None


NOTHING_STATED = Stated()


class Facts:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.net, self.echo = _timed_net(run)
        echoed_names = [layer.name for layer in self.echo.layers]
        self.echoed = dict(zip(keys_of(echoed_names), self.echo.layers, strict=True))
        self.rows = rows_of(run, _known_names(self.net, self.echo))
        known = {key_of(name) for name in echoed_names + [row.name for row in self.rows]}
        self.created_names = [name_after(layer.name_lines, known) for layer in self.net.layers]
        self.created = dict(zip(keys_of(self.created_names), self.net.layers, strict=True))
        self.is_forced = value_of(self.echo.fields, "force_backward") == "true"
        self.trains = self.net.has_loss or any(need["needs"] for need in self.net.needs)
        self._needs: dict[str, set[bool]] = {}
        # Without a loss no layer "needs backward", and force_backward acts after these lines.
        if self.trains and not self.is_forced:
            for need in self.net.needs:
                name = key_of(name_before(need, known))
                self._needs.setdefault(name, set()).add(bool(need["needs"]))

    def name(self) -> str:
        return self._our_field(r'name: *"(.*)"') or value_of(self.echo.fields, "name")

    def phase(self) -> str:
        echoed = value_of(self.echo.fields, "state", "phase")
        stated = (self._our_field(".*phase: *(TRAIN|TEST)"), echoed, self.net.phase)
        return next((phase for phase in stated if phase in PHASES), UNKNOWN)

    def device(self) -> str:
        gpu = self.run.last(Says.GPU_NUMBER, Says.GPU)
        if gpu is None:
            return "cpu" if self.run.last(Says.CPU) else UNKNOWN
        number = longest_beginning(gpu.lines, r"\d{1,2}")
        return f"gpu {number}" if number.isdigit() else "gpu"

    def engine(self) -> str:
        ours = self.run.last(Says.OUR_ENGINE)
        return ours["conv"] if ours else "caffe"

    def precision(self) -> str:
        if ours := self.run.last(Says.OUR_ENGINE):
            return ours["precision"]
        if self.net.is_nvidia:
            return self._nvidia_precision()
        # Every other `caffe time` makes a Net<float>, unless the net itself asks otherwise.
        texts = [self.echo.head, *(layer.text for layer in self.echo.layers)]
        is_float = self.echo.is_whole and not any(map(_OTHER_NUMBERS.search, texts))
        return "fp32" if is_float else UNKNOWN

    def gradients(self) -> str:
        """Those that backward computed, if it ran."""
        if ours := self.run.last(Says.OUR_GRADIENTS):
            return ours["gradients"]
        if self.trains or self.is_forced:
            return "all"
        # Only the echo would show force_backward, and any layer's lines might show a loss.
        saw_every_layer = all(
            key in self.created and self.created[key].tops for key in self._keys()
        )
        said_none_needs = len(self.net.needs) >= len(self.rows)
        return (
            "parameters" if self.echo.is_whole and (saw_every_layer or said_none_needs) else UNKNOWN
        )

    def skipped(self) -> list[str]:
        ours = self.run.last(Says.OUR_SKIPPED)
        names = longest_beginning(ours.lines, r"(?:[^ ]|(?<=,) )+") if ours else ""
        return [name.strip() for name in names.split(",") if name]

    def wrong_layers(self) -> list[WrongLayer]:
        return [
            WrongLayer(
                layer=unquote(line["layer"]),
                engine=unquote(line["engine"]),
                array=unquote(line["array"]),
                error=_finite(line["error"]),
                tolerance=_finite(line["tolerance"]) or 0.0,
            )
            for line in self.run.every(Says.OUR_WRONG)
        ]

    def input_shape(self) -> list[int] | None:
        """That of the net's first input, if the log reaches back that far."""
        fields = self.echo.fields
        sizes = values_of(fields, "input_dim")[:4] or values_of(fields, "input_shape", "dim")
        if sizes and all(size.isdigit() and 0 < int(size) < 1e18 for size in sizes):
            return list(map(int, sizes))
        has_start = self.net.is_announced or all(key in self.created for key in self._keys()[:1])
        return self.first_shape() if has_start and self.net.layers else None

    def first_shape(self) -> list[int] | None:
        shapes = [layer.tops[0] for layer in self.net.layers if layer.tops]
        shapes += self.net.ownerless_tops
        return next((shape for shape in shapes if shape and shape[0]), None)

    def layer(self, key: Key, name: str, forward: Timing, backward: Timing | None) -> LayerResult:
        created, echoed = self.created.get(key), self.echoed.get(key)
        layer = LayerResult(name=name, type="", forward=forward, backward=backward)
        if echoed:
            layer.name = max(name, echoed.name, key=len)  # a wrap may have taken a space
            layer.type = _modern_type(value_of(echoed.fields, "type"))
        if created:
            layer.type = layer.type or created.type
            layer.shape = created.tops[0] if created.tops else None
            if kind := created.ours.get(Says.OUR_TYPE):
                layer.type = longest_beginning(kind.lines, r"[\w+]+")
                if 0 < layer.type.count("+") == layer.name.count("+"):
                    layer.members = layer.name.split("+")
            if work := created.ours.get(Says.OUR_WORK):
                layer.parameters = int(work["parameters"])
                layer.geometry = re.sub(r"(?<=\d)x(?=\d)", "×", work["geometry"]).replace("_", " ")
                if work["gradients"] != UNKNOWN:
                    layer.gradients = re.findall("data|parameters", work["gradients"])
        if not layer.type and name.endswith("_split"):
            layer.type = "Split"
        if backward and len(needs := self._needs.get(key[0], set())) == 1:
            [layer.needs_backward] = needs
        return layer

    def _keys(self) -> list[Key]:
        return keys_of([row.name for row in self.rows])

    def _our_field(self, pattern: str) -> str:
        """Our own logs have two fields in place of the echo, with no escapes in the name."""
        if not self.run.last(Says.OUR_ENGINE):
            return ""
        texts = (text for lines in self.net.echo for text in beginnings(lines))
        return next((found[1] for text in texts if (found := re.fullmatch(pattern, text))), "")

    def _nvidia_precision(self) -> str:
        """That of the layers with weights, since inputs and losses often stay in fp32."""
        stated = [layer for layer in self.net.layers if layer.precision]
        weighted = [layer for layer in stated if layer.type in ("Convolution", "InnerProduct")]
        used = {layer.precision for layer in weighted or stated}
        if len(used) > 1:
            return "mixed"
        default = value_of(self.echo.fields, "default_forward_type")
        return _PRECISIONS.get(used.pop() if used else default, UNKNOWN)


def _finite(written: str) -> float | None:
    return float(written) if written != "not_finite" and math.isfinite(float(written)) else None


def _modern_type(written: str) -> str:
    found = find_type(written)
    return found[0] if found else written


def _known_names(net: LoggedNet, echo: Echo) -> set[str]:
    return {key_of(name) for name in net.possible_names() + [layer.name for layer in echo.layers]}


def _timed_net(run: Run) -> tuple[LoggedNet, Echo]:
    """Of the nets that a run set up, the one whose layers its table names."""
    nets = [(net, read_echo(net)) for net in run.nets]
    names = [_known_names(net, echo) for net, echo in nets]
    rows = Counter(key_of(row.name) for row in rows_of(run, set().union(*names)))
    best: tuple[LoggedNet, Echo] = (LoggedNet(), Echo())
    best_score = (0, False)
    for (net, echo), known in zip(nets, names, strict=True):
        shared = sum(rows[name] for name in known)
        if rows and known and not shared:
            continue
        score = (shared, bool(net.is_announced or net.layers or net.needs))
        if score >= best_score:
            best, best_score = (net, echo), score
    return best


def batch_of(facts: Facts, plan: Plan | None, stated: Stated) -> tuple[int | None, int | None]:
    """Its size and its axis. `plan` is the echoed net's, if layertime could run that.

    A later layer's first axis is only a hint: it may count regions, crops or time steps.
    """
    shape = facts.input_shape()
    if stated.axis == UNBATCHED:
        return 1, None
    if shape and isinstance(stated.axis, int):
        if stated.axis >= len(shape):
            cause = f"has an input without an axis {stated.axis}."
            raise InputError(cause, remedy="Count -batch-axis from 0.", kind=Kind.MISSING_SHAPE)
        return shape[stated.axis], stated.axis
    if ours := facts.run.last(Says.OUR_BATCH):
        size, axis = (int(ours[key]) if ours[key].isdigit() else None for key in ("size", "axis"))
        return size or stated.size, axis
    if shape and plan:
        return plan.batch or stated.size, plan.batching.axis
    if shape:
        return (stated.size, None) if _may_be_a_sequence(facts, shape) else (shape[0], 0)
    if stated.size:
        return stated.size, 0
    first = facts.first_shape()
    hint = f" The first shape in it suggests {first[0]}." if first else ""
    raise InputError(
        "has no `Top shape` line of the net's input, from which its batch could be read.",
        remedy=f"Pass -batch.{hint}",
        kind=Kind.MISSING_SHAPE,
    )


def _may_be_a_sequence(facts: Facts, shape: list[int]) -> bool:
    types = {value_of(layer.fields, "type").lower() for layer in facts.echo.layers}
    return len(shape) < 4 and not types.isdisjoint(_RECURRENT)


@dataclass
class Row:
    """A layer's times as the log gives them; None where one is missing or can't be read."""

    name: str
    forward: float | None = None
    backward: float | None = None


def rows_of(run: Run, known: Container[str]) -> list[Row]:
    messages = run.every(Says.ROW)
    rows: list[Row] = []
    unpaired: list[Row] = []
    awaits_backward = False
    for message in messages:
        name, time = name_before(message, known), milliseconds(message)
        if message["direction"] == "forward":
            rows.append(Row(name, forward=time))
        elif _backward_follows_in_reverse(run):
            unpaired.append(Row(name, backward=time))
        elif awaits_backward and key_of(rows[-1].name) == key_of(name):
            rows[-1].backward = time
            rows[-1].name = max(rows[-1].name, name, key=len)  # a wrap may have taken a space
        else:
            rows.append(Row(name, backward=time))
        awaits_backward = message["direction"] == "forward"
    unpaired.reverse()
    by_key = dict(zip(keys_of([row.name for row in rows]), rows, strict=True))
    for key, row in zip(keys_of([row.name for row in unpaired]), unpaired, strict=True):
        by_key.setdefault(key, row).backward = row.backward
    return list(by_key.values())


def _backward_follows_in_reverse(run: Run) -> bool:
    """Until October 2014 each layer ran all its iterations at once, so none of them is logged."""
    return gives_sums(run) and not run.last(Says.ITERATION)


def gives_sums(run: Run) -> bool:
    """The logs that spell out their unit give sums over all iterations, not means."""
    forward = run.last(Says.FORWARD)
    return forward is not None and forward["unit"] not in ("ms", "")


def is_forward_only(run: Run) -> bool:
    """As under Intel's -forward_only. A log of 2014 that is cut short can look like that."""
    iteration = run.last(Says.ITERATION)
    if run.last(Says.BACKWARD, Says.BOTH) or (iteration and iteration["both"]):
        return False
    if any(row["direction"] == "backward" for row in run.every(Says.ROW)):
        return False
    return bool(run.last(Says.TOTAL)) or not gives_sums(run)


def iteration_count(run: Run) -> int | None:
    if stated := run.last(Says.COUNT, Says.EARLY_COUNT):
        return int(stated["count"]) or None
    if iteration := run.last(Says.ITERATION):
        return int(iteration["index"]) or None
    total, mean = milliseconds(run.last(Says.TOTAL)), milliseconds(run.last(Says.BOTH))
    if total and mean and 1 <= total / mean < 1e9:
        return round(total / mean)
    return None


def totals_of(run: Run, forward: float, backward: float | None) -> Totals:
    totals = Totals(forward_samples_ms=[forward])
    if backward is not None:
        totals.backward_samples_ms = [backward]
    samples = _times(run, Says.ITERATION)
    if backward is None:  # Intel Caffe also logs each forward pass, to the microsecond
        samples = _times(run, Says.INTEL_FORWARD) or samples
    if run.last(Says.OUR_ENGINE):
        totals.resolution_ms = 1.0 if run.last(Says.OUR_WHOLE_MS) else 0.0
    elif samples and all(sample.is_integer() for sample in samples):
        # Caffe's CPU timer drops the fraction. The passes' exact means give its average back.
        totals.resolution_ms = 1.0
        dropped = forward + (backward or 0) - fmean(samples)
        samples = [sample + min(max(dropped, 0), 1) for sample in samples]
    totals.iteration_samples_ms = samples if any(samples) else []
    return totals


def _times(run: Run, says: Says) -> list[float]:
    return [time for time in map(milliseconds, run.every(says)) if time is not None]
