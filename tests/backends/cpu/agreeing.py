"""Runs tuned kernels against the plain version, with the work cut small."""

import sys
from contextlib import contextmanager

import pytest
from hypothesis import strategies as st

from layertime.backends.cpu import gemm
from layertime.options.records import DeviceOptions
from layertime.verify.layer import layer_agreement
from tests.helpers import plan_of

# Threads, and by how much to shrink every piece, so that small layers are cut up as large ones are.
CUTS = st.tuples(st.sampled_from([1, 2, 3, 7]), st.sampled_from([1, 64, 1024]))
SIZES = (
    "PIECE",
    "LEAST_SHARED",
    "LEAST_SHARED_MACS",
    "IDEAL_ROWS",
    "BLOCK",
    "LEAST_TILES",
    "SMALL_U",
    "LONGEST_ROW",
    "SHORTEST_ROW",
    "LONG_PIXEL",
    "LEAST_ROWS",
    "LEAST_COLUMNS",
    "LEAST_TERMS",
    "WORTH_A_CALL",
    "SHORTEST_ZEROS",
)


@contextmanager
def shrunk(factor):
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            for size in SIZES if name.startswith("layertime.backends.cpu.") else ():
                if hasattr(module, size):
                    patch.setattr(module, size, max(getattr(module, size) // factor, 1))
        patch.setattr(gemm, "small_macs", lambda: 100**3 // factor)  # whatever this BLAS is
        yield


def assert_agrees(text, cuts, ran, engine=None, precision="fp32"):
    plan = plan_of(text)
    with shrunk(cuts[1]):
        found = layer_agreement(
            plan, plan.steps[-1], DeviceOptions(conv=engine, threads=cuts[0], precision=precision)
        )
    assert found.engine == ran
    assert found.error <= (2e-5 if precision == "fp32" else 1e-11)
