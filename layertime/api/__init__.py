"""The public names. The package imports this file when one of them is first used."""

from layertime.api.commands import explain, inspect, load_result, report, sweep
from layertime.api.comparing import compare
from layertime.api.net import Net, time_net
from layertime.api.pytorch import from_torch
from layertime.errors import InputError, Interrupted, LayertimeError, RunError
from layertime.options.records import TEST, TRAIN
from layertime.plugins.kernels import stage
from layertime.plugins.registering import register_engine, register_layer
from layertime.results.result import Result
from layertime.saved.files import save_result

__all__ = [
    "TEST",
    "TRAIN",
    "InputError",
    "Interrupted",
    "LayertimeError",
    "Net",
    "Result",
    "RunError",
    "compare",
    "explain",
    "from_torch",
    "inspect",
    "load_result",
    "register_engine",
    "register_layer",
    "report",
    "save_result",
    "stage",
    "sweep",
    "time_net",
]
