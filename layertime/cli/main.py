"""The entry point. It imports nothing slow until it can catch Ctrl-C."""

import os
import sys


def run(words: list[str]) -> int:
    """Run a command line and give its exit status."""
    from layertime.cli.dispatch import dispatch

    return dispatch(words)


def main() -> None:
    try:
        from layertime.support import interrupts

        interrupts.catch()
    except KeyboardInterrupt:
        sys.exit(130)
    try:
        from layertime.support.streams import occupy_closed_descriptors

        occupy_closed_descriptors()
        # For an OpenBLAS whose limit the CPU backend cannot reach, such as Debian's.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
        status = run(sys.argv[1:])
        interrupts.ignore()
    except KeyboardInterrupt:  # before the command began, or after it had ended
        status = interrupts.exit_status()
    sys.exit(status)
