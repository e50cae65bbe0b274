"""The recipe for CI, run as it is printed."""

import os
import re
import shutil
import subprocess

import pytest

import layertime
from tests.helpers import ROOT, assert_close
from tests.readers.onnx.graphs import Graph

COMMIT = "git add . && git -c user.name=a -c user.email=a@example.com commit -qm model"


def save_model(filters):
    """Gives its weights."""
    g = Graph(x=(1, 3, 4, 4))
    weights = g.random.uniform(-filters, filters, (filters, 3, 1, 1))
    g.Conv("x", g.store(weights), name="conv")
    g.save(save_as_external_data=True, location="model.data", size_threshold=0)
    return weights


@pytest.mark.skipif(os.name != "posix" or not shutil.which("git"), reason="needs sh and git")
def test_the_old_model_keeps_its_own_external_data(cli, tmp_path):
    def shell(script):
        environment = {"PATH": os.environ["PATH"], "TMPDIR": str(tmp_path)}
        return subprocess.check_output(["sh", "-ec", script], env=environment, text=True)

    old_weights = save_model(filters=2)
    shell(f"git init -q . && {COMMIT} && git update-ref refs/remotes/origin/main HEAD")
    os.remove("model.data")
    save_model(filters=3)
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    recipe = re.findall(r"```sh\n(.*?)```", page, re.S)[0]
    said = shell(f'layertime() {{ printf "%s\\n" WORDS "$@"; }}\n{recipe}')
    words = said.partition("WORDS\n")[2].splitlines()
    old = layertime.Net(words[words.index("-model") + 1])
    assert_close(old.params["conv"][0].data, old_weights)
    cli("", *words, "-iterations", 3)  # so short a race may end in any verdict
    assert "main/model.onnx" in (tmp_path / "comment.md").read_text(encoding="utf-8")
