import signal
import threading
import time
import weakref
from queue import SimpleQueue

import pytest

from layertime.backends.cpu import host, threads
from layertime.backends.cpu.device import Cpu
from layertime.backends.cpu.threads import ThreadPool
from layertime.options.records import DeviceOptions


def test_every_piece_is_done_once_and_threads_share_them():
    done, together = [], threading.Barrier(3, timeout=30)

    def task(worker, piece):
        if piece < 3:
            together.wait()
        done.append(piece)

    ThreadPool(3).run(task, range(500))
    assert sorted(done) == list(range(500))


def test_a_helper_that_has_not_woken_keeps_no_task_alive(monkeypatch):
    pool, unread = ThreadPool(2), SimpleQueue()
    monkeypatch.setattr(pool, "_inbox", lambda index: unread)

    def task(worker, piece):
        pass

    alive = weakref.ref(task)
    pool.run(task, range(2))
    del task
    assert not unread.empty() and alive() is None


def test_threads_share_no_iterator():
    class Pieces(list):
        """Other threads run in the middle of each step, as they do in free-threaded Python."""

        def __iter__(self):
            for piece in super().__iter__():
                time.sleep(0.001)
                yield piece

    done = []
    ThreadPool(8).run(lambda worker, piece: done.append(piece), Pieces(range(40)))
    assert sorted(done) == list(range(40))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_stops_the_job_and_leaves_the_pool_usable(error):
    crew, done = ThreadPool(2), []

    def task(worker, piece):
        if piece == 1:
            raise error
        time.sleep(0.001)

    with pytest.raises(error):
        crew.run(task, range(10**6))
    crew.run(lambda worker, piece: done.append(piece), range(9))
    assert len(done) == 9


def test_stages_get_the_time_between_laps(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(threads, "perf_counter", lambda: now[0])

    def task(worker, piece):
        for stage, seconds in (("im2col", 1), ("gemm", 5)):
            now[0] += seconds
            worker.lap(stage)

    crew = ThreadPool(1)
    crew.run(task, range(3))
    assert crew.stages == {"im2col": 3, "gemm": 15}


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": "1000000",
            "memory.current": "700000",
            "memory.stat": "inactive_file 100000",
            "cpu.max": "50000 100000",
        },
        {
            "memory/memory.limit_in_bytes": "1000000",
            "memory/memory.usage_in_bytes": "600000",
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_container_limits_count(files, write, tmp_path, monkeypatch):
    for name, content in files.items():
        write(content, name)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    assert host.memory() == (1_000_000, 400_000) and host.usable_cores() == 1
    assert Cpu(DeviceOptions(memory=0.1)).memory_limit() == 100_000


@pytest.mark.parametrize(("taken", "warned"), [(0.1, False), (15, True)])
def test_other_processes_are_noticed(monkeypatch, taken, warned):
    monkeypatch.setattr("layertime.backends.cpu.device.perf_counter", iter([0, 10]).__next__)
    monkeypatch.setattr(host, "seconds_used_by_others", iter([0, taken]).__next__)
    monkeypatch.setattr(host, "allowed_cores", lambda: [0, 1])
    with Cpu(DeviceOptions(threads=2)).watching() as readings:
        pass
    assert ["1.5 of 2 cores" in warning for warning in readings.warnings] == [True] * warned


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("presses", [1, 3])
def test_ctrl_c_waits_for_a_helper_that_is_still_writing(presses):
    together, heard, written = threading.Barrier(2, timeout=30), threading.Semaphore(0), []
    caller, caller_is_done = threading.get_ident(), threading.Event()

    def ctrl_c(*_):
        heard.release()
        raise KeyboardInterrupt

    def task(worker, piece):
        together.wait()
        if worker.index == 0:
            caller_is_done.set()
            return
        caller_is_done.wait(30)
        for _ in range(presses):
            time.sleep(0.02)  # so that the caller has begun to wait
            signal.pthread_kill(caller, signal.SIGUSR1)
            heard.acquire(timeout=30)
        time.sleep(0.02)
        written.append(piece)

    previous = signal.signal(signal.SIGUSR1, ctrl_c)
    try:
        with pytest.raises(KeyboardInterrupt):
            ThreadPool(2).run(task, range(2))
        assert len(written) == 1
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_threads_that_cannot_start_get_advice(cli, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = cli("time -model lenet -threads 4")
    assert done.status == 1 and "only 1 of 4 threads start. Pass -threads 1" in done.err


@pytest.fixture
def laptop(write, tmp_path, monkeypatch):
    """Four cores of two hardware threads, and four of one."""
    siblings = [f"{n % 4},{n % 4 + 4}" for n in range(8)] + [str(n) for n in range(8, 12)]
    for number, listed in enumerate(siblings):
        write(listed, f"cpu{number}/topology/thread_siblings_list")
    monkeypatch.setattr(host, "CPUS", tmp_path)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "allowed_cores", lambda: list(range(12)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("allowed", "quota", "threads"),
    [(range(12), "max", 8), ([0, 4], "max", 1), ([0, 1, 8], "max", 3), (range(12), "300000", 3)],
)
def test_the_default_is_the_physical_cores(laptop, write, monkeypatch, allowed, quota, threads):
    write(f"{quota} 100000", "cpu.max")
    monkeypatch.setattr(host, "allowed_cores", lambda: list(allowed))
    assert Cpu(DeviceOptions()).threads == threads


def test_without_a_topology_the_system_counts_them(laptop, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CPUS", tmp_path / "none")
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 12 if logical else 6)
    assert Cpu(DeviceOptions()).threads == 6


@pytest.mark.parametrize(
    ("variable", "flag", "threads"),
    [("3", None, 3), (" 4,2 ", None, 4), ("", None, 8), ("32", None, 32), ("x", 64, 64)],
)
def test_omp_num_threads_is_obeyed_unless_threads_is_given(
    laptop, monkeypatch, variable, flag, threads
):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert Cpu(DeviceOptions(threads=flag)).threads == threads


@pytest.mark.parametrize("variable", ["four", "-1", "2.5", "5000"])
def test_a_wrong_omp_num_threads_is_named(cli, monkeypatch, variable):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    done = cli("time -model lenet")
    assert done.status == 2 and f"OMP_NUM_THREADS is '{variable}'" in done.err


def test_only_the_threads_that_pay_get_work():
    pool = ThreadPool(16)
    used = [len(pool.split(count, most=10**6, least=100)) for count in (199, 200, 800, 10**5)]
    assert used == [1, 2, 4, 16]
