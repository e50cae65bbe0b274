"""`layertime check`"""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.engines import is_plugin
from layertime.errors import RunError
from layertime.functions.request import one_fusion
from layertime.measure.check import Findings, check_device
from layertime.reports.pages.check import bug_report, check_document
from layertime.units import listing
from layertime.version import VERSION


@f.command(
    "check",
    ("", "-gpu 0", "-gpu 0 -conv cudnn -precision fp16"),
    f.DEVICE,
    f.ENGINE,
    f.PLUGINS,
    f.output_flags(f.OVERVIEW_FORMATS),
)
def check(**flags: Any) -> None:
    """Compare this device's kernels with the plain version.

    All engines and precisions run, unless -conv or -precision names one. On a GPU, so do both
    layouts, unless -layout names one, all plain layers and a test of the timers. -fuse runs only
    the fused kernels, and -fuse off only the others.
    """
    output = Output(flags, f.OVERVIEW_FORMATS)
    options = f.device_options(flags, output.console)
    precision = options.precision if flags["precision"] else None
    fuse = one_fusion(flags["fuse"])
    with output.console as console:
        report = _json_form(check_device(options, precision, console.progress, fuse))
    content = report | {"bug_report": bug_report(report)}
    output.overview(check_document(report), content, report["checks"])
    if causes := _failures(report):
        raise RunError(" ".join(causes), remedy=_remedy(report))


def _remedy(report: dict[str, Any]) -> str:
    failed = [row for row in report["checks"] if not row["passed"]]
    engines = dict.fromkeys(row["engine"] for row in failed)
    are_plugins = all(map(is_plugin, engines))
    if failed and are_plugins and all(timer["passed"] for timer in report["timers"]):
        cases = listing(list(dict.fromkeys(f'"{row["case"]}"' for row in failed)), most=4)
        return (
            f"Fix {listing(list(engines))} for {cases}, or have `supports` turn such layers down."
        )
    return (
        "Do not trust times from what failed. Follow the report's advice, if any, or update the "
        "device's driver and libraries; if it persists, report it."
    )


def _json_form(findings: Findings) -> dict[str, Any]:
    checks = [
        {
            "type": case.type,
            "case": case.title,
            "engine": found.engine,
            "precision": found.precision,
            "layout": found.layout,
            "error": _finite(found.error),
            "tolerance": found.tolerance,
            "passed": found.passed,
            "algorithm": found.algorithm or None,
            "failure": found.failure or None,
        }
        for case, found in findings.checks
    ]
    timers = [
        {
            "what": timer.what,
            "known_ms": 1e3 * timer.known,
            "measured_ms": _finite(1e3 * timer.measured),
            "allowed_ms": 1e3 * timer.allowed,
            "passed": timer.passed,
        }
        for timer in findings.timers
    ]
    machine = findings.machine | {"layertime": VERSION}
    return {
        "machine": machine,
        "checks": checks,
        "timers": timers,
        "refusals": [asdict(refusal) for refusal in findings.refusals],
        "problems": findings.problems,
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _failures(report: dict[str, Any]) -> list[str]:
    causes = []
    for key, noun in (("checks", "checks"), ("timers", "tests of the timers")):
        if failed := sum(not row["passed"] for row in report[key]):
            causes.append(f"{failed} of {len(report[key])} {noun} failed.")
    return causes + list(report["problems"])
