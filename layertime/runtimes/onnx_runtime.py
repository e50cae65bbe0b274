"""Times a graph in ONNX Runtime, with all of its optimisations on.

A session cannot switch its profiler on and off, so there are two. One optimises the model and gives
the totals. The other runs the graph that the first has made, and gives the rows.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import onnx
import onnxruntime

from layertime.errors import InputError, RunError
from layertime.errors.places import anonymous
from layertime.graph.plan import Plan, Step
from layertime.layers.base import Arrays
from layertime.options.records import DeviceOptions
from layertime.runtimes.base import Row, RowTimes, Runner
from layertime.runtimes.onnx_graphs import Graph
from layertime.runtimes.onnx_rows import NodeRows

CUDA = "CUDAExecutionProvider"
MOST_EVENTS = 100_000  # its profiler keeps them in memory, and drops all beyond a million
AS_IT_IS = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
QUIET = 4  # of its log, only what is fatal: an error is raised too


class OnnxRunner(Runner):
    version = onnxruntime.__version__

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        options: DeviceOptions,
        threads: int,
        absorbed: dict[Step, Step],
    ) -> None:
        self._options, self._threads, self._inputs = options, threads, graph.inputs
        self._output_names = [output.name for output in graph.model.graph.output]
        self._matcher = NodeRows(graph, plan)
        self._folder = tempfile.TemporaryDirectory(prefix="layertime-")
        self._model = Path(self._folder.name, "model.onnx")
        self._optimized = self._model.with_name("optimized.onnx")
        self._profiled: _Session | None = None
        self._unread: list[RowTimes] = []
        self._events_per_run = 0
        with contextlib.ExitStack() as unless_it_opens:
            unless_it_opens.callback(self.close)
            onnx.save(graph.model, self._model, save_as_external_data=True, location="weights")
            self._plain = self._open(self._model, optimized_model_filepath=str(self._optimized))
            optimized = onnx.load(self._optimized, load_external_data=False)
            self._rows, self._rows_by_node = self._matcher.match(optimized.graph, absorbed)
            self._optimized.write_bytes(optimized.SerializeToString())
            self.profile()
            self._read_profile()  # to learn its size, which a Loop multiplies, or to refuse early
            unless_it_opens.pop_all()

    @contextlib.contextmanager
    def _its_errors(self) -> Iterator[None]:
        try:
            yield
        except (RunError, MemoryError):
            raise
        except Exception as error:  # its own have no common class
            said = self._matcher.with_own_names(anonymous(" ".join(str(error).split())))
            cause = f"ONNX Runtime cannot run the model: {said.rstrip('.')}."
            remedy = "Try the model's own -batch, -shape and -precision, or leave -runtime out."
            raise InputError(cause, remedy=remedy) from None

    def _open(self, model: Path, **settings: Any) -> _Session:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, QUIET
        options.profile_file_prefix = str(self._model.with_name("profile"))
        # Or its threads would spin on through the other session's turn, and a rival's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "optimized-weights"
        )
        for name, value in settings.items():
            setattr(options, name, value)
        with self._its_errors():
            return _Session(model, options, self._options, self._inputs)

    def run(self) -> tuple[float, float]:
        with self._its_errors():
            return self._plain.run(), 0

    def profile(self) -> RowTimes:
        if len(self._unread) * self._events_per_run > MOST_EVENTS:
            self._read_profile()
        if self._profiled is None:
            self._profiled = self._open(
                self._optimized, enable_profiling=True, graph_optimization_level=AS_IT_IS
            )
            self.profile()  # a first run also plans the session's memory
        self._unread.append(RowTimes())
        with self._its_errors():
            self._profiled.run()
        return self._unread[-1]

    def _read_profile(self) -> None:
        if self._profiled is None:
            return
        file = Path(self._profiled.session.end_profiling())
        events = json.loads(file.read_bytes())
        file.unlink()
        self._events_per_run = len(events) // max(len(self._unread), 1)
        unread, self._unread, self._profiled = iter(self._unread), [], None
        # On a card, a node's own event is only its launch.
        category = "Node" if self._options.gpu is None else "Kernel"
        if category == "Kernel" and not any(event["cat"] == category for event in events):
            remedy = "Build it with --enable_cuda_profiling, or use -runtime pytorch."
            raise RunError("ONNX Runtime's profile has no times of kernels.", remedy=remedy)
        for event in sorted(events, key=lambda event: (event["ts"], event["name"] != "model_run")):
            if event["name"] == "model_run":
                times = next(unread)
            elif event["cat"] == category:
                name = event["args"].get("parent_name", event["name"])
                if row := self._rows_by_node.get(name.removesuffix("_kernel_time")):
                    times.forward[row.name] += event["dur"] / 1e6

    def rows(self) -> list[Row]:
        self._read_profile()
        return self._rows

    def outputs(self) -> Arrays:
        with self._its_errors():
            return list(self._plain.session.run(self._output_names, self._inputs))

    def close(self) -> None:
        self._profiled = None  # it would write its profile as it goes
        self._folder.cleanup()


class _Session:
    """Its inputs and outputs stay on the device, as layertime's own do."""

    def __init__(
        self, model: Path, settings: Any, options: DeviceOptions, inputs: dict[str, Any]
    ) -> None:
        gpu = options.gpu
        provider: Any = "CPUExecutionProvider"
        if gpu is not None:
            provider = CUDA, {"device_id": gpu, "use_tf32": int(options.precision == "tf32")}
        can_start = gpu is None or CUDA in onnxruntime.get_available_providers()
        if can_start:
            self.session = onnxruntime.InferenceSession(
                str(model), settings, [provider], enable_fallback=False
            )
        if gpu is not None and not (can_start and CUDA in self.session.get_providers()):
            remedy = "Install onnxruntime-gpu in place of onnxruntime, or leave -gpu out."
            raise RunError("This ONNX Runtime cannot use the GPU.", remedy=remedy)
        place = ("cpu", 0) if gpu is None else ("cuda", gpu)
        self._binding = self.session.io_binding()
        self._held = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(x, *place) for name, x in inputs.items()
        }
        for name, value in self._held.items():
            self._binding.bind_ortvalue_input(name, value)
        self._outputs = [(output.name, *place) for output in self.session.get_outputs()]

    def run(self) -> float:
        for output in self._outputs:  # anew, since an output's shape may depend on the data
            self._binding.bind_output(*output)
        start = perf_counter()
        self.session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        return perf_counter() - start
