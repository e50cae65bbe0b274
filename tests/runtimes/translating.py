"""Translates the nets that real Caffe and OpenCV have recorded, and every case of `check`."""

import contextlib

import numpy as np

from layertime.errors import InputError
from layertime.graph.planner import make_plan
from layertime.measure.runtime_sampler import runtime_sampler
from layertime.options.records import DeviceOptions, NetOptions
from layertime.support.progress import silent
from layertime.verify.cases import CASES
from tests.helpers import plan_of
from tests.recordings import CAFFE, OPENCV


def translated_cases(runtime, **mode):
    """Opening one compares its outputs with ours. A refusal is fine, but a difference raises."""
    plans = [plan_of(str(np.load(path)["prototxt"]), **mode) for path in CAFFE + OPENCV]
    plans += [make_plan(case.spec(), NetOptions(**mode)) for case in CASES]
    options = DeviceOptions(runtime=runtime, threads=1)
    for plan in plans:
        with contextlib.suppress(InputError), runtime_sampler(plan, options, silent) as sampler:
            yield plan, sampler
