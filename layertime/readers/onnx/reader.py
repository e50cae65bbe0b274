"""The steps from an ONNX model to a `NetSpec`. They depend on the shapes, so they can be redone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnx import defs

from layertime.errors import InputError, Kind, Problem
from layertime.errors.places import shown_name
from layertime.layers.base import Shape
from layertime.options.records import NetOptions
from layertime.readers.onnx import export, inputs, unsupported
from layertime.readers.onnx.batch_axes import Batcher
from layertime.readers.onnx.drafts import LEFT_OUT, DraftNet
from layertime.readers.onnx.integers import beyond_fp16
from layertime.readers.onnx.lowering import emit, lower
from layertime.readers.onnx.model import EXPORT_AGAIN, parse_model
from layertime.readers.onnx.patterns import restore_layers
from layertime.readers.onnx.rounding import round_as_written
from layertime.readers.onnx.tracing import Tracer
from layertime.spec.batching import Batching
from layertime.spec.build import build_message
from layertime.spec.netspec import INFERENCE_STAGE, NetSpec, Origin, Weights
from layertime.support.gc_pause import collector_paused
from layertime.support.units import listing, shape_text

# How PyTorch's two exporters name the weights into which they have folded a BatchNorm.
_FOLDED_NAME = re.compile(r"onnx::Conv_\d+|.*\.weight_bias")


class OnnxReader:
    tracer = Tracer

    def __init__(self, raw: bytes, name: str, path: Path | None = None) -> None:
        self.model = parse_model(raw, name, path)
        if not self.model.inputs:
            raise self.model.error("the graph has no input, so there is nothing to time.")
        self._unstored = inputs.adopt_weight_inputs(self.model)
        self.origin = Origin(
            stored_precision=export.stored_precision(self.model.graph),
            is_for_inference=not export.is_for_training(self.model.graph),
        )
        self._latest: tuple[NetOptions, NetSpec] | None = None

    @property
    def data_files(self) -> list[str]:
        return [str(file) for file in self.model.tensors.files.values() if file]

    def spec_for(self, options: NetOptions) -> NetSpec:
        if not self._latest or self._latest[0] != options:
            self._latest = options, self._read(options)
        return self._latest[1]

    @collector_paused()
    def _read(self, options: NetOptions) -> NetSpec:
        model = self.model
        net, batching = Batcher(model, options, partial(self._trace, options=options)).draft()
        notes = self._notes(net, batching, options) + unsupported.stand_in(net, model.place)
        lower(net)
        layers, stored, sources = emit(net, self.origin)
        is_inference = (options.phase, options.backward) == ("TEST", "none")
        mode = {"state": {"phase": "TEST", "stage": INFERENCE_STAGE}} if is_inference else {}
        fields = build_message("net", {"name": model.name, **mode, "layer": layers}, model.place)
        if model.tensors.absent or self._unstored:  # the few that remain would not suit the others
            # Masks and indices stay, since other values might not be valid.
            fixed = {layer["name"] for layer in layers if layer["type"] == "Constant"}
            stored = {n: data for n, data in stored.items() if n in fixed and data[0] is not None}
        weights = (Weights(model.place.file, stored, is_own=True),) if stored else ()
        warnings = self._warnings(net.dropped)
        origin = replace(self.origin, beyond_fp16=beyond_fp16(net))
        return NetSpec(
            model.name, fields, warnings, tuple(notes), weights, self, batching, origin, sources
        )

    def _trace(self, shapes: Mapping[str, Shape], options: NetOptions) -> DraftNet:
        tracer = self.tracer(self.model, shapes, assume=True)
        try:
            net = tracer.trace()
        except InputError as error:
            if not tracer.has_assumed:
                raise self._with_advice(error, shapes) from None
            tracer = self.tracer(self.model, shapes, assume=False)
            net = tracer.trace()
        unknown = {top.name for d in net.drafts if d.type == LEFT_OUT for top in d.tops}
        for name in sorted(options.shape.keys() - self.model.inputs.keys() - unknown):
            raise inputs.not_an_input(self.model, name)
        if not (options.only_describes and net.drafts):
            unsupported.check_supported(net, self.model, options.skip_unsupported)
        restore_layers(net)
        round_as_written(net)
        unsupported.mark_needed(net)
        return net

    def _with_advice(self, error: InputError, shapes: Mapping[str, Shape]) -> InputError:
        if error.problems[0].kind is not Kind.BAD_SETTING:
            return error
        remedy = EXPORT_AGAIN
        for name, (_, dims) in self.model.inputs.items():
            pairs = list(zip(dims or (), shapes[name], strict=False))
            now = f"This is with {name} as {shape_text(shapes[name])}"
            if any(isinstance(old, int) and old not in (0, new) for old, new in pairs):
                remedy = f"{now}, but the file fixes other sizes: export it again at this size."
                break
            if dims != shapes[name]:
                remedy = f"{now}: try another -shape."
        return InputError(error.problems[0].cause, self.model.place, remedy=remedy)

    def _notes(self, net: DraftNet, batching: Batching, options: NetOptions) -> list[Problem]:
        model, notes = self.model, []
        name = next(iter(batching.axes or model.inputs))
        declared = model.inputs[name]
        is_chosen = options.batch or not options.shape.keys().isdisjoint(model.inputs)
        if declared.dims and inputs.is_dynamic(declared, batching.axis or 0) and not is_chosen:
            notes.append(
                (f"the batch of {name} is dynamic; using 1.", "To change it, pass -batch.")
            )
        if absent := list(map(shown_name, model.tensors.absent)):
            cause = f"its weights are in {listing(absent)}, not found, so synthetic ones are used."
            notes.append((cause, "To time the trained ones, put that beside the model."))
        elif self._unstored:
            cause = f"it lists weights as inputs ({listing(self._unstored, 3)})"
            notes.append((f"{cause}, so all weights are synthetic.", ""))
        if options.phase == "TRAIN" and not self.origin.is_module and (cause := _folding(net)):
            remedy = "Use an export in training mode, or time the PyTorch module itself."
            notes.append((cause, remedy))
        found = [Problem(Kind.NOTE, cause, remedy, model.place) for cause, remedy in notes]
        if export.is_quantized(model.graph):
            cause = (
                "it is quantised, but its integers are held and multiplied as floats, and its "
                "rounding is timed as extra layers. These are not an int8 runtime's times."
            )
            found.append(Problem(Kind.OUR_LIMIT, cause, "", model.place))
        return found

    def _warnings(self, dropped: list[str]) -> tuple[Problem, ...]:
        causes = []
        if (opset := self.model.opsets.get("", 0)) > (known := defs.onnx_opset_version()):
            causes.append(f"its opset {opset} is read as {known}, the installed onnx's newest.")
        if dropped:
            causes.append(f"no layer makes these outputs: {listing(dropped)}.")
        return tuple(Problem(Kind.OUR_LIMIT, cause, "", self.model.place) for cause in causes)


def _folding(net: DraftNet) -> str:
    """What to say if BatchNorm may have been folded away, which leaves a bias."""
    convolutions = [draft for draft in net.drafts if draft.type == "Convolution"]
    biases = [draft.params[1].name for draft in convolutions if len(draft.params) > 1]
    if biases and not any(draft.type == "BatchNorm" for draft in net.drafts):
        found = "it has no BatchNormalization, which exporters often fold into convolutions"
    elif any(map(_FOLDED_NAME.fullmatch, biases)):
        found = "by their names, some convolutions have a BatchNormalization folded into them"
    else:
        return ""
    return f"{found}. If the source trains with it, these times understate training."
