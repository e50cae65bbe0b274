"""The public names. The package imports this file when one of them is first used."""

# ruff: noqa: F401
# mypy: implicit-reexport
from layertime.api.functions import compare, explain, inspect, load_result, report, sweep, time
from layertime.api.net import Net, time_net
from layertime.api.pytorch import from_torch
from layertime.errors import InputError, Interrupted, LayertimeError, RunError
from layertime.options.records import TEST, TRAIN
from layertime.plugins.kernels import stage
from layertime.plugins.registering import register_engine, register_layer
from layertime.results.result import Result
from layertime.saved.files import save_result
