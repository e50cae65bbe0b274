"""The same net in PyTorch, written as a PyTorch user would write it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import nn

from layertime.graph.plan import Edge, Plan, Step


class TorchNet(nn.Module):
    """A BatchNorm and its Scale become one module, and ReLU works in place."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.held, self.program = nn.ModuleList(), []
        self.inputs, self.outputs = (
            [id(e) for e in edges] for edges in (plan.inputs, plan.outputs)
        )
        for before, step in zip(plan.steps, plan.steps[1:], strict=False):
            fused = (before.type, step.type) == ("BatchNorm", "Scale")
            operation = nn.Identity() if fused else _operation(step)
            if isinstance(operation, nn.Module):
                self.held.append(operation)
            self.program.append((operation, [*map(id, step.bottoms)], [*map(id, step.tops)]))

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for operation, bottoms, tops in self.program:
            result = operation(*[values.pop(bottom) for bottom in bottoms])
            for top in tops:
                values[top] = result
        return [values[output] for output in self.outputs]


class Convolutions(nn.Module):
    """A net's convolutions side by side, each with an input of its own."""

    def __init__(self, steps: list[Step]) -> None:
        super().__init__()
        self.held = nn.ModuleList(map(_operation, steps))

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return [convolve(x) for convolve, x in zip(self.held, inputs, strict=True)]


def _operation(step: Step) -> Callable[..., torch.Tensor]:
    layer, bias = step.layer, len(step.layer.params) > 1
    if step.type == "Convolution":
        conv, w = layer.conv, layer.conv.window
        geometry = (w.kernel, w.stride, w.pad, w.dilation, conv.groups)
        return nn.Conv2d(conv.channels, conv.filters, *geometry, bias)
    if step.type == "Pooling":
        pool, w = layer.pool, layer.pool.window
        if pool.method == "AVE" and pool.output_size == (1, 1):
            return nn.AdaptiveAvgPool2d(1)
        kind = nn.MaxPool2d if pool.method == "MAX" else nn.AvgPool2d
        return kind(w.kernel, w.stride, w.pad, ceil_mode=w.round_up)
    makers = {
        "InnerProduct": lambda: nn.Sequential(
            nn.Flatten(), nn.Linear(layer.depth, layer.outputs, bias)
        ),
        "LRN": lambda: nn.LocalResponseNorm(
            layer.size, layer.alpha * layer.size, layer.beta, layer.k
        ),
        "BatchNorm": lambda: nn.BatchNorm2d(layer.channels).train(layer.uses_batch),
        "ReLU": lambda: nn.ReLU(inplace=True),
        "Dropout": lambda: nn.Dropout(layer.ratio),
        "Softmax": lambda: nn.Softmax(layer.axis()),
        "Split": nn.Identity,
        "Concat": lambda: lambda *parts: torch.cat(parts, layer.along),
        "Eltwise": lambda: lambda *terms: reduce(torch.add, terms),
    }
    if step.type not in makers:
        raise SystemExit(f"The PyTorch peer has no {step.type} layer.")
    return makers[step.type]()


def iteration(
    plan: Plan, options: set[str], device: str, precision: str, only_convolutions: bool = False
) -> Callable[[], None]:
    """Forward, then the gradients of all parameters from a random gradient on the outputs."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = {"fp16": torch.half, "fp64": torch.double}.get(precision, torch.float)
    layout = torch.channels_last if "channels_last" in options else torch.contiguous_format
    convolutions = [step for step in plan.steps if step.type == "Convolution"]
    net = Convolutions(convolutions) if only_convolutions else TorchNet(plan)
    net.to(device, dtype, memory_format=layout)
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):  # the default lets deep nets' gradients fade
            nn.init.kaiming_uniform_(module.weight)
    random = partial(torch.randn, device=device, dtype=dtype)

    def image(edge: Edge) -> torch.Tensor:
        return random(edge.shape).contiguous(memory_format=layout)

    if only_convolutions:
        inputs = [image(step.bottoms[0]).requires_grad_(step.wanted.data) for step in convolutions]
        gradients = [image(step.tops[0]) for step in convolutions]
    else:
        inputs = [image(edge) for edge in plan.inputs]
        gradients = [random(edge.shape) for edge in plan.outputs]
    run = torch.compile(net) if "compiled" in options else net

    def step() -> None:
        net.zero_grad(set_to_none=True)
        for x in inputs:
            x.grad = None  # or PyTorch would pay for adding to it
        torch.autograd.backward(run(*inputs), gradients)

    if device == "cpu":
        return step
    launch = _captured(step).replay if "graph" in options else step

    def step_and_wait() -> None:
        launch()
        torch.cuda.synchronize()

    step_and_wait.arrays = step  # a graph does not keep its weights and inputs alive
    return step_and_wait


def _captured(step: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """cuDNN's search must be over by then, and PyTorch wants that done on a side stream."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph
