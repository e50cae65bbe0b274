"""What the commands do that time no net: `convert`, `models`, `device_query` and `check`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from layertime.api.listeners import Listener
from layertime.api.request import Request
from layertime.binding.memory import open_device
from layertime.errors import InputError, RunError, did_you_mean
from layertime.graph.planner import make_plan
from layertime.graph.rewritten import with_planned_inputs, with_proper_types, with_width
from layertime.measure.inspection import inspect_plan
from layertime.options.engines import is_plugin
from layertime.readers.files import bundled_nets
from layertime.readers.prototxt.printer import to_prototxt
from layertime.readers.prototxt.reader import spec_from_text
from layertime.reports.document import Document, remarks_of
from layertime.reports.formats.csv_table import Row
from layertime.reports.pages.check import bug_report, check_document
from layertime.reports.pages.overviews import device_document, models_document
from layertime.support.units import listing
from layertime.support.version import VERSION
from layertime.verify.check import Findings, check_device


@dataclass(frozen=True)
class Overview:
    """A report that is no record of timing, as a page, as JSON and as CSV."""

    document: Document
    content: dict[str, Any]
    rows: Sequence[Row]


def convert(request: Request, listener: Listener) -> str:
    request.load_plugins(listener)
    request = request.in_own_mode()
    options = request.net_options()
    spec = request.spec(options, listener)
    warnings, notes = spec.warnings, spec.notes
    # A prototxt may need flags to run at all, so without them it is printed unchecked.
    if spec.source or options.batch or options.shape or options.width != 1:
        plan = make_plan(spec, options)
        warnings, notes = tuple(plan.warnings), tuple(plan.notes)
        if not spec.source and (options.batch or options.shape):
            spec = with_planned_inputs(spec, plan)
        spec = with_width(spec, options)
    advice = []
    if options.batch_axis is not None:  # which a prototxt cannot say
        flag = f"-batch-axis {options.batch_axis}"
        advice = [f"To do the model's own work, time this net with {flag}."]
    listener.remark(list(map(str, warnings)), [*map(str, notes), *advice])
    return "".join(f"# {line}\n" for line in advice) + to_prototxt(with_proper_types(spec))


def models(request: Request, listener: Listener) -> Overview | str:
    """Every bundled net's figures, or the text of the one that is named."""
    texts = bundled_nets()
    if name := request["model"]:
        if name not in texts:
            hint = did_you_mean(name, texts) or f"There are {listing(list(texts), most=20)}."
            raise InputError(f"No bundled net is named {name}.", remedy=hint)
        return texts[name]
    options, device = request.net_options(), request.device_options()
    plans = {name: make_plan(spec_from_text(text), options) for name, text in texts.items()}
    nets = {name: inspect_plan(plan, device) for name, plan in plans.items()}
    figures = ("batch", "parameters", "forward_macs", "memory_bytes")
    rows = [
        {"name": name} | {key: getattr(net, key) for key in figures} for name, net in nets.items()
    ]
    return Overview(models_document(nets), {"models": rows}, rows)


def device_query(request: Request, listener: Listener) -> Overview:
    options = request.device_options()
    device = open_device(options)
    problems = device.load_libraries()
    machine, ceilings = device.describe(), device.ceilings()
    document = device_document(machine, ceilings, options.precision)
    document.remarks = remarks_of(problems, [])
    content: dict[str, Any] = {"machine": machine, "ceilings": ceilings, "problems": problems}
    content["precisions"] = device.precisions()
    return Overview(document, content, [machine | ceilings])


def check(request: Request, listener: Listener) -> Overview:
    request.load_plugins(listener)
    options, precision = request.device_options(), request.given.get("precision")
    findings = check_device(options, precision, listener.progress, request.fusion(), listener.say)
    report = _json_form(findings)
    if causes := _failures(report):
        listener.fail(RunError(" ".join(causes), remedy=_remedy(findings)))
    content = report | {"bug_report": bug_report(report)}
    return Overview(check_document(report), content, report["checks"])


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
