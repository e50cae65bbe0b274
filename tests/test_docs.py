"""The manual's commands run, its tables match the code, and the wheel works on its own."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import layertime
from layertime.backends.cpu.device import KERNELS
from layertime.layers.base import Layer
from layertime.options.table import OPTIONS
from tests.helpers import ROOT
from tests.manual import has_kernel, text_of, tuned_in_docs

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]


def python_in(name):
    return "\n".join(re.findall(r"```python\n(.*?)```", text_of(name), re.S))


def cpu_commands():
    """The lesson's. `test_recipes.py` runs the README's."""
    shown = text_of("docs/convolution-cost.md")
    lines = re.findall(
        r"^(?:\$ )?layertime ((?:time|compare|sweep|explain|inspect) [^#\n]*)", shown, re.M
    )
    return sorted({line.strip() for line in lines if not re.search("-gpu|-devices", line)})


@pytest.mark.slow
@pytest.mark.parametrize("line", cpu_commands())
def test_a_shown_command_runs_at_a_small_batch(cli, write, plugins, line):
    write(python_in("docs/convolution-cost.md"), "mine.py")
    line = re.sub(r"batch=\S+", "batch=1,2", line) + " -batch 2"
    line = line.replace("-model caffenet", "-model caffenet -width 0.25")
    done = cli(line if line.startswith("inspect") else f"{line} -iterations 1 -warmup 0")
    assert done.status == 0 and done.out, done.err


def test_the_commands_were_found():
    assert {line.split()[0] for line in cpu_commands()} >= {"time", "compare", "sweep", "explain"}


def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(python_in("docs/python.md"), scope)
    assert scope["result"].images_per_s > 0 and (tmp_path / "race.png").exists()


def test_the_readmes_engine_is_right(plugins):
    *definitions, race = python_in("README.md").splitlines()
    exec("\n".join(definitions), scope := {})
    assert eval(f"{race.removesuffix(')')}, batch=2, iterations=3)", scope).comparisons[0].agrees


def test_every_layer_is_listed_with_its_cpu_kernel():
    assert tuned_in_docs(1) == {
        name: has_kernel(kind, KERNELS) for name, kind in Layer.registry.items()
    }


def test_every_flag_is_documented():
    flags = {option.flag for option in OPTIONS}
    assert {
        flag for flag in flags if flag[0] == "-" and f"`{flag}" not in text_of("docs/commands.md")
    } == set()


def test_every_public_name_is_documented():
    manual = "".join(text_of(page) for page in DOCS)
    names = set(layertime.__all__) - {"__version__"}
    assert {name for name in names if not re.search(rf"(`|layertime\.){name}\b", manual)} == set()


def test_the_readme_and_the_changelog_have_this_version():
    assert re.search(r"^## (.*)", text_of("CHANGELOG.md"), re.M)[1] == layertime.__version__
    assert f"layertime-{layertime.__version__}-py3" in text_of("README.md")


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS if f"](docs/{page.name})" not in text_of("README.md")] == []


def test_the_pages_that_the_code_names_exist():
    code = "".join(text_of(file) for file in (ROOT / "layertime").rglob("*.py"))
    assert [name for name in re.findall(r"docs/\S+\.md", code) if not (ROOT / name).exists()] == []


def anchors_in(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", text_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", text_of(page)):
        assert anchor in anchors_in(page.parent / (link or page.name)), f"{link}#{anchor}"


@pytest.mark.slow
def test_the_wheel_times_a_bundled_net_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("layertime", "prototxt"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, text=True
        )

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", source)
    flags = ("--no-deps", "--no-index", "--no-compile", "--target", site)
    python("-m", "pip", "install", *flags, *tmp_path.glob("*.whl"))
    files = [path.relative_to(source) for path in (source / "layertime").rglob("*.*")]
    assert [file for file in files if not (site / file).exists()] == []
    shutil.rmtree(source)
    assert python("-c", "import layertime; print(layertime.__file__)").startswith(str(site))
    assert list(site.glob("*/layertime")) or list(site.glob("*/layertime.exe"))
    result = json.loads(
        python("-m", "layertime", "time", "-model=lenet", "-iterations=1", "-format=json")
    )
    assert result["totals"]["images_per_s"] > 0
