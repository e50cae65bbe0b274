"""Times a module in PyTorch. Hooks find the rows, and are there only while they do."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from layertime.errors import InputError, LayertimeError, OutOfMemoryError, RunError
from layertime.graph.plan import Plan, Step
from layertime.layers.base import Arrays
from layertime.options.records import DeviceOptions
from layertime.readers.onnx.naming import UniqueNames
from layertime.readers.pytorch.example import tensors_in
from layertime.results.result import OWN_WORK
from layertime.runtimes.base import Row, RowTimes, Runner
from layertime.runtimes.operations import Translation
from layertime.runtimes.torch_operators import TranslatedModule

Call = tuple[str, int]  # a module's path, and how often it had been called before
PYTHON = "Python"  # the row of what happens between the layers


@dataclass
class Subject:
    """A module that is on its device already, and how to call it."""

    lend: Callable[[], contextlib.AbstractContextManager[nn.Module]]
    call: Callable[[nn.Module, Sequence[Tensor]], object]
    inputs: list[Tensor]
    paths: dict[Step, str]  # of the part that computes each
    is_users: bool


def device_for(options: DeviceOptions) -> torch.device:
    if options.gpu is None:
        return torch.device("cpu")
    if options.gpu >= torch.cuda.device_count():
        remedy = "Install a build of PyTorch for CUDA, or leave -gpu out."
        raise RunError(f"This PyTorch finds no GPU {options.gpu}.", remedy=remedy)
    return torch.device("cuda", options.gpu)


@contextlib.contextmanager
def _settings(device: torch.device, threads: int, precision: str) -> Iterator[None]:
    """They are the whole process's, so they are put back."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        if device.type == "cuda":
            cudnn: Any = torch.backends.cudnn
            mode = "tf32" if precision == "tf32" else "ieee"
            products = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
            wanted = [(cudnn, "benchmark", True), *((p, "fp32_precision", mode) for p in products)]
            for owner, name, value in wanted:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


def translated_subject(translation: Translation, options: DeviceOptions) -> Subject:
    device = device_for(options)
    dtype = {"fp16": torch.half, "fp64": torch.double}.get(options.precision, torch.float)
    module = TranslatedModule(translation).to(device, dtype)
    paths = {step: f"layers.{index}" for index, step in enumerate(module.steps)}
    paths |= {step: paths[into] for step, into in translation.absorbed.items()}
    wanted = {
        translation.names[edge]
        for step in translation.net.plan.steps
        for edge, is_wanted in zip(step.bottoms, step.wanted.bottoms, strict=False)
        if is_wanted
    }
    inputs = [
        torch.from_numpy(values).to(device, dtype).requires_grad_(name in wanted)
        for name, values in translation.inputs.items()
    ]

    @contextlib.contextmanager
    def lend() -> Iterator[nn.Module]:
        with torch.random.fork_rng(devices=[] if options.gpu is None else [options.gpu]):
            yield module

    return Subject(lend, lambda net, tensors: net(*tensors), inputs, paths, is_users=False)


class TorchRunner(Runner):
    version = str(torch.__version__)

    def __init__(self, subject: Subject, plan: Plan, options: DeviceOptions, threads: int) -> None:
        self._subject, self._plan, self._options, self._threads = subject, plan, options, threads
        self._device, self._trains = device_for(options), plan.options.backward != "none"
        self._gradients: dict[tuple[int, torch.Size], Tensor] = {}
        self._rows: dict[Call, Row] = {}
        self._names, self._between = UniqueNames(), Row(PYTHON, OWN_WORK)
        for name in (PYTHON, *(step.name for step in plan.steps)):
            self._names.take(name)

    @contextlib.contextmanager
    def _running(self) -> Iterator[tuple[nn.Module, list[Tensor]]]:
        try:
            with (
                _settings(self._device, self._threads, self._options.precision),
                self._subject.lend() as module,
                torch.cuda.device(self._device.index if self._device.type == "cuda" else -1),
                torch.inference_mode(not self._trains),
            ):
                module.zero_grad()  # or backward would pay for adding to the last gradients
                # Copies, since a module may write over its input.
                yield (
                    module,
                    [
                        x.detach().clone().requires_grad_(x.requires_grad and self._trains)
                        for x in self._subject.inputs
                    ],
                )
        except (LayertimeError, MemoryError):
            raise
        except torch.OutOfMemoryError:
            raise OutOfMemoryError("PyTorch ran out of memory.", remedy="Lower -batch.") from None
        except Exception as error:  # the module's own code may raise anything
            cause = f"PyTorch cannot run the model: {type(error).__name__}: {error}"
            raise InputError(cause, remedy="Check that it runs on such an input.") from error

    def _now(self) -> float:
        """Once the card has done all that is queued."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return perf_counter()

    def _backward(self, returned: object) -> Callable[[], None]:
        """From random gradients, the same in every iteration."""
        outputs = [y for y in tensors_in(returned, set()) if self._trains and y.requires_grad]
        for key, y in enumerate(outputs):
            if (key, y.shape) not in self._gradients:
                self._gradients[key, y.shape] = torch.empty_like(y).uniform_(
                    -1, 1, generator=torch.Generator(y.device)
                )
        gradients = [self._gradients[key, y.shape] for key, y in enumerate(outputs)]
        return partial(torch.autograd.backward, outputs, gradients) if outputs else lambda: None

    def run(self) -> tuple[float, float]:
        with self._running() as (module, inputs):
            start = self._now()
            returned = self._subject.call(module, inputs)
            forward_s = self._now() - start
            backward = self._backward(returned)
            start = self._now()
            backward()
            return forward_s, self._now() - start

    def profile(self) -> RowTimes:
        with self._running() as (module, inputs), contextlib.ExitStack() as hooks:
            biller = _Biller(self._device, hooks)
            parts = dict(module.named_modules(remove_duplicate=False))
            for path, part in module.named_modules():
                hooks.enter_context(
                    part.register_forward_pre_hook(
                        partial(biller.enter, path), with_kwargs=True, prepend=True
                    )
                )
                hooks.enter_context(part.register_forward_hook(biller.leave))
            backward = self._backward(self._subject.call(module, inputs))
            forward_s, calls = biller.seconds(), biller.calls.copy()  # a checkpoint calls again
            backward()
            backward_s = biller.seconds()
        times, steps = RowTimes(), self._steps_of(parts, calls)
        for by_row, by_call in ((times.forward, forward_s), (times.backward, backward_s)):
            for call, seconds in by_call.items():
                if call not in self._rows:
                    self._rows[call] = self._row(
                        call, calls[call[0]], parts[call[0]], steps[call[0]]
                    )
                by_row[self._rows[call].name] += seconds
        return times

    def _steps_of(self, parts: dict[str, nn.Module], calls: Counter[str]) -> dict[str, list[Step]]:
        """A part may have two names. One that is never called is computed by its parent."""
        called = {id(parts[path]): path for path in ("", *calls)}
        found = defaultdict(list)
        for step, path in self._subject.paths.items():
            while path and id(parts.get(path)) not in called:
                path = path.rpartition(".")[0]
            found[called[id(parts[path])]].append(step)
        return found

    def _row(self, call: Call, calls: int, part: nn.Module, steps: list[Step]) -> Row:
        path, turn = call
        if steps and turn < calls and len(steps) % calls == 0:  # each call has its own layers
            share = len(steps) // calls
            steps = steps[turn * share : (turn + 1) * share]
        elif turn:
            return self._rows[path, 0]
        if not self._subject.is_users or (type(part) is nn.Sequential and not steps):
            return Row.of(steps) if steps else self._between
        if len(steps) == 1:
            return replace(Row.of(steps), module=path)
        # It goes by the module's name, which its first layer may have already.
        name = path or self._plan.name
        name = name if any(step.name == name for step in steps) else self._names.take(name)
        return Row(name, Row.of(steps).type if steps else type(part).__name__, steps, path)

    def rows(self) -> list[Row]:
        """A layer for which PyTorch makes no call, such as a Split, has a row with no time."""
        ran = list(dict.fromkeys(self._rows.values()))
        places = {step: place for place, step in enumerate(self._plan.steps)}
        billed = {step for row in ran for step in row.steps}
        order = {Row.of([step]): place for step, place in places.items() if step not in billed}
        place = 0
        for row in ran:
            place = places[row.steps[0]] if row.steps else place
            order[row] = len(places) if row is self._between else place
        return sorted(order, key=order.__getitem__)

    def outputs(self) -> Arrays:
        with self._running() as (module, inputs):
            module.eval()  # in a translation, that only turns Dropout off
            returned: Any = self._subject.call(module, inputs)
            module.train()
            return [y.detach().cpu().numpy() for y in returned]


class _Biller:
    """Bills each stretch of time to one call of a module, and leaves its own work out.

    In forward that is the innermost module. In backward it is the one that made the node of
    autograd's graph which is running.
    """

    def __init__(self, device: torch.device, hooks: contextlib.ExitStack) -> None:
        self._on_card, self._hooks = device.type == "cuda", hooks
        self.calls: Counter[str] = Counter()
        self._stack: list[Call] = []
        self._claimed: set[Any] = set()
        self._marks: list[tuple[Any, Call | None]] = []  # a moment, and who pays from then on

    def enter(self, path: str, _: nn.Module, positional: Any, keywords: Any) -> None:
        self._mark(None)
        self._claim((positional, keywords))  # what its caller has computed for it
        self._stack.append((path, self.calls[path]))
        self.calls[path] += 1
        self._mark(self._stack[-1])

    def leave(self, _: nn.Module, __: Any, returned: object) -> None:
        self._mark(None)
        self._claim(returned)
        self._stack.pop()
        self._mark(self._stack[-1] if self._stack else None)

    def _claim(self, values: object) -> None:
        waiting = [tensor.grad_fn for tensor in tensors_in(values, set())] if self._stack else []
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._claimed:
                self._claimed.add(node)
                self._hooks.enter_context(
                    node.register_prehook(partial(self._mark, self._stack[-1]))
                )
                waiting += [earlier for earlier, _ in node.next_functions]

    def _mark(self, payer: Call | None, *_: object) -> None:
        moment: Any = perf_counter()
        if self._on_card:  # waiting for the card at every layer would make it wait for Python
            moment = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            moment.record()
        self._marks.append((moment, payer))

    def seconds(self) -> dict[Call, float]:
        """Since it was last asked."""
        self._mark(None)
        marks, self._marks = self._marks, []
        if self._on_card:
            marks[-1][0].synchronize()
        bill: dict[Call, float] = defaultdict(float)
        for (start, payer), (stop, _) in pairwise(marks):
            if payer:
                bill[payer] += start.elapsed_time(stop) / 1e3 if self._on_card else stop - start
        return bill
