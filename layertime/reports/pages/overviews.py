"""What the commands that time no net say: `inspect`, `models` and `device_query`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from layertime.graph.remarks import little_remains
from layertime.options.engines import INT8
from layertime.reports.document import ABSENT, Document, Table, Text, output_text, remarks_of
from layertime.reports.pages.header import (
    LIBRARY_NAMES,
    fusion_facts,
    inference_fact,
    left_out_facts,
    model_facts,
)
from layertime.reports.view import View, planned_layers
from layertime.results.explanation import Inspection, PlannedLayer
from layertime.support.units import (
    batch_text,
    bytes_text,
    count_text,
    listing,
    number_text,
    plural,
    share_of_batch,
)


def inspection_document(net: Inspection, view: View) -> Document:
    view, rows = view.for_net(len(net.layers)), []
    for layer in planned_layers(net.layers, view):
        computed = {"data": layer.data_gradient, "parameters": layer.parameter_gradient}
        gradients = [name for name, is_computed in computed.items() if is_computed]
        rows.append(
            [
                layer.name,
                layer.type,
                output_text(layer.shape),
                *_counts(layer),
                ", ".join(gradients) or ABSENT,
            ]
        )
    mark = " (partial net)" if net.skipped else ""
    footer = [[f"total{mark}", "", "", *_counts(net), ""]]
    headers = ["layer", "type", "output", "parameters", "forward MACs", "gradients"]
    parts = listing([f"{bytes_text(size)} of {purpose}" for purpose, size in net.memory.items()])
    macs = net.forward_macs // (net.batch or 1)
    summary = [
        f"Forward takes {macs:,} MACs {share_of_batch(net.batch)}{mark}.",
        f"Timing needs about {bytes_text(net.memory_bytes)}{mark}: {parts}.",
    ]
    if in_int8 := [layer.name for layer in net.layers if layer.precision == INT8]:
        summary.append(f"In int8: {listing(in_int8, most=8)}. Any other layer runs in fp32.")
    count = sum(len(layer.members) or 1 for layer in net.layers)
    title = f"{net.name}{mark}, {batch_text(net.batch)}, {plural(count, 'layer')}"
    if little_remains(net.kept, len(net.skipped)):
        total = net.kept + len(net.skipped)
        title = (
            f"Only {net.kept:,} of {total:,} layers of {net.name}{mark}, {batch_text(net.batch)}"
        )
    table = Table("", headers, rows, (0, 1, 2, 5), footer, drop_order=("gradients", "type"))
    facts = left_out_facts(net.skipped) + model_facts(net)
    has_gradients = any(layer.data_gradient or layer.parameter_gradient for layer in net.layers)
    if net.exported_for_inference and not has_gradients:
        facts.append(inference_fact([net.name]))
    return Document(
        title,
        facts + fusion_facts(net.fuse, [x.members for x in net.layers]),
        [table, *view.legend, Text(summary)],
        remarks_of(net.warnings, net.notes),
    )


def _counts(of: Inspection | PlannedLayer) -> list[str]:
    return [f"{count:,}" if count else ABSENT for count in (of.parameters, of.forward_macs)]


def models_document(nets: Mapping[str, Inspection]) -> Document:
    rows = [
        [
            name,
            output_text(net.layers[0].shape),
            str(len(net.layers)),
            count_text(net.parameters),
            count_text(net.forward_macs / (net.batch or 1)),
            bytes_text(net.memory_bytes),
        ]
        for name, net in nets.items()
    ]
    headers = ["name", "input", "layers", "parameters", "MACs an image", "memory"]
    hint = Text(
        ["Time one with `layertime time -model NAME`; print one with `layertime models NAME`."]
    )
    table = Table("", headers, rows, (0, 1), drop_order=("layers", "memory", "input"))
    return Document("Bundled nets", [], [table, hint])


def device_document(
    machine: Mapping[str, Any], ceilings: Mapping[str, float], precision: str
) -> Document:
    facts = []
    for key, value in machine.items():
        if key.endswith("_bytes"):
            facts.append((key.removesuffix("_bytes").replace("_", " "), bytes_text(value)))
        elif key.endswith("_mhz"):
            facts.append((key.removesuffix("_mhz").replace("_", " "), f"{value} MHz"))
        elif key not in ("device", "name"):
            facts.append((LIBRARY_NAMES.get(key, key.replace("_", " ")), str(value or "not found")))
    rows = [
        [f"GEMM in {precision}", number_text(ceilings["gemm_flops_per_s"] / 1e9), "GFLOP/s"],
        ["memory, read + written", number_text(ceilings["memory_bytes_per_s"] / 1e9), "GB/s"],
        ["starting one piece of work", number_text(ceilings["call_overhead_s"] * 1e6), "µs"],
    ]
    if in_fp32 := ceilings.get("fp32_gemm_flops_per_s"):
        rows.insert(1, ["GEMM in fp32", number_text(in_fp32 / 1e9), "GFLOP/s"])
    table = Table("", ["measured ceiling", "", ""], rows, (0, 2))
    return Document(f"{machine['device']}: {machine['name']}", facts, [table])
