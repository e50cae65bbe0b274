"""Fills in what the files of earlier releases did not state."""

from __future__ import annotations

import re
from dataclasses import replace

from layertime.layers.work import DATA_GRADIENT, FORWARD, WEIGHT_GRADIENT, WHOLE
from layertime.options.records import EAGER
from layertime.results.explanation import Explanation
from layertime.results.result import Process, Result, StageWork

_PURPOSES = {"gemm": FORWARD, "weight_gemm": WEIGHT_GRADIENT, "data_gemm": DATA_GRADIENT}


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
