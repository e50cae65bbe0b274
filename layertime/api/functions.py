"""The commands as Python calls them: a model and keywords become a request for `commands.py`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from layertime.api import commands
from layertime.api.listeners import Listener, run_with_listener
from layertime.api.net import Net
from layertime.api.request import Path, Request, request_from, text_or_file
from layertime.errors import InputError, partial_as
from layertime.options.keywords import takes_keywords
from layertime.readers.pytorch import open_module
from layertime.results.comparison import Comparison
from layertime.results.displayable import Displayable
from layertime.results.explanation import Explanation, Inspection, NetExplanation
from layertime.results.grid import Grid
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.saved import files
from layertime.saved.json_form import Record
from layertime.support import arguments
from layertime.support.files import extension_of

Model = Path | Net | Callable[..., Any]  # the last is a PyTorch module
Saved = Path | Record
_MANY = (list, tuple, set, Iterator)
Shown = TypeVar("Shown", bound=Displayable)


@takes_keywords
def time(model: Model, **flags: Any) -> Result:
    """Time every layer forward and backward, and report images/s.

    `model` is a file, a bundled name, a prototxt's text, a `Net`, or a PyTorch module with its
    `example`. The keywords are the command's flags:

        time("caffenet", batch=16, top=10)
        time(module, example=x, depth=2)
    """
    return _run(commands.time, _request("time", model, flags))


@takes_keywords
def inspect(model: Model, **flags: Any) -> Inspection:
    """Show shapes, parameters, MACs, gradients and memory, without running.

    `model` is a file, a bundled name, a prototxt's text, a `Net`, or a PyTorch module with its
    `example`. The keywords are the command's flags:

        inspect("caffenet", batch=16, inference=True)
    """
    return _run(commands.inspect, _request("inspect", model, flags))


@takes_keywords
def explain(
    model: Model | None = None, layer: str | None = None, **flags: Any
) -> Explanation | NetExplanation:
    """Show why a layer, or a whole net, costs what it does.

    `model` is a file, a bundled name, a prototxt's text, a `Net`, or a PyTorch module with its
    `example`. The keywords are the command's flags:

        explain("caffenet", batch=16)
        explain("caffenet", layer="conv2", conv="dft")
        explain(input=(16, 96, 27, 27), kernel=5, filters=256, pad=2, group=2)
    """
    return _run(commands.explain, _request("explain", model, flags | {"layer": layer}))


@takes_keywords
def sweep(
    model: Model | None = None,
    over: Mapping[str, Iterable[float]] | str | None = None,
    **flags: Any,
) -> Sweep:
    """Time a net, or one convolution, over a range of one setting; find the crossover.

    `model` is a file, a bundled name, a prototxt's text, a `Net`, or a PyTorch module with its
    `example`. `over` varies batch, width, size, threads, kernel or filters. The other keywords are
    the command's flags too, and `conv`, `devices`, `precision`, `layout`, `launch` and `fuse` take
    lists:

        sweep("lenet", over={"batch": [1, 8, 64]}, conv=["im2col", "dft"], iterations=10)
        sweep(input=(16, 64, 28, 28), filters=64, over={"kernel": [1, 3, 5]})
    """
    return _run(commands.sweep, _request("sweep", model, flags | {"over": over}))


@takes_keywords
def compare(*models: Model | Result | Sequence[Model | Result], **flags: Any) -> Comparison:
    """Say which is faster, where, and whether that is real. The first rival is the baseline.

    A model is a file, a bundled name, a prototxt's text, a `Net`, or a PyTorch module with its
    `example`. The keywords are the command's flags. Several models, and the lists in `conv`,
    `devices`, `precision`, `layout`, `launch` and `fuse`, run interleaved; with none of them, the
    device's engines do. Results, and files that end in .json or .log, are compared as they were
    timed.

        compare("caffenet", conv=["im2col", "dft"], batch=16)
        compare("old.onnx", "new.onnx", inference=True)
        compare("old.json", time_net(net))
    """
    listed = (*models, flags.pop("model", None))
    given = [each for model in listed for each in arguments.one_or_more(model)]
    opened = _models(given, flags.pop("example", None))
    request = request_from("compare", flags)
    if not given:
        raise InputError("There is nothing to compare.", remedy="Give a model, or several results.")
    if not any(map(_has_been_timed, given)):
        return _run(commands.compare, request.having(model=opened))
    if not all(map(_has_been_timed, given)):
        raise InputError(
            "Give either models, to run now, or results and files that end in .json or .log.",
            remedy="To set a model against a result, time it first, with layertime.time.",
        )
    saved = [each if isinstance(each, Result) else arguments.path("a file", each) for each in given]
    return _run(commands.compare, replace(request, saved=tuple(saved)))


@takes_keywords
def report(
    file: Saved | Iterable[Saved],
    *more: Saved | Iterable[Saved],
    batch: int | None = None,
    batch_axis: int | str | None = None,
    **flags: Any,
) -> Record | Grid:
    """Open whatever a saved file holds: a run, a comparison, a sweep or an explanation.

    Several files, or a log of `caffe time` that has several runs, give a comparison, or with `by`
    a grid of images/s. A result serves in place of its file. `batch` and `batch_axis` are for a log
    that does not show its own.

        report("run.json", details=True)
        report(Path().glob("*.json"), "k40.log", by=("device", "engine"))
    """
    request = request_from("report", flags | {"batch": batch, "batch_axis": batch_axis})
    given = [x for each in (file, *more) for x in (each if isinstance(each, _MANY) else [each])]
    if not given:
        raise InputError("There is nothing to report.", remedy="Give at least one file.")
    saved = [each if isinstance(each, Record) else arguments.path("file", each) for each in given]
    request = replace(request, saved=tuple(saved))
    return _run(lambda request, _: commands.report(request)[0], request)


@takes_keywords
def load_result(path: Path) -> Result:
    """Open a result saved as JSON, or a log of `caffe time`."""
    return run_with_listener(lambda _: files.load_result(path))


def _run(command: Callable[[Request, Listener], Shown], request: Request) -> Shown:
    presentation = commands.presentation(request)

    def shown(result: Shown) -> Shown:
        vars(result).update(presentation)
        return result

    def work(listener: Listener) -> Shown:
        with partial_as(shown):
            return shown(command(request, listener))

    return run_with_listener(work)


def _request(command: str, model: object, flags: dict[str, Any]) -> Request:
    [model] = _models([model], flags.pop("example", None))  # first, in case that is misspelt
    return request_from(command, flags).for_model(model)


def _models(given: Sequence[object], example: object) -> list[object]:
    """As `Request.for_model` takes them. A module that is given twice is captured once."""
    modules = {id(model): model for model in given if hasattr(model, "state_dict")}
    if modules and example is None:
        remedy = "Give it an input, as in example=torch.randn(8, 3, 224, 224)."
        raise InputError("A PyTorch module does not show its inputs' shapes.", remedy=remedy)
    if example is not None and not modules:
        raise InputError("Only a PyTorch module takes an example.", remedy="Use shape or batch.")
    readers = {key: open_module(module, example) for key, module in modules.items()}
    return [
        model._request if isinstance(model, Net) else readers.get(id(model), text_or_file(model))
        for model in given
    ]


def _has_been_timed(given: object) -> bool:
    if isinstance(given, str | os.PathLike):
        return extension_of(os.fsdecode(given)) in ("json", "log")
    return isinstance(given, Result)
