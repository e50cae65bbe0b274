"""The README and the recipes, followed as they are printed, on a small batch for few iterations."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import layertime
from tests.gpu.conftest import card, gpu, quick, simulator_parts  # noqa: F401
from tests.gpu.helpers import REAL_GPU
from tests.helpers import assert_close
from tests.manual import text_of
from tests.readers.onnx.graphs import Graph
from tests.simulator.commands import command_on

pytestmark = pytest.mark.skipif(
    os.name != "posix" or not shutil.which("git"), reason="needs sh and git"
)

COMMIT = "git add . && git -c user.name=a -c user.email=a@example.com commit -qm model"
INSTALLING = ("make ", "pip ")  # the only lines that are not run
SMALL = {"batch": 2, "iterations": 3}
TIMING = ("time", "compare", "sweep", "explain")


def save_model(filters, path="model.onnx"):
    """Gives its first weights."""
    g = Graph(x=(1, 3, 8, 8))
    weights = g.random.uniform(-filters, filters, (filters, 3, 3, 3))
    y = g.Conv("x", g.store(weights), name="/layer1/layer1.0/conv1/Conv")
    y = g.Flatten(g.GlobalAveragePool(g.Relu(y)))
    g.Gemm(y, g.weights(5, filters), transB=1, name="/fc/Gemm")
    Path(f"{path}.data").unlink(missing_ok=True)
    g.save(path=path, save_as_external_data=True, location=f"{path}.data", size_threshold=0)
    return weights


def steps_in(page):
    """Each Python block and each line for the shell, in order, with its language."""
    for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```", text_of(page), re.M | re.S):
        if language == "python":
            yield language, block
            continue
        prompt = {"sh": "", "console": r"\$ "}[language]
        for line in re.findall(rf"^ *{prompt}(\S.*)", block, re.M):
            if not line.startswith(INSTALLING):
                yield "sh", line


def made_small(words):
    if words[0] not in TIMING or "-model" not in words:
        return words
    # More processes are only more iterations.
    for name, count in (SMALL | ({"repeats": 2} if "-repeats" in words else {})).items():
        at = words.index(f"-{name}") if f"-{name}" in words else len(words)
        words = [*words[:at], f"-{name}", str(count), *words[at + 2 :]]
    return words


@pytest.fixture
def shell(cli, tmp_path_factory):
    """Runs a line in the scratch folder, and keeps its variables for the next."""
    home = tmp_path_factory.mktemp("shell")
    (home / "variables").touch()

    def run(line):
        script = f'. "$HOME/variables"\n{line}\nexport -p > "$HOME/variables"'
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}
        return subprocess.check_output(["sh", "-aec", script], env=environment, text=True)

    return run


@pytest.fixture
def old_weights(shell):
    """The scratch folder becomes a repository, whose model.onnx has changed since origin/main."""
    weights = save_model(filters=4)
    shell(f"git init -q . && {COMMIT} && git update-ref refs/remotes/origin/main HEAD")
    save_model(filters=8)
    return weights


@pytest.fixture
def follow(cli, shell, request):
    """Runs a line, and gives the words that the shell has made of it if it is our command."""

    def device_for(words):
        if not {"-gpu", "-devices"} & set(words):
            return contextlib.nullcontext()
        request.getfixturevalue("quick")
        if REAL_GPU:
            return contextlib.nullcontext()
        return command_on(request.getfixturevalue("card"), words)

    def run(line):
        if not line.startswith("layertime "):
            shell(line)
            return None
        words = made_small(shell(line.replace("layertime", r"printf '%s\n'", 1)).splitlines())
        files = [Path(words[i + 1]) for i, word in enumerate(words) if word in ("-output", "-plot")]
        for file in files:
            file.unlink(missing_ok=True)
        with device_for(words):
            done = cli("", *words)
        if "-fail-if-slower" in words:  # so short a race may end in any verdict
            assert done.out, f"{line}\n{done.err}"
        else:
            assert done.status == 0 and (done.out or files), f"{line}\n{done.err}"
        assert all(file.stat().st_size for file in files), line
        return words

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_every_command_and_block_runs(page, cli, follow, old_weights, plugins, monkeypatch):
    save_model(filters=6, path="changed.onnx")
    follow("layertime time -model lenet -backward caffe -output caffe-time.log")
    for name in TIMING:
        function = getattr(layertime, name)
        monkeypatch.setattr(
            layertime, name, lambda *args, f=function, **flags: f(*args, **flags | SMALL)
        )
    scope, lacking = {}, None
    for language, step in steps_in(page):
        try:
            exec(step, scope) if language == "python" else follow(step)
        except pytest.skip.Exception as skip:  # the other lines need no card
            lacking = skip
    if lacking:
        raise lacking


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_no_command_is_overlooked(page):
    shown = re.findall(r"^[ $]*(layertime \w+(?: +[-*#].*| \S+\.json.*)?)$", text_of(page), re.M)
    assert shown and shown == [step for _, step in steps_in(page) if step.startswith("layertime ")]


def test_the_old_model_keeps_its_own_external_data(follow, old_weights):
    words = next(filter(None, (follow(line) for _, line in steps_in("docs/recipes.md"))))
    old = layertime.Net(words[words.index("-model") + 1])
    assert_close(old.params["layer1.0.conv1"][0].data, old_weights)
    assert "main/model.onnx" in Path("comment.md").read_text(encoding="utf-8")
