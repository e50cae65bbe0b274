"""Facts about the computer: its processor, and the cores and memory that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil

from layertime.errors import InputError
from layertime.options.records import MOST_THREADS

CGROUP = Path("/sys/fs/cgroup")
CPUS = Path("/sys/devices/system/cpu")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace")
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The integers in a file, or none if it says "max" or is absent."""
    words = _read(path).split()
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def _own_cgroups(controller: str) -> list[Path]:
    """Where this process's limits may be set: its own group and all above, in both versions."""
    folders = [CGROUP, CGROUP / controller]
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, names, group = line.split(":", 2)
        if not names or controller in names.split(","):
            own = Path(group.lstrip("/"))
            folders += [CGROUP / names / part for part in (own, *own.parents)]
    return folders


def processor_name() -> str:
    if found := re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE):
        return found[1].strip()
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
    return platform.processor() or platform.machine()


def allowed_cores() -> list[int]:
    affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
    return list(affinity() if affinity else range(os.cpu_count() or 1))


def physical_cores() -> int:
    """Of those allowed. Two hardware threads of one core share the units that GEMM keeps full."""
    allowed = allowed_cores()
    siblings = {_read(CPUS / f"cpu{core}/topology/thread_siblings_list") for core in allowed}
    if all(siblings):
        return len(siblings)
    return min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))


def usable_cores() -> int:
    cores = physical_cores()
    for folder in _own_cgroups("cpu"):
        old_style = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        quota = _numbers(folder / "cpu.max") or old_style
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(cores, 1)


def default_threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    outermost = stated.split(",")[0].strip()  # OpenMP takes a number for each level of nesting
    if outermost in ("", "0"):  # which the other libraries also read as no choice
        return usable_cores()
    if not re.fullmatch("[0-9]{1,9}", outermost) or not 0 < int(outermost) <= MOST_THREADS:
        raise InputError(
            f"OMP_NUM_THREADS is {stated!r}, not a number of threads from 1 to {MOST_THREADS}.",
            remedy="Correct or unset it in the environment, or pass -threads.",
        )
    return int(outermost)


def memory() -> tuple[int, int]:
    """Total and free bytes, within any limit set on the container or the process."""
    system = psutil.virtual_memory()
    total, free = system.total, system.available
    for folder in _own_cgroups("memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        used = _numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes")
        if limit:
            cache = re.findall(r"inactive_file (\d+)", _read(folder / "memory.stat"))
            reclaimable = int(cache[-1]) if cache else 0
            total, free = min(total, limit[0]), min(free, limit[0] - sum(used) + reclaimable)
    if sys.platform == "linux":
        process = psutil.Process()
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            free = min(free, address_space - process.memory_info().vms)
    return total, max(free, 0)


def seconds_used_by_others() -> float:
    """Processor time on our cores that went elsewhere; only differences mean anything."""
    cores = psutil.cpu_times(percpu=True)
    ours = [cores[core] for core in allowed_cores() if core < len(cores)]
    kinds = ("user", "nice", "system", "steal")
    busy: float = sum(getattr(core, kind, 0.0) for core in ours for kind in kinds)
    return busy - sum(os.times()[:2])
