"""Fills in what the files of earlier releases did not state, and takes out their folders."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from layertime.errors.places import shown_name
from layertime.layers.work import DATA_GRADIENT, FORWARD, WEIGHT_GRADIENT, WHOLE
from layertime.options.records import EAGER
from layertime.results.explanation import Explanation
from layertime.results.result import Process, Result, StageWork

_PURPOSES = {"gemm": FORWARD, "weight_gemm": WEIGHT_GRADIENT, "data_gemm": DATA_GRADIENT}
# Layers' names have slashes too, so a path is known by its ending or by a line and column.
_ENDING = r"\.(?:prototxt|pbtxt|pt|txt|onnx|data|caffemodel|h5|json|log|py)(?![\w/\\])"
_PATH = re.compile(
    rf"""^(?:\w:)?[^:]+ (?: (?=:\d+:\d+:) | {_ENDING}$ )  # a remark's place, or a whole label
    | (?<![^\s(]) (?:\w:)? (?:[/\\][^/\\:,]{{,80}}[^/\\:,\s]){{1,40}}  # from the root, with spaces
      [/\\] [^\s/\\]{{1,200}}? {_ENDING}
    | (?<![^\s(]) [^\s(]{{1,300}}? {_ENDING}""",
    re.VERBOSE,
)


def hide_folders(parts: Sequence[object]) -> None:
    """Of a record, its runs and their like. Earlier releases named files as they were typed."""
    labels = [label for part in parts for label in getattr(part, "labels", ())]
    paths = [path.replace("\\", "/") for label in labels for path in _PATH.findall(label)]

    def shortened(text: str) -> str:
        return _PATH.sub(lambda path: shown_name(path[0].replace("\\", "/"), paths), text)

    for fields in map(vars, parts):
        for name in fields.keys() & {"labels", "notes", "warnings"}:
            fields[name] = list(map(shortened, fields[name]))
        for name in fields.keys() & {"label", "name", "problem"}:
            fields[name] = fields[name] and shortened(fields[name])


def migrate_run(run: Result) -> None:
    if any(layer.forward.launch_ms is not None for layer in run.layers):  # on a GPU
        run.settings.launch = run.settings.launch or EAGER
    _find_foreign_load(run)


def _find_foreign_load(run: Result) -> None:
    """The first release told of other processes only in a warning."""
    if run.processes:
        return
    for warning in run.warnings:
        if found := re.match(r"Other processes kept (\d+\.\d) of (\d{1,6}) cores", warning):
            taken, cores, threads = float(found[1]), int(found[2]), run.machine.get("threads")
            threads = threads if isinstance(threads, int) and threads > 0 else max(cores, 1)
            load = max(taken - max(cores - threads, 0), 0) / threads
            run.processes = [Process(iterations=run.settings.iterations, foreign_load=load)]


def migrate_explanation(facts: Explanation) -> None:
    """The first release described every convolution as im2col. Keep that where it is true."""
    layer = facts.layer
    if layer.forward.stage_work:
        return
    ran = [gemm for gemm in facts.gemms if gemm.runs]
    if layer.engine == "im2col" and layer.type != "Deconvolution":
        facts.forward_copy = "im2col" if "im2col" in layer.forward.stage_samples_ms else "none"
        for timing in layer.timings:
            for name in timing.stage_samples_ms.keys() & facts.stages.keys():
                gemms = [gemm for gemm in ran if gemm.purpose == _PURPOSES.get(name)]
                timing.stage_work[name] = replace(facts.stages[name], gemms=gemms)
    elif layer.type == "InnerProduct":
        for timing, gemms in zip(layer.timings, (ran[:1], ran[1:]), strict=False):
            work = StageWork(flops=timing.flops or 0, bytes=timing.bytes or 0, gemms=gemms)
            timing.stage_work[WHOLE] = work
