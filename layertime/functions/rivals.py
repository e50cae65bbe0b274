"""The rivals that the lists make: `devices`, `conv`, `precision`, `layout`, `launch`, `fuse`."""

from __future__ import annotations

from dataclasses import replace

from layertime import arguments
from layertime.engines import engine_names
from layertime.errors import InputError
from layertime.functions.request import Request, fusions, listed
from layertime.measure.rivals import Rival, combine_rivals
from layertime.options import device_kind
from layertime.spec.netspec import NetSpec


def rivals_of(
    request: Request, engines_by_default: bool, net: NetSpec | None = None
) -> list[Rival]:
    """Without -precision, each runs in the one that the net has by default on its device."""
    base = replace(request, conv=None, precision=None, layout=None, launch=None).device_options()
    gpus = [_gpu_of(device) for device in listed(request.devices)]
    if gpus and base.gpu is not None:
        raise InputError("Give -gpu or -devices, not both.")
    gpus = gpus or [base.gpu]
    engines = _names("-conv", request.conv)
    stated = _names("-precision", request.precision)
    precisions = stated or ["fp32"]

    def precision_on(gpu: int | None) -> str:
        return net.precision_on(device_kind(gpu)) if net and not stated else precisions[0]

    layouts, launches = _names("-layout", request.layout), _names("-launch", request.launch)
    switches = fusions(request.fuse)
    nothing_else_varies = not (
        gpus[1:] or precisions[1:] or layouts[1:] or launches[1:] or switches[1:]
    )
    if engines_by_default and not engines and nothing_else_varies:
        engines = list(engine_names(device_kind(gpus[0]), precision_on(gpus[0])))
    rivals = combine_rivals(
        base, gpus, engines or [None], precisions, layouts or [None], launches or [None], switches
    )
    if stated:
        return rivals
    own = [replace(rival.options, precision=precision_on(rival.options.gpu)) for rival in rivals]
    return [replace(rival, options=options) for rival, options in zip(rivals, own, strict=True)]


def with_precisions_shown(rivals: list[Rival]) -> list[Rival]:
    """Rivals may differ in that although no flag says so, and then their labels must."""
    if len({rival.options.precision for rival in rivals}) == 1:
        return rivals
    return [
        rival
        if rival.options.precision in rival.label.split()
        else replace(rival, label=f"{rival.label} {rival.options.precision}")
        for rival in rivals
    ]


def baseline_of(request: Request) -> Request:
    """Of the lists, only `fuse` has a say in the plan."""
    return replace(request, fuse=fusions(request.fuse)[:1])


def _names(flag: str, given: object) -> list[str]:
    return arguments.names(flag, listed(given))


def _gpu_of(device: object) -> int | None:
    if not isinstance(device, str):
        return arguments.count('each of -devices, unless it is "cpu",', device, 0)
    name = device.strip()
    if name.lower() == "cpu":
        return None
    number = name.lower().removeprefix("gpu").strip(" :")
    if not (number.isascii() and number.isdigit() and len(number) < 6):
        raise InputError(
            f"-devices has {name or 'an empty name'}.", remedy="Write cpu or a GPU's number: cpu,0."
        )
    return int(number)
