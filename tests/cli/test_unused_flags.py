"""A flag that can have no effect is refused."""

import pytest

import layertime
from layertime.options.table import options_of

FOR_SAVED_FILES = {"format", "output", "plot", "top", "depth", "details", "fail_if_slower"}
PLUGIN = "import layertime\nlayertime.register_layer('Same', lambda x: x)\n"


def test_saved_results_take_no_flag_of_a_run(cli, saved, write, plugins):
    write(PLUGIN, "1")
    assert cli("compare old.json new.json -top 3 -format csv").status == 0
    for option in options_of("compare").values():
        if option.name not in FOR_SAVED_FILES:
            done = cli(f"compare old.json new.json {option.flag}=1")
            assert done.status == 2 and option.flag in done.err


@pytest.mark.parametrize("keyword", sorted({*options_of("compare")} - {"model", *FOR_SAVED_FILES}))
def test_nor_do_they_in_python(saved, tmp_path, keyword):
    with pytest.raises(layertime.InputError, match=rf"{keyword}\S* (has no effect|cannot change)"):
        layertime.compare(tmp_path / "old.json", tmp_path / "new.json", **{keyword: 1})


@pytest.mark.parametrize(
    "line",
    [
        "report old.json -batch 10",
        "report old.json new.json -batch 4",
        "models lenet -format json",
        "models lenet -model vgg16",
    ],
)
def test_other_commands_refuse_theirs(cli, saved, line):
    done = cli(line)
    assert done.status == 2 and "has no effect" in done.err and line.split()[-2] in done.err
