import contextlib
import os
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

import layertime
from layertime.cli.main import run
from tests.helpers import ROOT, result_of


@pytest.fixture
def saved(tmp_path):
    """old.json, and new.json, which takes twice as long."""
    for name, mean in (("old.json", 10), ("new.json", 20)):
        layertime.save_result(result_of({"a": [mean - 0.1, mean, mean + 0.1]}), tmp_path / name)


@pytest.fixture
def redirected(cli, capsys):
    """Runs a line in this process, with stdout or stderr on a descriptor, or closed if None."""
    if os.name != "posix":
        pytest.skip("needs POSIX descriptors")

    def call(line, **streams):
        with contextlib.ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            for name, target in streams.items():
                number, file = {"stdout": 1, "stderr": 2}[name], None
                if target is not None:
                    stack.callback(os.close, before := os.dup(number))
                    stack.callback(os.dup2, before, number)
                    os.dup2(target, number)
                    file = stack.enter_context(open(number, "w", encoding="utf-8", closefd=False))
                patch.setattr(sys, name, file)
            status = run(line.split())
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def spawn(tmp_path):
    """Runs a real process in the scratch folder, and captures what is not redirected."""

    def call(command, **options):
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.run(
            command, cwd=tmp_path, env=environment, encoding="utf-8", timeout=120, **options
        )

    return call


@pytest.fixture
def shell(spawn):
    """Runs what follows `layertime` on a shell's line, redirections included."""
    if os.name != "posix":
        pytest.skip("needs a POSIX shell")
    program = f"{shlex.quote(sys.executable)} -m layertime"
    return lambda line, **options: spawn(f"exec {program} {line}", shell=True, **options)
