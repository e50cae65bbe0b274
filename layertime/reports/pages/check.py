"""What `check` says. It reads the command's JSON form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from layertime.reports.document import ABSENT, Document, Table, Text
from layertime.reports.pages.header import LIBRARY_NAMES, device_text
from layertime.support.units import bytes_text, listing, plural

Row = Mapping[str, Any]
MOST_LISTED = 10
_SOFTWARE = {"layertime": "layertime", "python": "Python", **LIBRARY_NAMES, "nvrtc": "NVRTC"}


def check_document(report: Mapping[str, Any]) -> Document:
    facts = [
        ("device", device_text(report["machine"])),
        ("error", "largest error over largest value, in outputs and gradients"),
    ]
    blocks: list[Table | Text] = [_kernel_table(report["checks"])]
    if report["timers"]:
        blocks.append(_timer_table(report["timers"]))
    blocks.append(Text(_verdicts(report)))
    blocks.append(Text(bug_report(report), title="To report a problem, paste these lines"))
    return Document("Kernels against plain NumPy in float64", facts, blocks)


def bug_report(report: Mapping[str, Any]) -> list[str]:
    """Complete in itself, and free of host and user names."""
    machine, checks = report["machine"], report["checks"]
    versions = [f"{name} {machine[key]}" for key, name in _SOFTWARE.items() if machine.get(key)]
    lines = [f"software: {', '.join(versions)}, on {machine['system']}", _hardware(machine)]
    lines += _verdicts(report)
    lines += _largest_errors(checks) + _at_most(_refusals(report["refusals"]))
    lines += _at_most(_mismatches(checks)) + _at_most(_failures(checks))
    lines += [
        f"timer: {timer['what']} of {_ms(timer['known_ms'])} ms read {_ms(timer['measured_ms'])} ms"
        for timer in report["timers"]
        if not timer["passed"]
    ]
    return lines


def _kernel_table(checks: Sequence[Row]) -> Table:
    has_layouts = any(check["layout"] for check in checks)
    rows = []
    for check in checks:
        verdict = "ok" if check["passed"] else "MISMATCH"
        if check["failure"]:
            verdict = "FAILED"
        names = [check[key] for key in ("type", "case", "engine", "precision")]
        if has_layouts:
            names.append(check["layout"])
        rows.append([*names, _error(check), f"{check['tolerance']:.0e}", verdict])
    words = ["layer", "case", "kernel", "precision"]
    if has_layouts:
        words.append("layout")
    headers = [*words, "error", "allowed", ""]
    return Table("", headers, rows, (*range(len(words)), len(headers) - 1))


def _timer_table(timers: Sequence[Row]) -> Table:
    rows = [
        [
            timer["what"],
            _ms(timer["known_ms"]),
            _ms(timer["measured_ms"]),
            f"±{_ms(timer['allowed_ms'])}",
            "ok" if timer["passed"] else "MISMATCH",
        ]
        for timer in timers
    ]
    headers = ["timed as", "known ms", "measured ms", "allowed", ""]
    return Table("Timers against kernels of known length", headers, rows, (0, 4))


def _verdicts(report: Mapping[str, Any]) -> list[str]:
    checks, timers = report["checks"], report["timers"]
    passed = sum(check["passed"] for check in checks)
    lines = [f"{passed} of {plural(len(checks), 'check')} agree with the plain version."]
    if timers:
        passed = sum(timer["passed"] for timer in timers)
        lines.append(f"{passed} of {plural(len(timers), 'time')} agree with the known length.")
    return lines + list(report["problems"])


def _hardware(machine: Mapping[str, Any]) -> str:
    parts = [machine["name"]]
    if "compute_capability" in machine:
        parts.append(f"compute capability {machine['compute_capability']}")
        parts.append(bytes_text(machine["total_memory_bytes"]))
        driver = f"driver {machine['driver']}" if "driver" in machine else "a driver"
        parts.append(f"{driver} for CUDA {machine['driver_cuda']}")
    return f"{machine['device']}: {', '.join(parts)}"


def _largest_errors(checks: Sequence[Row]) -> list[str]:
    """For each precision, among the checks that passed."""
    largest: dict[str, dict[str, float]] = {}
    for check in checks:
        if check["passed"]:
            by_kernel = largest.setdefault(check["precision"], {})
            by_kernel[check["engine"]] = max(by_kernel.get(check["engine"], 0), check["error"])
    return [
        f"largest errors that passed in {precision}: "
        + ", ".join(f"{kernel} {error:.0e}" for kernel, error in by_kernel.items())
        for precision, by_kernel in largest.items()
    ]


def _mismatches(checks: Sequence[Row]) -> list[str]:
    return [
        f"wrong: {_name(check)}: error {_error(check)}, allowed {check['tolerance']:.0e}"
        for check in checks
        if not check["passed"] and not check["failure"]
    ]


def _failures(checks: Sequence[Row]) -> list[str]:
    """One line for each reason, since a broken library fails every case alike."""
    names: dict[str, list[str]] = {}
    for check in checks:
        if check["failure"]:
            names.setdefault(check["failure"], []).append(_name(check))
    return [f"did not run: {listing(alike, most=2)}: {why}" for why, alike in names.items()]


def _refusals(refusals: Sequence[Row]) -> list[str]:
    names: dict[str, list[str]] = {}
    for refusal in refusals:
        names.setdefault(refusal["reason"], []).append(_name(refusal))
    return [f"refused: {listing(alike, most=2)}: {why}" for why, alike in names.items()]


def _at_most(lines: list[str]) -> list[str]:
    if len(lines) <= MOST_LISTED:
        return lines
    return [*lines[:MOST_LISTED], f"... and {len(lines) - MOST_LISTED} more"]


def _name(check: Row) -> str:
    how = [check[key] for key in ("case", "engine", "algorithm", "precision") if check.get(key)]
    if check["layout"] == "nhwc":
        how.append("nhwc")
    return f"{check['type']} ({', '.join(how)})"


def _error(check: Row) -> str:
    if check["failure"]:
        return ABSENT
    return "not finite" if check["error"] is None else f"{check['error']:.1e}"


def _ms(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3f}"
