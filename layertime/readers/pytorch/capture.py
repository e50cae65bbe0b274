"""Runs `torch.export` on a module, and has PyTorch write what it finds as an ONNX graph."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

import onnxscript
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree
from torch.utils import checkpoint

from layertime.errors import InputError
from layertime.errors.places import Line
from layertime.layers.base import Shape
from layertime.readers.onnx.captured import SCOPES
from layertime.readers.pytorch import stand_ins
from layertime.readers.pytorch.example import Example, tensors_in

OPSET = 21  # the first in which GroupNormalization is PyTorch's
PREFIX = re.compile(r"\b(captured_module|_orig_mod)\b\.?")  # `_Caller`'s, and torch.compile's
_TOOLS = (*torch.__path__, *onnxscript.__path__, str(Path(__file__).parents[2]))


@dataclass(frozen=True)
class Capture:
    graph: bytes
    parameters: dict[str, tuple[str, bool]]  # by stored tensor: its first name, and if it learns
    backward_refusal: InputError | None  # if the graph is true of forward only


def capture(module: torch.nn.Module, example: Example, shapes: Mapping[str, Shape]) -> Capture:
    """It changes the module, which must be a borrowed one."""
    for part in module.modules():
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.momentum is None:
            part.momentum = 0.1  # a cumulative average costs the same, but reads a count as data
    caller = _Caller(module, example)
    try:
        with silenced(), torch.inference_mode(False), torch.enable_grad():
            program = torch.export.export(caller, example.blanks(shapes), strict=False)
            outputs = range(len(program.graph_signature.user_outputs))
            exported = torch.onnx.export(
                program,
                input_names=list(shapes),
                output_names=[f"output{number or ''}" for number in outputs],
                opset_version=OPSET,
                custom_translation_table=stand_ins.IN_ONNX,
                optimize=False,  # which would fold BatchNorm, and what parameters compute
                verbose=False,
            )
            assert exported
            for node in exported.model.graph:
                _label(node)
            graph = exported.model_proto.SerializeToString()
    except Exception as error:
        raise refusal(error, type(module).__name__) from error
    first_names = {param: name for name, param in module.named_parameters()}
    parameters = {
        name: (first_names[param], param.requires_grad)
        for name, param in caller.named_parameters(remove_duplicate=False)
    }
    return Capture(graph, parameters, caller.watcher.refusal)


class _Caller(torch.nn.Module):
    """Takes and returns nothing but tensors, as a net does."""

    def __init__(self, module: torch.nn.Module, example: Example) -> None:
        super().__init__()
        self.captured_module, self.example, self.watcher = module, example, _Watcher()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with self.watcher:
            returned = self.example.call(self.captured_module, tensors)
        if not (outputs := tuple(tensors_in(returned, set()))):
            raise TypeError("its forward returns no tensor")
        return outputs


class _Watcher(torch.overrides.TorchFunctionMode):
    """Sees every call that the module makes, for what autograd knows and the export forgets.

    Each way of stopping a gradient becomes `detach`, which the graph keeps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.refusal: InputError | None = None
        self._detached: dict[int, torch.Tensor] = {}  # of parameters, by identity

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in (torch.Tensor.detach, torch.detach, torch.Tensor.data.__get__):  # type: ignore[attr-defined]
            return self._detach(args[0])
        if name.startswith("avg_pool") and any([kwargs.get("divisor_override"), *args[6:]]):
            raise NotImplementedError("its exporter would ignore divisor_override")
        if name == "__get__":
            return func(*args, **kwargs)
        leaves = pytree.tree_leaves((args, kwargs))
        if learning := [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]:
            self._check_backward(learning)
            if not torch.is_grad_enabled():
                args, kwargs = pytree.tree_map_only(torch.Tensor, self._detach, (args, kwargs))
        if re.fullmatch(r"[a-z]\w*_|__setitem__", name) and args and id(args[0]) in self._detached:
            self._refuse("it writes into a parameter that learns")
        return stand_ins.IN_PYTORCH.get(func, func)(*args, **kwargs)

    def _detach(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            return tensor
        detached = tensor.detach()
        if isinstance(tensor, torch.nn.Parameter):
            self._detached[id(detached)] = detached
        return detached

    def _check_backward(self, learning: list[torch.Tensor]) -> None:
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
        if checkpoint.__file__ in files:
            self._refuse("it uses checkpointing, whose recomputation would be left out")
        elif torch.autograd.function.__file__ in files and not torch.is_grad_enabled():
            self._refuse("it calls an autograd.Function, whose own backward would be left out")
        elif torch.is_grad_enabled() and torch.nn.Parameter in map(type, learning):
            # The export has put fakes in the place of all that it knows.
            self._refuse("it takes a parameter from elsewhere than a module's attribute")

    def _refuse(self, why: str) -> None:
        if not self.refusal:
            frames = traceback.extract_stack()  # of which those before `capture` are its caller's
            inner = dropwhile(lambda frame: frame.filename != __file__, frames)
            stack = "".join(traceback.format_list(list(inner)))
            remedy = 'Do without that, or time forward only, with backward="none".'
            self.refusal = _at_line(f"its backward cannot be captured: {why}.", remedy, stack)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """The exporters log, warn and print, about a file that nobody will deploy."""
    level, sink = logging.root.manager.disable, io.StringIO()
    with contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        logging.disable()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            logging.disable(level)


def _label(node: Any) -> None:
    """With the module's own paths, and with its line, for a message that names the node."""
    notes = node.metadata_props
    notes[SCOPES] = PREFIX.sub("", notes.get(SCOPES, ""))
    if line := _modules_line(notes.pop("pkg.torch.onnx.stack_trace", "")):
        node.name = f"{node.name} ({line.place})"


def refusal(error: BaseException, name: str) -> InputError:
    stack = "".join(traceback.format_exception(error))
    while error.__cause__ and isinstance(error, torch.onnx.OnnxExporterError):
        error = error.__cause__
        for frame, _ in traceback.walk_tb(error.__traceback__):  # forward has long returned by then
            if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
                stack += node.stack_trace or ""
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(". ")
    reason = PREFIX.sub("", reason)
    remedy = "Check that the module runs on this example, and that torch.export takes it."
    if isinstance(error, GuardOnDataDependentSymNode):
        reason = "its control flow, or a shape, depends on the data"
        remedy = "Time the parts before and after that on their own."
    elif lacking := re.match(r"No ONNX function found for <\w+\(op='([^']+)'", reason):
        reason, remedy = f"layertime has no {lacking[1]}", "Time the module without that."
    return _at_line(f"PyTorch cannot export {name}: {reason}.", remedy, stack)


def _at_line(cause: str, remedy: str, stack: str) -> InputError:
    if not (line := _modules_line(stack)):
        return InputError(cause, remedy=remedy)
    return InputError(cause, line.full_place, remedy=f"{remedy} {line.quoted}")


def _modules_line(stack: str) -> Line | None:
    """The innermost that is not PyTorch's, Python's or ours, in a traceback's text."""
    for file, number in reversed(re.findall(r'File "(.+?)", line (\d+)', stack)):
        path = Path(file)
        is_pythons = path.parent == Path(traceback.__file__).parent
        is_generated = file.startswith(("<eval_with_key>", "<frozen", "<string>"))
        if not (is_pythons or is_generated or any(map(path.is_relative_to, _TOOLS))):
            return Line(file, int(number))
    return None
