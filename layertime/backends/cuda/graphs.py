"""Records a pass as a CUDA graph, which the card then runs without Python.

A graph keeps the arguments that each launch had, addresses among them. So whatever changes from
pass to pass must lie on the card, and every array must stay where it was.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import cupy

from layertime.backends.cuda.pool import Pool
from layertime.backends.cuda.startup import first_line
from layertime.backends.device import Call, CaptureError
from layertime.support.gc_pause import collector_paused


class Graphs:
    """The passes of one net, which must be captured in the order in which they will run."""

    def __init__(self, net_pool: Pool, card: Any) -> None:
        # The default stream cannot be captured. Nothing ever runs on this one.
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # Plain layers make temporary arrays. Those share blocks that nothing else may have.
        self._blocks: list[Any] = []
        self._temporaries = Pool(self, card, None, partial(_keep, self._blocks, net_pool))
        net_pool.trim()  # now, because freeing memory waits for the card

    def capture(self, calls: Sequence[Call]) -> Call:
        """Runs nothing. Gives the call that replays them, on the stream that is current then."""
        allocator = cupy.cuda.using_allocator(self._temporaries.allocate)
        with self._stream, allocator, collector_paused():  # a collection might free another net
            self._stream.begin_capture()
            try:
                for call in calls:
                    self._record(call)
            except BaseException:
                with contextlib.suppress(RuntimeError):  # as it is if the capture was spoilt
                    self._stream.end_capture()
                raise
            try:
                return partial(self._replay, self._stream.end_capture())
            except RuntimeError as error:
                raise CaptureError(None, first_line(error)) from None

    def _record(self, call: Call) -> None:
        try:
            call()
            self._stream.is_capturing()  # which raises if the call has spoilt the capture
        except RuntimeError as error:  # it has run eagerly, so capturing is the cause
            raise CaptureError(call, first_line(error)) from None

    def _replay(self, graph: Any) -> None:
        """A method, so that the blocks last as long as any graph does."""
        graph.launch()


def _keep(blocks: list[Any], pool: Pool, size: int) -> Any:
    blocks.append(pool.allocate(size))
    return blocks[-1]
