"""Makes a `Net` of a PyTorch module. No other part of layertime imports torch."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import io
import warnings
from collections.abc import Iterator
from typing import Any

from layertime.api.net import Net
from layertime.errors import InputError, RunError
from layertime.options.records import TRAIN
from layertime.readers.loading import require_onnx
from layertime.support import arguments

OPSET = 17  # the first with LayerNormalization


def from_torch(module: Any, example_input: Any, phase: int | str = TRAIN, **keywords: Any) -> Net:
    """`example_input` is a tensor, or a tuple of `forward`'s arguments. The keywords are `Net`'s.

    The net has a copy of the module's weights, and the module is left as it was.
    """
    require_onnx("from_torch")
    try:
        import torch
    except ImportError:
        raise RunError("from_torch needs PyTorch.", remedy="Run pip install torch.") from None
    from layertime.readers.onnx.reader import OnnxReader

    if not isinstance(module, torch.nn.Module):
        raise arguments.wrong_type("module", "a torch.nn.Module", module)
    examples = tuple(example_input) if isinstance(example_input, tuple) else (example_input,)
    if not any(isinstance(example, torch.Tensor | list | dict) for example in examples):
        raise arguments.wrong_type("example_input", "a tensor, or a tuple of them", example_input)
    # Exporting runs the module, and an in-place layer would write over the example.
    examples = tuple(x.detach().clone() if isinstance(x, torch.Tensor) else x for x in examples)
    name = type(module).__name__
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise InputError(
            f"{name} has lazy layers without weights yet.", remedy="Run it once first."
        )
    with _borrowed(torch, module), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's, about a file that nobody will deploy
        try:
            raw = _export(torch, module, examples)
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            remedy = "Check that the module runs on this example, and that torch.onnx takes it."
            cause = f"PyTorch cannot export {name}: {reason.rstrip('. ')}."
            raise InputError(cause, remedy=remedy) from error
    return Net(OnnxReader(raw, name, keeps_batch_norm=True), phase, **keywords)


@contextlib.contextmanager
def _borrowed(torch: Any, module: Any) -> Iterator[None]:
    """Evaluation mode, but with Dropout, which it would leave out. All is put back afterwards."""
    parts = list(module.modules())
    modes = [part.training for part in parts]
    buffers = [
        (part, name, buffer, buffer.detach().clone())
        for part in parts
        for name, buffer in part.named_buffers(recurse=False)
    ]
    try:
        for part in parts:
            part.training = isinstance(part, torch.nn.Dropout)
        with torch.random.fork_rng(devices=_gpus_of(module)):
            yield
    finally:
        for part, mode in zip(parts, modes, strict=True):
            part.training = mode
        for part, name, buffer, values in buffers:
            setattr(part, name, buffer)
            if not torch.equal(buffer, values):  # a needless write would spoil a pending backward
                buffer.detach().copy_(values)


def _gpus_of(module: Any) -> list[int]:
    return list({param.device.index for param in module.parameters() if param.is_cuda})


def _export(torch: Any, module: Any, examples: tuple[Any, ...]) -> bytes:
    """The older exporter comes first, because it is quick and needs no further package."""
    try:
        return _trace(torch, module, examples)
    except Exception:
        if importlib.util.find_spec("onnxscript"):
            with contextlib.suppress(Exception):  # the older one's message is the clearer
                return _capture(torch, module, examples)
        raise


def _capture(torch: Any, module: Any, examples: tuple[Any, ...]) -> bytes:
    program = torch.onnx.export(
        module,
        examples,
        input_names=_input_names(torch, examples),
        output_names=["output"],
        optimize=False,  # which would fold BatchNorm away
        dynamo=True,
        verbose=False,
    )
    return bytes(program.model_proto.SerializeToString())


def _trace(torch: Any, module: Any, examples: tuple[Any, ...]) -> bytes:
    file = io.BytesIO()
    has_two_exporters = "dynamo" in inspect.signature(torch.onnx.export).parameters
    torch.onnx.export(
        module,
        examples,
        file,
        input_names=_input_names(torch, examples),
        output_names=["output"],
        opset_version=OPSET,
        do_constant_folding=False,  # so that the weights stay as the module has them
        training=torch.onnx.TrainingMode.PRESERVE,
        **({"dynamo": False} if has_two_exporters else {}),
    )
    return file.getvalue()


def _input_names(torch: Any, examples: tuple[Any, ...]) -> list[str]:
    count = sum(isinstance(example, torch.Tensor) for example in examples)
    return ["input"] if count == 1 else [f"input{number}" for number in range(count)]
