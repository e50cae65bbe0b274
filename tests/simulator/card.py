"""Puts a card made of host memory under the real CuPy. Call `install` before CuPy is imported.

CuPy still checks every argument. Our kernels run from a host build, and NVRTC compiles them only
if SIMULATED_NVRTC is set. GEMM runs in NumPy. CuPy's own kernels are compiled, and are logged as
foreign, but do not run.
"""

import atexit
import bisect
import ctypes
import itertools
import mmap
import os
import re
import shutil
import sys
import tempfile
import threading
import traceback
import weakref
from functools import partial

import numpy as np

from layertime.backends.cuda import startup as our_driver
from tests.simulator import builds
from tests.simulator.cublas import Cublas
from tests.simulator.driver import Driver
from tests.simulator.launch_queue import LaunchQueue
from tests.simulator.streams import Streams, Work

NOT_READY = 600
CUDNN_S = 1e-4  # unless a test says otherwise; each higher algorithm takes 10 ns less
_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "float": ctypes.c_float,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}


class Card:
    def __init__(self):
        # Pairs of a kind and a detail. The kinds are launch, foreign, spin, gemm, cudnn, copy,
        # malloc, sync and graph. A graph's work is logged each time that it is replayed.
        self.log = []
        self.faults = []  # exceptions in callbacks, which cannot travel through C
        self.memory, self.blocks, self.starts, self.peak = 8 << 30, {}, [], 0
        self.used = 0  # without the libraries' blocks, which stay until the process ends
        self.host_is_ahead = True
        self.queue = LaunchQueue()
        self.streams, self.cublas = Streams(self.queue, self.log), Cublas(self)
        self.cudnn_seconds = {}  # by algorithm, for a test that needs to know the fastest
        self._kept, self._functions, self._sources = [], {}, {}
        self._of_this_thread = threading.local()
        self._ids = itertools.count(2)  # 0 and 1 are the default stream

    @property
    def _compiling(self):
        """The program of ours, if any, that this thread is about to load."""
        return self._of_this_thread.program

    @_compiling.setter
    def _compiling(self, program):
        self._of_this_thread.program = program

    def logged(self, *kinds):
        return [detail for kind, detail in self.log if kind in kinds]

    def block_at(self, address):
        start = self.starts[bisect.bisect(self.starts, address) - 1]
        return start, self.blocks[start]

    def view(self, array):
        """A CuPy array's own memory, as a NumPy array."""
        if array is None:
            return None
        start, block = self.block_at(array.data.ptr)
        return np.ndarray(array.shape, array.dtype, block, array.data.ptr - start, array.strides)

    def guarded(self, function):
        def callback(*arguments):
            try:
                return function(*arguments)
            except Exception:
                self.faults.append(traceback.format_exc())
                return 0

        return callback

    def _replace(self, module, name, function):
        """For Python callers, and for CuPy's compiled modules, which import C pointers."""
        setattr(module, name, function)
        if name not in module.__pyx_capi__:
            return
        api = ctypes.pythonapi
        api.PyCapsule_GetName.restype, api.PyCapsule_New.restype = ctypes.c_char_p, ctypes.py_object
        signature = api.PyCapsule_GetName(ctypes.py_object(module.__pyx_capi__[name]))
        result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", signature.decode()).groups()
        parameters = [] if parameters == "void" else parameters.split(", ")
        own = sum("__pyx" not in parameter for parameter in parameters)
        callback = self.guarded(lambda *arguments: function(*arguments[:own]))
        types = [_C_TYPES.get(parameter, ctypes.c_void_p) for parameter in parameters]
        pointer = ctypes.CFUNCTYPE(_C_TYPES.get(result), *types)(callback)
        for kept in (pointer, signature):
            api.Py_IncRef(ctypes.py_object(kept))  # CuPy calls back until the process ends
        module.__pyx_capi__[name] = api.PyCapsule_New(pointer, ctypes.c_char_p(signature), None)

    def _malloc(self, size, *_):
        block = mmap.mmap(-1, taken := max(size, 1))
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self.blocks[address] = block
        bisect.insort(self.starts, address)
        self.used += taken
        self.peak = max(self.peak, self.used)
        self.log.append(("malloc", size))
        return address

    def _free(self, address):
        size = len(self.blocks[address])
        self.used -= size
        self.streams.freed(address, size)
        self.starts.remove(address)
        del self.blocks[address]

    def _host_malloc(self, size, *_):
        self._kept.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(self._kept[-1])

    def _copy(self, target, source, size, kind, stream=0):
        run = partial(ctypes.memmove, target, source, size)
        self.streams.submit(stream, Work("copy", kind, run, (target, source)))

    def _fill(self, address, value, size, stream=0):
        run = partial(ctypes.memset, address, value, size)
        self.streams.submit(stream, Work("fill", value, run, (address,)))

    def _synchronize(self, *_):
        self.streams.synchronize()

    def _query(self, event):
        return NOT_READY if self.host_is_ahead and not self.queue.is_done(event) else 0

    def _cudnn_launch(self, stand_in, stream, product, algorithm, job, addresses, count):
        """`job` is the call, with copies of its scalars and descriptors."""
        seconds = self.cudnn_seconds.get(algorithm, CUDNN_S - 1e-8 * algorithm)
        run, kernel = partial(stand_in.run_job, ctypes.c_void_p(job)), ("cudnn", product, algorithm)
        weakref.finalize(run, stand_in.drop_job, ctypes.c_void_p(job))
        addresses = [address for address in addresses[:count] if address]
        self.streams.submit(stream or 0, Work("cudnn", algorithm, run, addresses, kernel, seconds))

    def _load_module(self, _):
        handle = next(self._ids)
        self._sources[handle] = self._compiling
        return handle

    def _get_function(self, module, name):
        handle = next(self._ids)
        self._functions[handle] = (name, self._sources[module])
        return handle

    def _launch(self, function, blocks, gy, gz, threads, by, bz, shared, stream, arguments, extra):
        name, source = self._functions[function]
        work = Work("foreign", name, kernel=(name, function))
        if name == "spin":
            [nanoseconds] = builds.copied(arguments, [8])
            seconds = int.from_bytes(nanoseconds, "little") / 1e9
            work = Work("spin", seconds, kernel=name, seconds=seconds)
        elif source:
            assert (gy, gz, threads, by, bz) == (1, 1, 256, 1, 1) and 0 < blocks < 2**31
            run, addresses = builds.frozen_launch(source, blocks, arguments)
            work = Work("launch", name, run, addresses, (name, source))
        self.streams.submit(stream, work)

    def install(self, capability=(9, 0)):
        assert "cupy" not in sys.modules
        os.environ["CUPY_CACHE_DIR"] = str(builds.BUILD / "cupy")
        self.capability = capability
        self._install_cudnn()
        self.driver = Driver(capability)
        our_driver.open_driver = lambda: self.driver
        from cupy_backends.cuda.api import driver, runtime

        attributes = {
            75: capability[0],
            76: capability[1],
            16: 4,
            1: 1024,
            13: 10**6,
            36: 2 * 10**6,
        }
        answers = {
            "getDevice": lambda: 0,
            "getDeviceCount": lambda: 1,
            "driverGetVersion": lambda: self.driver.version,
            "deviceGetAttribute": lambda attribute, _: attributes.get(attribute, 1),
            "deviceGetPCIBusId": lambda _: "0000:01:00.0",
            "getDeviceProperties": lambda _: {"name": b"Simulated GPU"},
            "memGetInfo": lambda: (self.memory - self.used, self.memory),
            "malloc": self._malloc,
            "free": self._free,
            "hostAlloc": self._host_malloc,
            "eventRecord": lambda event, _: self.streams.record(event),
            "eventQuery": self._query,
            "eventElapsedTime": lambda start, end: self.queue.milliseconds(start, end),
            "streamBeginCapture": self.streams.begin_capture,
            "streamIsCapturing": self.streams.is_capturing,
            "streamEndCapture": self.streams.end_capture,
            "graphInstantiate": lambda graph: graph,
            "graphLaunch": self.streams.replay,
            "graphExecDestroy": self.streams.destroy,
        }
        for names, function in {
            "memcpy memcpyAsync": self._copy,
            "memset memsetAsync": self._fill,
            "deviceSynchronize streamSynchronize eventSynchronize": self._synchronize,
            "eventCreate eventCreateWithFlags": lambda *_: next(self._ids),
            "streamCreate streamCreateWithFlags streamCreateWithPriority": lambda *_: next(
                self._ids
            ),
            "setDevice _ensure_context freeHost eventDestroy streamDestroy": lambda *_: 0,
            "graphDestroy pointerGetMemoryType": lambda *_: 0,
        }.items():
            answers |= dict.fromkeys(names.split(), function)
        for name, function in answers.items():
            self._replace(runtime, name, function)
        self._replace(driver, "moduleLoadData", self._load_module)
        self._replace(driver, "moduleUnload", lambda _: 0)
        self._replace(driver, "moduleGetFunction", self._get_function)
        self._replace(driver, "launchKernel", self._launch)
        self._replace(driver, "funcGetAttribute", lambda *_: 1024)
        self._after_import()
        return self

    def _install_cudnn(self):
        stand_in = str(builds.cudnn_stand_in())
        if os.environ.setdefault("LAYERTIME_CUDNN", stand_in) == stand_in:
            library, pointer, number = ctypes.CDLL(stand_in), ctypes.c_void_p, ctypes.c_int
            types = (pointer, number, number, pointer, ctypes.POINTER(pointer), number)
            listener = self.guarded(partial(self._cudnn_launch, library))
            self._kept.append(ctypes.CFUNCTYPE(None, *types)(listener))
            library.send_jobs_to(self._kept[-1])

    def _watch_compiler(self, compiler):
        real_compile, real_nvrtc = (
            compiler._compile_module_with_cache,
            compiler._NVRTCProgram.compile,
        )
        headers = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, headers)

        def compile_and_remember(source, *arguments, **keywords):
            self._compiling = source if "#define STORAGE_BITS" in source else None
            source = builds.for_nvrtc(source) if self._compiling else source
            return real_compile(source, *arguments, **keywords)

        def nvrtc(program, options=(), *arguments, **keywords):
            if "#include <cupy/" in program.src:  # CuPy's own code, which never runs here
                options = (*options, "--Ofast-compile=max", "--pch", f"--pch-dir={headers}")
            return real_nvrtc(program, options, *arguments, **keywords)

        compiler._compile_module_with_cache = compile_and_remember
        compiler._NVRTCProgram.compile = nvrtc

    def _after_import(self):
        import cupy
        from cupy_backends.cuda.libs import cublas

        from layertime.backends.cuda import blas, ceilings, device, timeline

        # Every run measures the ceilings twice, and simulated ones mean nothing.
        ceilings.LARGEST_SIDE, ceilings.LARGEST_COPY, ceilings.LAUNCHES = 256, 2**20, 10
        timeline.TRIALS = 1  # cuDNN's lengths never vary here
        device.perf_counter = timeline.perf_counter = self.queue.host_clock
        blas.open_library, before = self.cublas.library, self.used
        blas._handle(0)
        self.used = before
        streams = self.streams

        class Watcher(cupy.cuda.MemoryHook):
            name = "simulator"

            def malloc_postprocess(self, mem_ptr, mem_size, **_):
                streams.handed_out(mem_ptr, mem_size)

        Watcher().__enter__()
        for name in ("is_capturing", "end_capture"):
            setattr(
                cupy.cuda.Stream, name, streams.reporting_damage(getattr(cupy.cuda.Stream, name))
            )
        self._watch_compiler(cupy.cuda.compiler)
        cublas.create, cublas.getPointerMode = (lambda: 1), (lambda _: 0)
        cublas.destroy = cublas.setPointerMode = cublas.setMathMode = lambda *_: None

        def cupys_product(name, handle, *_):
            if streams.capture:
                cublas.setStream(handle, streams.capture.stream)  # which refuses, before any call
            streams.submit(0, Work("foreign", name))

        products = "gemmEx gemmStridedBatchedEx sgemm dgemm sgemmBatched dgemmBatched"
        for name in products.split():
            setattr(cublas, name, partial(cupys_product, name))
        # Sorting and `nonzero` are precompiled for a real card, so NumPy stands in.
        cupy.argsort = lambda array, *a, **k: cupy.asarray(
            np.argsort(np.ones(array.shape), *a, **k)
        )
        cupy.nonzero = lambda array: tuple(map(cupy.asarray, np.nonzero(np.ones(array.shape))))
