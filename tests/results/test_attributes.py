"""In Python, the keys of the JSON are attributes."""

import layertime
from layertime.saved.json_form import to_json
from tests.helpers import conv, inputs

NET = inputs(x=(2, 3, 4, 4)) + conv("x", "y")


def assert_mirrors(value, written):
    if isinstance(written, dict):
        for key in written.keys() - {"format", "version"}:
            own = value[key] if isinstance(value, dict) else getattr(value, key)
            assert_mirrors(own, written[key])
    elif isinstance(written, list):
        for pair in zip(value, written, strict=True):
            assert_mirrors(*pair)
    else:
        assert value == written


def test_of_a_run_and_of_its_saved_copy(tmp_path):
    result = layertime.time_net(layertime.Net(NET), iterations=4, epoch_size=10)
    layertime.save_result(result, tmp_path / "run.json")
    for run in (result, layertime.load_result(tmp_path / "run.json")):
        assert_mirrors(run, to_json(result))


def test_of_an_explanation():
    explanation = layertime.explain(NET, layer="y", iterations=1)
    assert_mirrors(explanation, to_json(explanation))
