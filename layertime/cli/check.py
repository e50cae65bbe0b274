"""`layertime check`"""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from layertime.api.request import one_fusion
from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.errors import RunError
from layertime.options.engines import is_plugin
from layertime.reports.pages.check import bug_report, check_document
from layertime.support.units import listing
from layertime.support.version import VERSION
from layertime.verify.check import Findings, check_device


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
    layouts, unless -layout names one, all plain layers and a test of the timers; the defaults go
    first, and each part is reported as it ends. -fuse runs only the fused kernels, and -fuse off
    only the others.
    """
    output = Output(flags, f.OVERVIEW_FORMATS)
    options = f.device_options(flags, output.console)
    precision = options.precision if flags["precision"] else None
    fuse = one_fusion(flags["fuse"])
    with output.console as console:
        findings = check_device(
            options, precision, console.progress, fuse, lambda line: console.remark([line])
        )
    report = _json_form(findings)
    content = report | {"bug_report": bug_report(report)}
    output.overview(check_document(report), content, report["checks"])
    if causes := _failures(report):
        raise RunError(" ".join(causes), remedy=_remedy(findings))


def _remedy(findings: Findings) -> str:
    """What each plug-in's author can do, and then what to do about everything else."""
    failed: dict[str, list[str]] = {}
    for case, found in findings.checks:
        if not found.passed:
            failed.setdefault(found.engine, []).append(f'"{case.title}"')
    culprits = dict.fromkeys([*failed, *(engine for engine, _ in findings.never_ran)])
    tried = {found.engine for _, found in findings.checks}
    refusing = {refusal.engine for refusal in findings.refusals}
    remedies = []
    for engine in filter(is_plugin, culprits):
        if engine in failed:
            cases = listing(list(dict.fromkeys(failed[engine])), most=4)
            remedies.append(f"Fix {engine} for {cases}, or have `supports` turn such layers down.")
        elif engine in refusing - tried:
            remedies.append(
                f"{engine} turned down every case, so it was not tested. Let its `supports` take "
                f"more layers, or run `layertime time -conv {engine}` with the same -plugin on a "
                "model that it takes, which checks it on that model's layers."
            )
    timers_are_right = all(timer.passed for timer in findings.timers)
    if findings.problems or not timers_are_right or len(remedies) < len(culprits):
        remedies.append(
            "Do not trust times from what failed. Follow the report's advice, if any, or update "
            "the device's driver and libraries; if it persists, report it."
        )
    return " ".join(remedies)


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
        "problems": findings.problems + [sentence for _, sentence in findings.never_ran],
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _failures(report: dict[str, Any]) -> list[str]:
    causes = []
    for key, noun in (("checks", "checks"), ("timers", "tests of the timers")):
        if failed := sum(not row["passed"] for row in report[key]):
            causes.append(f"{failed} of {len(report[key])} {noun} failed.")
    return causes + list(report["problems"])
