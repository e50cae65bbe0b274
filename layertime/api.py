"""The public names. The package imports this file when one of them is first used."""

from layertime.errors import InputError, Interrupted, LayertimeError, RunError
from layertime.functions.compare import compare
from layertime.functions.explain import explain
from layertime.functions.inspect import inspect
from layertime.functions.report import load_result, report
from layertime.functions.sweep import sweep
from layertime.net import Net, time_net
from layertime.options import TEST, TRAIN
from layertime.plugins.registering import register_engine, register_layer
from layertime.plugins.stages import stage
from layertime.pytorch import from_torch
from layertime.results.files import save_result
from layertime.results.result import Result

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
