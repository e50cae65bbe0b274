"""`layertime convert`"""

from __future__ import annotations

from typing import Any

from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.graph.planner import make_plan
from layertime.graph.rewritten import with_planned_inputs, with_proper_types, with_width
from layertime.spec.prototxt.printer import to_prototxt

EXAMPLES = ("-model model.onnx -output net.prototxt", "-model caffenet -batch 8")
OWN = [f.flag("output", "FILE", "Write the prototxt here instead; repeatable.", multiple=True)]


@f.command("convert", EXAMPLES, f.NET, OWN)
def convert(**flags: Any) -> None:
    """Print any model as a prototxt to edit, without its weights."""
    output = Output(flags | {"format": "prototxt"}, ["prototxt"])
    request = f.request_from(flags, output.console)
    options = request.net_options()
    spec = request.spec(options, output)
    warnings, notes = spec.warnings, spec.notes
    # A prototxt may need flags to run at all, so without them it is printed unchecked.
    if spec.source or options.batch or options.shape or options.width != 1:
        plan = make_plan(spec, options)
        warnings, notes = tuple(plan.warnings), tuple(plan.notes)
        if not spec.source and (options.batch or options.shape):
            spec = with_planned_inputs(spec, plan)
        spec = with_width(spec, options)
    output.remark(list(map(str, warnings)), list(map(str, notes)))
    output.prototxt(to_prototxt(with_proper_types(spec)))
