"""The simulator notices what would stop or hang a real card, in whichever thread it happens."""

import ctypes

import pytest

from tests.simulator import builds

CODE = """
#include "host_cuda.h"
namespace kernels {
void one_waits(unsigned thread) { if (threadIdx.x == thread) __syncthreads(); }
void one_leaves(unsigned thread) { if (threadIdx.x != thread) __syncthreads(); }
void one_strays(unsigned thread) { host::aligned((char*)16 + (threadIdx.x == thread), 16); }
}
EXPORT(one_waits) EXPORT(one_leaves) EXPORT(one_strays)
"""
NO_THREAD = 256


@pytest.mark.parametrize("thread", [0, 7, 255])
@pytest.mark.parametrize(
    ("name", "fault"),
    [("one_waits", b"barrier"), ("one_leaves", b"barrier"), ("one_strays", b"misaligned")],
)
def test_one_thread_faults_a_launch_and_not_the_next(simulator_parts, name, fault, thread):
    kernel = getattr(ctypes.CDLL(str(builds.build(CODE, f"-I{builds.HERE}"))), f"launch_{name}")
    kernel.restype = ctypes.c_char_p

    def launch(number):
        return kernel(2, ctypes.byref(ctypes.pointer(ctypes.c_uint(number))))

    assert fault in launch(thread)
    assert launch(NO_THREAD) is None
