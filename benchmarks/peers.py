"""Bare loops around PyTorch and ONNX Runtime at their best, on `-runtime`'s translation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from layertime.graph.plan import Plan
from layertime.graph.planner import isolate
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.runtimes.translation import translate


def onnxruntime_step(plan: Plan, threads: int) -> Callable[[], None]:
    from layertime.runtimes.onnx_graphs import translated_graph

    graph = translated_graph(translate(set_up(plan, DeviceOptions()), "onnxruntime"), np.float32)
    return session_step(graph, threads)


def session_step(graph: Any, threads: int) -> Callable[[], None]:
    """With every optimisation, and with threads that spin between runs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    model, inputs = graph.model.SerializeToString(), graph.inputs
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def pytorch_step(
    plan: Plan, ways: set[str], options: DeviceOptions, only_convolutions: bool = False
) -> Callable[[], None]:
    """Forward, then any gradients from random ones on the outputs."""
    import torch

    from layertime.runtimes.pytorch import translated_subject

    torch.backends.cudnn.benchmark = True
    in_tf32 = options.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = in_tf32
    layout = torch.channels_last if "channels_last" in ways else torch.contiguous_format
    trains = plan.options.backward != "none"

    def laid_out(x: torch.Tensor) -> torch.Tensor:
        image = x.detach().contiguous(memory_format=layout) if x.ndim == 4 else x
        return image.requires_grad_(x.requires_grad)

    parts = [isolate(plan, step) for step in plan.steps if step.type == "Convolution"]
    nets = []
    for part in parts if only_convolutions else [plan]:
        subject = translated_subject(translate(set_up(part, DeviceOptions()), "pytorch"), options)
        with subject.lend() as net:
            net.to(memory_format=layout)
        inputs = list(map(laid_out, subject.inputs))
        with torch.no_grad():
            gradients = list(map(torch.randn_like, net(*inputs)))
        nets.append((torch.compile(net) if "compiled" in ways else net, inputs, gradients))

    def step() -> None:
        for net, inputs, gradients in nets:
            net.zero_grad()
            for x in inputs:
                x.grad = None  # or PyTorch would pay for adding to it
            with torch.inference_mode(not trains):
                outputs = net(*inputs)
            if trains:
                torch.autograd.backward(outputs, gradients)

    if options.gpu is None:
        return step
    launch = _captured(step).replay if "graph" in ways else step

    def step_and_wait() -> None:
        launch()
        torch.cuda.synchronize()

    step_and_wait.arrays = step  # a graph does not keep its weights and inputs alive
    return step_and_wait


def _captured(step: Callable[[], None]) -> Any:
    """cuDNN's search must be over by then, and PyTorch wants that done on a side stream."""
    import torch

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph
