"""LSTM, GRU and RNN as ONNX and PyTorch define them. Caffe's are in `recurrent.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import compress
from typing import Any, ClassVar, NamedTuple

from layertime.layers.activation import sigmoid, softplus
from layertime.layers.base import Array, Arrays, Param, Shape, Strict, Tensors, Values, weights
from layertime.layers.work import DATA_GRADIENT, FORWARD, WEIGHT_GRADIENT, Gemm, Wanted


class Gate(NamedTuple):
    """An activation. Its slope may use its input x or its output y."""

    value: Callable[..., Array]
    slope: Callable[..., Array]
    defaults: tuple[float | None, ...] = ()  # of alpha, if it takes that, and of beta


GATES = {
    "SIGMOID": Gate(sigmoid, lambda xp, x, y: y * (1 - y)),
    "TANH": Gate(lambda xp, x: xp.tanh(x), lambda xp, x, y: 1 - y * y),
    "RELU": Gate(lambda xp, x: xp.maximum(x, 0), lambda xp, x, y: x > 0),
    "SOFTPLUS": Gate(softplus, lambda xp, x, y: sigmoid(xp, x)),
    "SOFTSIGN": Gate(lambda xp, x: x / (1 + abs(x)), lambda xp, x, y: (1 - abs(y)) ** 2),
    "AFFINE": Gate(lambda xp, x, a, b: a * x + b, lambda xp, x, y, a, b: a, (None, None)),
    "THRESHOLDEDRELU": Gate(lambda xp, x, a: x * (x > a), lambda xp, x, y, a: x > a, (None,)),
    "LEAKYRELU": Gate(
        lambda xp, x, a: xp.where(x > 0, x, a * x),
        lambda xp, x, y, a: xp.where(x > 0, 1, a).astype(x.dtype),
        (0.01,),
    ),
    "SCALEDTANH": Gate(
        lambda xp, x, a, b: a * xp.tanh(b * x),
        lambda xp, x, y, a, b: a * b * (1 - xp.tanh(b * x) ** 2),
        (None, None),
    ),
    "HARDSIGMOID": Gate(
        lambda xp, x, a, b: xp.clip(a * x + b, 0, 1),
        lambda xp, x, y, a, b: ((y > 0) & (y < 1)).astype(x.dtype) * a,
        (0.2, 0.5),
    ),
    "ELU": Gate(
        lambda xp, x, a: xp.maximum(x, 0) + a * xp.expm1(xp.minimum(x, 0)),
        lambda xp, x, y, a: xp.where(x > 0, xp.ones_like(y), y + a),
        (1.0,),
    ),
}
SETTINGS = """num_output:uint input:SequenceInput* direction:Direction batch_first:bool
    bias_term:bool=true activation:GateFunction* alpha:float* beta:float* clip:float"""
Operands = dict[str, Array]  # by the names of the enum SequenceInput, and X
# From the gradients of a step's new states, that of its drive and then those of its old states.
StepBack = Callable[..., Arrays]
Backs = list[tuple[int, StepBack]]  # each step that was taken, and its way back


class Direction:
    """One run along the sequence: its share of the weights, and what their gradients need."""

    def __init__(self, layer: SequenceModel, xp: Any, operands: Operands, way: int) -> None:
        self.xp, self.clip, self.blocks = xp, layer.config["clip"], layer.blocks()
        self.w, self.r = operands["WEIGHTS"][way], operands["RECURRENCE"][way]
        biases, peepholes = operands.get("BIAS"), operands.get("PEEPHOLES")
        self.biases = None if biases is None else biases[way].reshape(2, -1)  # of W, and of R
        self.peepholes = None if peepholes is None else peepholes[way].reshape(3, -1)
        self.gates = layer.gates[way * len(layer.usual_gates) :]
        # Backward collects these: by block, what it multiplied and the product's gradient.
        self.fed: dict[int, list[tuple[Array, Array]]] = {}
        self.dpeepholes: Array = 0

    def gate(self, number: int, x: Array, clips: bool = True) -> tuple[Array, Callable[..., Array]]:
        """The activation's output, and what turns its gradient into that of x."""
        (gate, settings), limit = self.gates[number], self.clip if clips else None
        held = x if limit is None else self.xp.clip(x, -limit, limit)
        y = gate.value(self.xp, held, *settings)

        def back(dy: Array) -> Array:
            dx = dy * gate.slope(self.xp, held, y, *settings)
            return dx if limit is None else dx * (held == x)

        return y, back

    def recur(self, h: Array, block: int = 0) -> Array:
        rows = self.blocks[block]
        product = h @ self.r[rows].T
        return product if self.biases is None else product + self.biases[1, rows]

    def recur_back(self, h: Array, dproduct: Array, block: int = 0) -> Array:
        """The gradient of h. That of the weights is one product for all the steps, made later."""
        self.fed.setdefault(block, []).append((h, dproduct))
        return dproduct @ self.r[self.blocks[block]]


class SequenceModel(Strict):
    """X is steps × N × inputs. The tops are every step's output, and the states after the last.

    `input` says what the bottoms after X are. Weights that are not among them are parameters.
    """

    bottom_count = (1, 8)
    top_count = (1, 2)
    reads_bottoms = True
    functions = ("tanh",)
    traits = ("sequential",)
    parts: ClassVar[int]  # of a step's drive, each as wide as a state
    usual_gates: ClassVar[tuple[str, ...]]
    states: ClassVar[tuple[str, ...]] = ("HIDDEN",)

    def setup(self) -> list[Shape]:
        if len(self.bottoms[0]) != 3:
            raise self.error(f"{self.describe(0)} must have three axes: steps, N and inputs.")
        self.is_batch_first = self.config["batch_first"]
        self.steps, self.batch, self.depth = self._swapped(self.bottoms[0])
        self.width = self.positive("num_output")
        ways = {"FORWARD": [False], "REVERSE": [True], "BIDIRECTIONAL": [False, True]}
        self.reversed = ways[self.config["direction"]]
        self.gates = self._read_gates()
        count, rows = len(self.reversed), self.parts * self.width
        state = self._swapped((count, self.batch, self.width))
        params = {
            "WEIGHTS": weights((count, rows, self.depth), 2 * self.depth),
            "RECURRENCE": weights((count, rows, self.width), 2 * self.width),
        }
        if self.config["bias_term"]:
            params["BIAS"] = Param((count, 2 * rows))
        if "CELL" in self.states and self.config["peepholes"]:
            params["PEEPHOLES"] = Param((count, 3 * self.width))
        shapes = {name: param.shape for name, param in params.items()}
        shapes |= {"LENGTHS": (self.batch,), **dict.fromkeys(self.states, state)}
        given = self.config["input"]
        self._check_count("bottom", len(self.bottoms), 1 + len(given), 1 + len(given))
        for bottom, name in enumerate(given, 1):
            if name not in shapes:
                raise self.bad_setting(f"it cannot take {name}, or takes it twice.", "input")
            self.require_shape(bottom, shapes.pop(name))
            params.pop(name, None)
        self.params, self.roles = list(params.values()), ["X", *given, *params]
        self.places_named = self.steps if "LENGTHS" in given else 0
        self.saved_elements = 4 * count * self.steps * self.batch * (rows + self.width)
        return self._name_axes(state)

    def _swapped(self, shape: Shape) -> Shape:
        return (shape[1], shape[0], *shape[2:]) if self.is_batch_first else shape

    def _name_axes(self, state: Shape) -> list[Shape]:
        """Gives the tops' shapes."""
        y, streams, every = (self.steps, len(self.reversed), self.batch, self.width), ".n.", "..n."
        if self.is_batch_first:
            y, streams, every = (self.batch, *y[:2], self.width), "n..", "n..."
        names = {"LENGTHS": "n", **dict.fromkeys(("X", *self.states), streams)}
        pairs = zip(self.roles, self.bottoms, strict=False)
        self.axis_names = [names.get(role, "." * len(shape)) for role, shape in pairs]
        self.axis_names += [every, *[streams] * (len(self.spec.tops) - 1)]
        return [y, *[state] * (len(self.spec.tops) - 1)]

    def _read_gates(self) -> list[tuple[Gate, list[float | None]]]:
        """Those that take an alpha or a beta use up the listed ones in turn."""
        usual = self.usual_gates * len(self.reversed)
        names = self.config["activation"] or usual
        if len(names) != len(usual):
            raise self.bad_setting(f"it needs {len(usual)} activations.", "activation")
        listed, gates = [iter(self.config["alpha"]), iter(self.config["beta"])], []
        for name in names:
            numbers = list(map(next, listed, GATES[name].defaults))
            if None in numbers:
                raise self.bad_setting(f"{name} lacks its alpha or beta.", "activation")
            gates.append((GATES[name], numbers))
        return gates

    def blocks(self) -> list[slice]:
        """The rows of the recurrence's weights that each of a step's products takes."""
        return [slice(0, self.parts * self.width)]

    def cell(self, run: Direction, drive: Array, states: Arrays) -> tuple[Arrays, StepBack]:
        """One step's new states. `drive` is the input's part, W x + b."""
        raise NotImplementedError

    def passes_gradient(self, bottom: int) -> bool:
        return self.roles[bottom] != "LENGTHS"

    def accepts(self, bottom: int) -> Values | None:
        return None if self.passes_gradient(bottom) else Values(1, self.steps + 1, whole=True)

    def weight_uses(self) -> list[int]:
        return [self.steps * self.batch for param in self.params if len(param.shape) == 3]

    def _gemms(self, purpose: str, of_input: bool, of_state: bool) -> list[Gemm]:
        matrices = [("input", self.parts * self.width, self.depth, 1)] * of_input
        for name, rows in zip(("state", "reset state"), self.blocks() * of_state, strict=False):
            matrices.append((name, rows.stop - rows.start, self.width, self.steps))
        gemms, ways, vectors = [], len(self.reversed), self.steps * self.batch
        for name, outputs, depth, turns in matrices:
            sizes = {
                FORWARD: (outputs, vectors // turns, depth, ways * turns),
                DATA_GRADIENT: (depth, vectors // turns, outputs, ways * turns),
                WEIGHT_GRADIENT: (outputs, depth, vectors, ways),
            }
            gemms.append(Gemm(f"{purpose}, {name}", *sizes[purpose]))
        return gemms

    def forward_gemms(self) -> list[Gemm]:
        return self._gemms(FORWARD, True, True)

    def backward_gemms(self, wanted: Wanted) -> list[Gemm]:
        """The gradient flows back through the state even if no bottom wants one."""
        wants = set(compress(self.roles, wanted.bottoms + wanted.params))
        learning = self._gemms(WEIGHT_GRADIENT, "WEIGHTS" in wants, "RECURRENCE" in wants)
        return learning + self._gemms(DATA_GRADIENT, "X" in wants, True)

    def values_read_backward(self, wanted: Wanted) -> int:
        wants = set(compress(self.roles, wanted.bottoms + wanted.params))
        needs = {"X": "WEIGHTS" in wants, "WEIGHTS": "X" in wants, "BIAS": False}
        shapes = [*self.bottoms, *(param.shape for param in self.params)]
        read = compress(shapes, (needs.get(role, True) for role in self.roles))
        return sum(map(math.prod, [*self.tops, self.tops[0], *read]))  # also forward's states

    def _steps_first(self, array: Array) -> Array:
        """Also for states, whose first axis then counts directions. It undoes itself."""
        return array.swapaxes(0, 1) if self.is_batch_first else array

    def _operands(self, t: Tensors) -> tuple[Operands, Array, Array]:
        """Also X as one matrix, and whether each sequence has each step, unless all have all."""
        operands = dict(zip(self.roles, (*t.bottoms, *t.params), strict=True))
        x = t.xp.ascontiguousarray(self._steps_first(t.x)).reshape(-1, self.depth)
        if "LENGTHS" not in operands:
            return operands, x, None
        return operands, x, t.xp.arange(self.steps)[:, None, None] < operands["LENGTHS"][:, None]

    def forward(self, t: Tensors) -> Arrays:
        xp, (operands, x, lasts) = t.xp, self._operands(t)
        zeros = xp.zeros((len(self.reversed), self.batch, self.width), x.dtype)
        firsts = [self._steps_first(operands[s]) if s in operands else zeros for s in self.states]
        y = xp.empty((self.steps, *zeros.shape), x.dtype)
        finals, t.saved["runs"] = xp.empty((len(firsts), *zeros.shape), x.dtype), []
        for way, is_reversed in enumerate(self.reversed):
            run = Direction(self, xp, operands, way)
            drives = (x @ run.w.T).reshape(self.steps, self.batch, -1)
            if run.biases is not None:
                drives += run.biases[0]
            states: Arrays = [first[way] for first in firsts]
            backs = []  # not kept in `run`, which they refer to: a cycle would outlive the net
            for step in range(self.steps)[:: -1 if is_reversed else 1]:
                new, back = self.cell(run, drives[step], states)
                states = new if lasts is None else _either(xp, lasts[step], new, states)
                y[step, way] = states[0]
                backs.append((step, back))
            finals[:, way] = xp.stack(states)
            t.saved["runs"].append((run, backs))
        if lasts is not None:  # as in ONNX Runtime, an empty sequence ends with zeros
            y, finals = y * lasts[:, None], finals * lasts[0]
        return [xp.moveaxis(y, 2, 0) if self.is_batch_first else y, *map(self._steps_first, finals)]

    def backward(self, t: Tensors) -> Arrays:
        xp, (_, x, lasts) = t.xp, self._operands(t)
        diffs = zip(self.roles, (*t.bottom_diffs, *t.param_diffs), strict=True)
        wants = {role for role, diff in diffs if diff is not None}
        dy = xp.moveaxis(t.dy, 0, 2) if self.is_batch_first else t.dy
        dfinals = [self._steps_first(diff) for diff in t.top_diffs[1:]]
        dfinals += [xp.zeros_like(dy[0])] * (len(self.states) - len(dfinals))
        if lasts is not None:
            dy, dfinals = dy * lasts[:, None], [diff * lasts[0] for diff in dfinals]
        by_way = []
        for way, (run, backs) in enumerate(t.saved["runs"]):
            dstates = [diff[way] for diff in dfinals]
            ddrives, dfirsts = self._through_time(run, backs, dy[:, way], dstates, lasts)
            found = self._weight_gradients(run, x, ddrives, wants)
            by_way.append(found | dict(zip(self.states, dfirsts, strict=True)))
        gradients = {}
        for role in wants:
            each = [found[role] for found in by_way]
            whole = sum(each) if role == "X" else xp.stack(each)
            gradients[role] = self._steps_first(whole) if role in ("X", *self.states) else whole
        return [gradients.get(role) for role in self.roles]

    def _through_time(
        self, run: Direction, backs: Backs, dy: Array, dstates: Arrays, lasts: Array
    ) -> tuple[Array, Arrays]:
        """The gradients of all the drives, as one matrix, and of the first states."""
        ddrives = run.xp.empty((self.steps, self.batch, len(run.w)), dy.dtype)
        for step, back in reversed(backs):
            dnew = [dstates[0] + dy[step], *dstates[1:]]
            dtaken = dnew if lasts is None else [diff * lasts[step] for diff in dnew]
            ddrives[step], *dold = back(*dtaken)
            dstates = dold if lasts is None else _either(run.xp, lasts[step], dold, dnew)
        return ddrives.reshape(-1, len(run.w)), dstates

    def _weight_gradients(
        self, run: Direction, x: Array, ddrives: Array, wants: set[str]
    ) -> Operands:
        """And this direction's part of X's."""
        join, found = run.xp.concatenate, {"PEEPHOLES": run.dpeepholes}
        blocks = [list(map(join, zip(*run.fed[block], strict=True))) for block in sorted(run.fed)]
        run.fed, run.dpeepholes = {}, 0  # backward may run again
        if "X" in wants:
            found["X"] = (ddrives @ run.w).reshape(self.steps, self.batch, -1)
        if "WEIGHTS" in wants:
            found["WEIGHTS"] = ddrives.T @ x
        if "RECURRENCE" in wants:
            found["RECURRENCE"] = join([dproducts.T @ fed for fed, dproducts in blocks])
        if "BIAS" in wants:
            found["BIAS"] = join([ddrives.sum(0), *(dproducts.sum(0) for _, dproducts in blocks)])
        return found

    def temporary_elements(self) -> int:
        return super().temporary_elements() + self.saved_elements + 2 * self.values_read()


def _either(xp: Any, condition: Array, chosen: Arrays, others: Arrays) -> Arrays:
    return [xp.where(condition, *pair) for pair in zip(chosen, others, strict=True)]


class SequenceRNN(SequenceModel):
    types = ("SequenceRNN",)
    block = "sequence_rnn_param"
    settings = SETTINGS
    parts, usual_gates = 1, ("TANH",)

    def cell(self, run: Direction, drive: Array, states: Arrays) -> tuple[Arrays, StepBack]:
        [h] = states
        new_h, gate_back = run.gate(0, drive + run.recur(h))

        def back(dh: Array) -> Arrays:
            ddrive = gate_back(dh)
            return ddrive, run.recur_back(h, ddrive)

        return [new_h], back


class GRU(SequenceModel):
    types = ("GRU",)
    block = "gru_param"
    settings = f"{SETTINGS} linear_before_reset:bool"
    parts, usual_gates = 3, ("SIGMOID", "TANH")

    def blocks(self) -> list[slice]:
        """If the reset comes before the product, that part must wait for the gates."""
        if self.config["linear_before_reset"]:
            return super().blocks()
        return [slice(0, 2 * self.width), slice(2 * self.width, 3 * self.width)]

    def cell(self, run: Direction, drive: Array, states: Arrays) -> tuple[Arrays, StepBack]:
        [h], xp, cut, waits = states, run.xp, 2 * self.width, len(run.blocks) > 1
        product = run.recur(h)
        gates, gates_back = run.gate(0, drive[:, :cut] + product[:, :cut])
        keep, reset = xp.split(gates, 2, axis=1)
        past = h if waits else product[:, cut:]
        recalled = reset * past
        from_past = run.recur(recalled, 1) if waits else recalled
        news, news_back = run.gate(1, drive[:, cut:] + from_past)

        def back(dh: Array) -> Arrays:
            dnews = news_back(dh * (1 - keep))
            drecalled = run.recur_back(recalled, dnews, 1) if waits else dnews
            dgates = gates_back(xp.concatenate([dh * (h - news), drecalled * past], 1))
            if waits:
                dold = run.recur_back(h, dgates) + drecalled * reset
            else:
                dold = run.recur_back(h, xp.concatenate([dgates, drecalled * reset], 1))
            return xp.concatenate([dgates, dnews], 1), dold + dh * keep

        return [news + keep * (h - news)], back


class SequenceLSTM(SequenceModel):
    types = ("SequenceLSTM",)
    block = "sequence_lstm_param"
    settings = f"{SETTINGS} peepholes:bool input_forget:bool"
    top_count = (1, 3)
    parts, usual_gates, states = 4, ("SIGMOID", "TANH", "TANH"), ("HIDDEN", "CELL")

    def cell(self, run: Direction, drive: Array, states: Arrays) -> tuple[Arrays, StepBack]:
        (h, c), xp, peep, is_coupled = states, run.xp, run.peepholes, self.config["input_forget"]
        write, show, keep, news = xp.split(drive + run.recur(h), 4, axis=1)
        if peep is not None:
            write, keep = write + peep[0] * c, keep + peep[2] * c
        (write, write_back), (news, news_back) = run.gate(0, write), run.gate(1, news)
        keep, keep_back = (1 - write, xp.zeros_like) if is_coupled else run.gate(0, keep)
        new_c = keep * c + write * news
        show, show_back = run.gate(0, show if peep is None else show + peep[1] * new_c)
        squashed, squash_back = run.gate(2, new_c, clips=False)

        def back(dh: Array, dc: Array) -> Arrays:
            dshow = show_back(dh * squashed)
            dc = dc + squash_back(dh * show)
            if peep is not None:
                dc = dc + dshow * peep[1]
            dwrite, dkeep = write_back(dc * (news - c if is_coupled else news)), keep_back(dc * c)
            ddrive, dc = xp.concatenate([dwrite, dshow, dkeep, news_back(dc * write)], 1), dc * keep
            if peep is not None:
                dc = dc + dwrite * peep[0] + dkeep * peep[2]
                run.dpeepholes += xp.stack([dwrite * c, dshow * new_c, dkeep * c]).sum(1)
            return ddrive, run.recur_back(h, ddrive), dc

        return [show * squashed, new_c], back
