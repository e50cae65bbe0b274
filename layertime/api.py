"""The public names. The package imports this file when one of them is first used."""

from layertime.errors import InputError, LayertimeError, RunError
from layertime.net import Net, time_net
from layertime.options import TEST, TRAIN
from layertime.plugins.registering import register_engine, register_layer
from layertime.plugins.stages import stage
from layertime.pytorch import from_torch
from layertime.results.files import load_result, save_result
from layertime.results.result import Result

__all__ = [
    "TEST",
    "TRAIN",
    "InputError",
    "LayertimeError",
    "Net",
    "Result",
    "RunError",
    "from_torch",
    "load_result",
    "register_engine",
    "register_layer",
    "save_result",
    "stage",
    "time_net",
]
