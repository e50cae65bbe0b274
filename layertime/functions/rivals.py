"""The rivals that the lists make: `devices`, `conv`, `precision`, `layout`, `launch`, `fuse`."""

from __future__ import annotations

from dataclasses import replace

from layertime import arguments
from layertime.engines import engine_names
from layertime.errors import InputError
from layertime.functions.request import Request, fusions, listed
from layertime.measure.rivals import Rival, combine_rivals
from layertime.options import device_kind


def rivals_of(request: Request, engines_by_default: bool) -> list[Rival]:
    base = replace(request, conv=None, precision="fp32", layout=None, launch=None).device_options()
    gpus = [_gpu_of(device) for device in listed(request.devices)]
    if gpus and base.gpu is not None:
        raise InputError("Give -gpu or -devices, not both.")
    gpus = gpus or [base.gpu]
    engines = _names("-conv", request.conv)
    precisions = _names("-precision", request.precision) or ["fp32"]
    layouts, launches = _names("-layout", request.layout), _names("-launch", request.launch)
    switches = fusions(request.fuse)
    nothing_else_varies = not (
        gpus[1:] or precisions[1:] or layouts[1:] or launches[1:] or switches[1:]
    )
    if engines_by_default and not engines and nothing_else_varies:
        engines = list(engine_names(device_kind(gpus[0]), precisions[0]))
    return combine_rivals(
        base, gpus, engines or [None], precisions, layouts or [None], launches or [None], switches
    )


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
