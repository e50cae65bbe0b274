"""layertime shows where a CNN's time goes. `docs/python.md` describes these names."""

# ruff: noqa: F403, F405
from layertime.support.version import VERSION as __version__

__all__ = [
    "TEST",
    "TRAIN",
    "InputError",
    "Interrupted",
    "LayertimeError",
    "Net",
    "Result",
    "RunError",
    "__version__",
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
    "time",
    "time_net",
]

# The command line runs this file before it can catch Ctrl-C. So nothing slow is imported here,
# not even `typing`, and the names load when they are first used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from layertime.api import *
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'layertime' has no attribute {name!r}")
        import layertime.api

        return getattr(layertime.api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
