"""Where the simulated card's work goes: into its queue, or into a graph that is being captured.

CuPy's own rules of capture apply, since it is the real one. These are CUDA's. Waiting for the card
spoils a capture, as it does there. What CUDA would let pass, though the graph is then wrong, fails
an assertion, and so becomes one of the card's faults.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

CAPTURE_INVALIDATED = 901  # cudaError_t
DEFAULT_STREAMS = (0, 1)


@dataclass
class Work:
    """`run` has its own copy of the arguments, as they were when the host made the call."""

    kind: str  # for the log
    detail: object
    run: Callable[[], object] = lambda: None
    addresses: Sequence[int] = ()  # on the card
    kernel: object = None  # identifies code that must be loaded
    seconds: float | None = None  # if None, as long as it takes the host


@dataclass
class Graph:
    stream: int
    works: list[Work] = field(default_factory=list)
    addresses: set[int] = field(default_factory=set)
    damage: str = ""  # why it can no longer be finished, or replayed


class Streams:
    def __init__(self, queue, log):
        self.queue, self.log = queue, log
        self.capture = None  # the graph that is being captured
        self.graphs = {}
        self.kernel_seconds = None  # if set, the length of all work whose own is unknown
        self._ids = itertools.count(1)

    def submit(self, stream, work):
        name = work.detail if work.kind in ("launch", "foreign") else work.kind
        if self.capture and stream == self.capture.stream:
            self.queue.load(name, work.kernel)
            self.capture.works.append(work)
            self.capture.addresses.update(work.addresses)
            return
        self.queue.submit(name, work.kernel, self._run(work))
        assert not self.capture, f"{name} went to another stream, and so missed the graph"

    def _run(self, work):
        if work.kind != "fill":
            self.log.append((work.kind, work.detail))
        start = time.perf_counter()
        work.run()
        lengths = work.seconds, self.kernel_seconds, time.perf_counter() - start
        return next(seconds for seconds in lengths if seconds is not None)

    def synchronize(self):
        if self.capture:
            self.capture.damage = "the host waited"
            return
        self.log.append(("sync", 0))
        self.queue.finish()

    def record(self, event):
        assert not self.capture, "an event in a graph has no time"
        self.queue.record(event)

    def begin_capture(self, stream):
        assert stream not in DEFAULT_STREAMS and not self.capture
        self.capture = Graph(stream)

    def is_capturing(self, stream):
        return bool(self.capture and self.capture.stream == stream)

    def reporting_damage(self, method):
        """For a method of CuPy's streams, since an error cannot travel through C."""

        def reporting(stream):
            from cupy_backends.cuda.api.runtime import CUDARuntimeError

            is_spoilt = self.is_capturing(stream.ptr) and self.capture.damage
            answer = method(stream)
            if is_spoilt:
                raise CUDARuntimeError(CAPTURE_INVALIDATED)
            return answer

        return reporting

    def end_capture(self, stream):
        graph, self.capture = self.capture, None
        assert graph.stream == stream
        self.graphs[handle := next(self._ids)] = graph
        return handle

    def replay(self, handle, stream):
        graph = self.graphs[handle]
        assert not graph.damage, f"a graph was replayed after {graph.damage}"
        self.log.append(("graph", len(graph.works)))
        self.queue.submit_graph([self._run(work) for work in graph.works])

    def destroy(self, handle):
        self.graphs.pop(handle, None)

    def freed(self, address, size):
        self._lost([*self.graphs.values(), self.capture], address, size, "its memory was freed")

    def handed_out(self, address, size):
        """By one of CuPy's pools. Graphs may share temporary arrays with later ones."""
        if self.capture:
            self.capture.addresses.add(address)
        else:
            self._lost(self.graphs.values(), address, size, "another array got its memory")

    def _lost(self, graphs, address, size, how):
        for graph in filter(None, list(graphs)):
            if any(address <= used < address + size for used in graph.addresses):
                graph.damage = how
