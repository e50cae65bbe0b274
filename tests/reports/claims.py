"""Checks each claim that `explain` prints against the work declared in its JSON."""

import re

from layertime.support.units import bytes_text, count_text

PURPOSE = "forward|(?:weight|data|first input's|second input's) gradient"
GEMM_ROW = rf"^((?:{PURPOSE})[a-z0-9, ]*?)" + 4 * r" +([\d,]+)" + "$"


def accounted_for(run):
    """The shares of a lone layer's time, worked out again from the JSON alone."""
    layer, ceilings = run["layers"][-1], run["ceilings"]
    ms, total = {"compute": 0, "memory": 0}, 0
    for timing in filter(None, (layer["forward"], layer["backward"])):
        total += timing["mean_ms"]
        for name, work in timing["stage_work"].items():
            taken = timing["mean_ms"] if name == "all" else timing["stages_ms"][name]
            known = not work["may_execute_fewer"]
            compute = 1e3 * work["flops"] / ceilings["gemm_flops_per_s"] if known else 0
            memory = 1e3 * work["bytes"] / ceilings["memory_bytes_per_s"]
            if max(compute, memory) <= 2 * taken:
                ms["compute" if compute > memory else "memory"] += min(max(compute, memory), taken)
    return {name: part / total for name, part in ms.items()}


def _says(prose, pattern, value):
    """Whether the number there is `value`, to as many digits as it has."""
    written = re.search(pattern, prose)[1]
    return abs(float(written) - value) <= 0.5001 * 10 ** -len(written.partition(".")[2])


def check_claims(text, report):
    run, prose = report["runs"][0], " ".join(text.split())
    layer = run["layers"][-1]
    forward, backward = layer["forward"], layer["backward"]
    timings = [forward, backward] if backward else [forward]
    for each in report["runs"]:
        _check_declaration(each["layers"][-1])

    assert ("Forward has nothing to do" in prose) == (forward["bytes"] == 0)
    assert ("does no arithmetic" in prose) == (forward["bytes"] > 0 == forward["flops"])
    assert (" MACs, or " in prose) == (report["macs"] > 0)
    if forward["flops"]:
        assert f"{count_text(forward['flops'])} FLOPs" in prose
        assert f"on {bytes_text(forward['bytes'])}:" in prose
        assert _says(prose, r"([\d.]+) FLOPs a byte", forward["flops"] / forward["bytes"])
        balance = run["ceilings"]["gemm_flops_per_s"] / run["ceilings"]["memory_bytes_per_s"]
        assert _says(prose, r"breaks even at ([\d.]+\d)", balance)
    if "with their scratch" in prose:
        moved = sum(work["bytes"] for work in forward["stage_work"].values())
        assert _says(prose, r"([\d.]+) executed FLOPs a byte", forward["executed_flops"] / moved)
    if "× the time" in prose:
        assert _says(prose, r"([\d.]+)× the time", backward["mean_ms"] / forward["mean_ms"])
    assert ("Backward does not run" in prose) == (backward is None)
    if found := re.search(r"gradients for its ([a-z ]+)[,.]", prose):
        assert (
            found[1].replace("input", "data").replace("unfrozen ", "").split(" and ")
            == layer["gradients"]
        )
    if "× the FLOPs" in prose:
        assert _says(prose, r"([\d.]+)× the FLOPs", backward["flops"] / forward["flops"])

    declared = [g for t in timings for work in t["stage_work"].values() for g in work["gemms"]]
    shown = [
        (purpose, *(int(size.replace(",", "")) for size in sizes))
        for purpose, *sizes in re.findall(GEMM_ROW, text, re.M)
    ]
    assert shown == [(g["purpose"], g["m"], g["n"], g["k"], g["count"]) for g in declared]
    assert [g for g in report["gemms"] if g["runs"]] == declared
    _check_copies(prose, report, layer, timings)
    _check_limit(prose, report, layer)
    _check_engines(prose, report)


def _check_declaration(layer):
    """A kernel times the stages that it declares and no others, and their FLOPs add up."""
    for timing in filter(None, (layer["forward"], layer["backward"])):
        work = timing["stage_work"]
        assert work.keys() - {"all"} == timing["stages_ms"].keys() - {"wait"}
        assert timing["executed_flops"] in (None, sum(stage["flops"] for stage in work.values()))
        for stage in work.values():
            products = [2 * g["m"] * g["n"] * g["k"] * g["count"] for g in stage["gemms"]]
            assert not products or sum(products) == stage["flops"]


def _check_copies(prose, report, layer, timings):
    timed, is_plain = layer["forward"]["stages_ms"], layer["engine"] == "plain"
    convolves = "onvolution" in layer["type"]
    spreads = "Deconvolution" in layer["type"]
    says_im2col = "im2col inflates" in prose or "im2col copies" in prose
    assert says_im2col == ("im2col" in timed or (is_plain and convolves and not spreads))
    assert ("which col2im adds" in prose) == ("col2im" in timed or (is_plain and spreads))
    if found := re.search(r"inflates the input ([\d.]+)×", prose):
        assert abs(float(found[1]) - report["column_bytes"] / report["input_bytes"]) <= 0.05
    if "nothing is copied" in prose:
        assert all(
            t["stages_ms"].keys().isdisjoint({"im2col", "col2im", "reorder"}) for t in timings
        )
    assert (report["column_bytes"] is not None) == (
        layer["engine"] in ("im2col", "plain") and convolves
    )


def _check_limit(prose, report, layer):
    named = re.search(r"The limit is (\w+)", prose)
    assert (named and named[1]) == report["limit"]
    if layer["forward"]["launch_ms"] is None:
        shares = accounted_for(report["runs"][0])
        largest = max(shares, key=shares.get)
        assert report["limit"] == (largest if shares[largest] >= 0.45 else None)
        assert "launch" not in prose
    explains = "No one limit" in prose or "No limit is shown" in prose
    assert ("plain version" in prose) == (explains and layer["engine"] == "plain")
    assert ("transcendental" in prose) == (explains and bool(layer["functions"]))
    assert ("several passes" in prose) == (explains and "several_passes" in layer["traits"])


def _check_engines(prose, report):
    means = {}
    for run in report["runs"]:
        layer = run["layers"][-1]
        means[layer["engine"]] = sum(
            t["mean_ms"] for t in (layer["forward"], layer["backward"]) if t
        )
    assert len(means) == len(report["runs"]) and means.keys().isdisjoint(report["fallbacks"])
    if found := re.search(r"(\w+) takes (?:under )?\d+% of the time of (\w+)", prose):
        assert found[2] == next(iter(means)) and means[found[1]] < means[found[2]]
