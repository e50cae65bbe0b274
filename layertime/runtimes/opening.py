"""Gives a runtime the user's own file or module where that is what was asked for.

Anything else is translated from the plan with layertime's weights, and its outputs are checked.
"""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from layertime.backends.device import DTYPES, Device
from layertime.binding.bound import BoundNet
from layertime.binding.filling import Stream, fill
from layertime.errors import RunError
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.layers.base import Array
from layertime.options.engines import ONNX_RUNTIME, PYTORCH
from layertime.options.records import DeviceOptions
from layertime.runtimes.base import Runner
from layertime.runtimes.translation import translate
from layertime.spec.netspec import HELPER_TYPES
from layertime.verify.values import check_translation

if TYPE_CHECKING:
    from layertime.readers.onnx.reader import OnnxReader
    from layertime.readers.pytorch.reader import ModuleReader

_PACKAGES = {ONNX_RUNTIME: ("onnxruntime", "onnx"), PYTORCH: ("torch",)}


@dataclass(frozen=True)
class Opening:
    """Each runtime is imported only once it is asked for."""

    options: DeviceOptions
    cpu: Device  # layertime's own, which draws the inputs and knows how many threads to use

    def require_runtime(self) -> None:
        runtime = self.options.runtime
        if missing := [name for name in _PACKAGES[runtime] if not importlib.util.find_spec(name)]:
            raise RunError(
                f"-runtime {runtime} needs the {runtime} extra.",
                remedy=f'Install it: pip install ".[{runtime}]" in layertime\'s checkout, or pip '
                f"install {' '.join(missing)}.",
            )

    def is_native(self, plan: Plan) -> bool:
        """Whether the runtime can take the model as the user gave it."""
        spec = plan.spec
        if not (spec and spec.source) or plan.options.width != 1:
            return False
        precision = "fp32" if self.options.precision == "tf32" else self.options.precision
        if precision != spec.precision_under(self.options) or not all(
            w.is_own for w in spec.weights
        ):
            return False
        if plan.origin.is_module:
            return True
        shapes, declared = _input_shapes(plan), cast("OnnxReader", spec.source).model.inputs
        return self.options.runtime == ONNX_RUNTIME and all(
            size == length or not isinstance(size, int) or size == 0
            for name, each in declared.items()
            for size, length in zip(each.dims or (), shapes[name], strict=False)
        )

    def native(self, plan: Plan) -> tuple[Runner, Plan]:
        """Also the plan that its rows are of."""
        assert plan.spec
        source: Any = plan.spec.source
        if self.options.runtime == PYTORCH:
            return self._module(source, plan), plan
        from layertime.runtimes.onnx_graphs import own_graph
        from layertime.runtimes.onnx_runtime import OnnxRunner

        inputs = self.drawn_inputs(plan)
        if plan.origin.is_module:
            from layertime.runtimes.exporting import exported

            source, inputs = exported(source, _input_shapes(plan))
            options = replace(
                plan.options, batch=None, shape={}, skip_unsupported=True, only_describes=True
            )
            of_the_file = make_plan(source.spec_for(options), options)
            plan = replace(of_the_file, batching=plan.batching, origin=plan.origin)
        graph = own_graph(source.model, plan, inputs)
        return OnnxRunner(graph, plan, self.options, self.cpu.threads, {}), plan

    def drawn_inputs(self, plan: Plan) -> dict[str, Array]:
        inputs = {}
        for index, (edge, values) in enumerate(plan.inputs.items()):
            inputs[edge.name] = np.empty(edge.shape, np.float32)
            fill(self.cpu, inputs[edge.name], values, (plan.options.seed, Stream.INPUTS, index))
        return inputs

    def _module(self, reader: ModuleReader, plan: Plan) -> Runner:
        from layertime.runtimes.pytorch import Subject, TorchRunner, device_for

        device, example, phase = device_for(self.options), reader.example, plan.options.phase

        def prepare(module: Any) -> None:
            if phase != reader.phase:
                module.train(phase == "TRAIN")
            module.to(device)

        inputs = [
            tensor.to(device).requires_grad_(name in example.with_gradient)
            for name, tensor in zip(
                example.shapes, example.values(_input_shapes(plan)), strict=True
            )
        ]
        paths = {step: step.module for step in plan.steps if step.type not in HELPER_TYPES}
        subject = Subject(reader.snapshot.lender(prepare), example.call, inputs, paths, True)
        return TorchRunner(subject, plan, self.options, self.cpu.threads)

    def translated(self, net: BoundNet) -> Runner:
        options, plan, dtype = self.options, net.plan, DTYPES[self.options.precision]
        translation = translate(net, options.runtime)
        runner: Runner
        if options.runtime == PYTORCH:
            from layertime.runtimes.pytorch import TorchRunner, translated_subject

            runner = TorchRunner(
                translated_subject(translation, options), plan, options, self.cpu.threads
            )
        else:
            from layertime.runtimes.onnx_graphs import translated_graph
            from layertime.runtimes.onnx_runtime import OnnxRunner

            graph = translated_graph(translation, dtype)
            runner = OnnxRunner(graph, plan, options, self.cpu.threads, translation.absorbed)
        try:
            check_translation(net, runner.outputs(), options)
        except BaseException:
            runner.close()
            raise
        return runner


def _input_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    return {edge.name: edge.shape for edge in plan.steps[0].tops}
