"""The order and the times in which the simulated card gets through its work.

Kernels really run at once, on the host. Here the host and the card each have a clock that moves
only by the costs below. The card starts a piece of work once it is free and the host has queued it.
The host waits at a synchronisation, at a kernel's first launch, and when the queue is full.
"""

from collections import deque

DEPTH = 1024


class LaunchQueue:
    call_s = 8e-6  # the host's time to queue anything: a kernel, an event or a whole graph
    launch_s = 1e-6  # the card's time to start a kernel
    event_s = 2e-6  # the card's time to record an event

    def __init__(self):
        self.depth = DEPTH
        self.stalls = []  # the waits that nobody asked for: ("load" | "full", name)
        self.loaded = set()
        self._host_time = self._card_time = 0.0  # the latter is when it will have finished
        self._ends = deque()  # of the entries that the card has yet to finish
        self._events = {}

    def submit(self, name, kernel=None, seconds=0.0):
        """`kernel` identifies code that must be loaded."""
        self.load(name, kernel)
        self._take_a_place(name, self.launch_s + seconds)

    def submit_graph(self, lengths):
        self._take_a_place("graph", sum(self.launch_s + seconds for seconds in lengths))

    def load(self, name, kernel):
        if kernel is not None and kernel not in self.loaded:
            self.loaded.add(kernel)
            self.stalls.append(("load", name))
            self.finish()

    def _take_a_place(self, name, seconds):
        self._host_time += self.call_s
        while self._ends and self._ends[0] <= self._host_time:
            self._ends.popleft()
        if len(self._ends) >= self.depth:
            self.stalls.append(("full", name))
            self._host_time = self._ends.popleft()
        self._card_time = max(self._card_time, self._host_time) + seconds
        self._ends.append(self._card_time)

    def record(self, event):
        self._take_a_place("event", self.event_s)
        self._events[event] = self._card_time

    def is_done(self, event):
        return self._events[event] <= self._host_time

    def milliseconds(self, start, end):
        assert self.is_done(start) and self.is_done(end), "an event was read before it happened"
        return 1e3 * (self._events[end] - self._events[start])

    def finish(self):
        self._host_time = max(self._host_time + self.call_s, self._card_time)

    def host_clock(self):
        return self._host_time
