"""`make gpu-report`"""

import getpass
import importlib
import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

DEVICE = {
    "machine": {"name": "Some GPU", "cuda": "13.0", "cudnn": "9.1"},
    "problems": [],
    "precisions": ["fp32", "fp16", "fp64"],
}


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_parts")


@pytest.fixture
def report_of(parts, monkeypatch, tmp_path, capsys):
    """Makes a report whose parts are these lines of Python. Gives the status, and its files."""
    script = importlib.import_module("gpu_report")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script, "GRACE_S", 0.2)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*flags, archive="gpu-report.zip", **lines):
        first, *rest = (parts.Part(name, ["-S", "-c", line], str) for name, line in lines.items())
        monkeypatch.setattr(script, "device_part", lambda *_: first)
        monkeypatch.setattr(script, "parts_for", lambda *_: rest)
        monkeypatch.setattr("sys.argv", ["gpu_report.py", *flags])
        return script.main(), files_in(archive)

    return run


def files_in(archive):
    with zipfile.ZipFile(archive) as packed:
        names = [name for name in packed.namelist() if not name.endswith("/")]
        return {os.path.basename(name): packed.read(name).decode() for name in names}


def statuses(files):
    lines = files["summary.txt"].split("\n\n")[0].splitlines()
    return {line[:28].strip(): line[28:40].strip() for line in lines}


HANG = "import signal, time; signal.signal(2, signal.SIG_IGN); print('began'); time.sleep(99)"


def test_a_crash_or_a_hang_loses_only_that_part(report_of, tmp_path):
    looks = (
        f"import zipfile; print(zipfile.ZipFile({str(tmp_path / 'gpu-report.zip')!r}).namelist())"
    )
    crash = "import os; os.kill(os.getpid(), 9)"
    status, files = report_of("--part-seconds=2", device="", crash=crash, hang=HANG, last=looks)
    assert status == 1 and list(statuses(files).values()) == [
        "passed",
        "failed",
        "failed",
        "passed",
    ]
    assert files["hang.txt"] == "began\n" and "hang.txt" in files["last.txt"]  # packed by then


def test_it_stops_when_its_time_is_up(report_of):
    status, files = report_of("--minutes=0.04", device="", slow=HANG, late="")
    assert status == 0 and list(statuses(files).values()) == ["passed", *["not reached"] * 2]
    assert "late.txt" not in files


def test_an_interrupt_keeps_the_log_of_the_part_that_hung(report_of):
    hang = HANG.replace("time.sleep", "import os; os.kill(os.getppid(), 2); time.sleep")
    status, files = report_of(device="", hang=hang, late="")
    assert status == 1 and files["hang.txt"] == "began\n" and "late.txt" not in files


def test_a_name_that_no_part_has_is_refused(report_of):
    with pytest.raises(SystemExit):
        report_of("--only=resnet-50", device="", resnet50="")


def test_without_a_card_it_stops_at_once_and_says_why(report_of):
    status, files = report_of(device="raise SystemExit('error: No driver.')", next="")
    assert status == 1 and "No driver." in files["summary.txt"] and "next.txt" not in files


def test_the_files_hold_no_path_or_user_name(report_of, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "data")
    said = f"data cannot open /srv/secret/libcudnn.so or {ROOT}/layertime/x.py"
    content = json.dumps({"layers": [{"name": "data"}], "runs": [{"warnings": [said]}]})
    _, files = report_of(device=f"print({said!r}); open('result.json', 'w').write({content!r})")
    clean = "USER cannot open libcudnn.so or x.py"
    assert files["device.txt"] == f"{clean}\n"
    assert json.loads(files["device.json"]) == json.loads(content.replace(said, clean))


def test_an_earlier_report_stays(report_of):
    report_of(device="print(1)")
    assert report_of(device="print(2)", archive="gpu-report-2.zip")[0] == 0
    assert files_in("gpu-report.zip")["device.txt"] == "1\n"


def test_it_skips_what_the_machine_lacks(parts):
    found = parts.parts_for(DEVICE | {"problems": ["no cuDNN"]}, "layertime", 0, small=False)
    skipped = (
        "caffenet-cudnn pytorch-convolutions pytorch-whole caffenet-int8 check-int8 check-tf32"
    )
    assert [part.name for part in found if part.lacks] == skipped.split()
    for part in (part for part in found if not part.lacks):
        assert part.words[part.words.index("-conv") + 1] == "im2col"


def test_the_targets_are_judged(parts):
    def timing(ms, **stages):
        return {"mean_ms": ms, "flops": 1e9, "stages_ms": stages}

    layer = {"engine": "im2col", "forward": timing(3, gemm=1, im2col=2), "backward": None}
    run = {
        "layers": [layer, {"engine": "tuned", "forward": timing(1), "backward": timing(1)}],
        "totals": {"forward_s": 0.04, "backward_s": 0.02},
        "settings": {"iterations": 10},
        "ceilings": {"gemm_flops_per_s": 1.25e12},
    }
    lines = parts.targets(
        {"caffenet-im2col": run, "pytorch-convolutions": {"races": [{"ratio": 0.9}]}}
    )
    assert [(line.split(":")[0], line.split()[-1]) for line in lines] == [
        ("Target MISSED", "0.90×."),
        ("Target met", "80%."),
        ("Target MISSED", "-16.7%."),
        ("Target not measured", "cudnn."),
    ]


def test_on_the_simulated_card_without_wcwidth_and_with_a_part_that_crashes(simulator_parts, write):
    folder = write("raise ImportError", "absent/wcwidth.py").parent
    flags = f"--small --module tests.simulator --output {folder}/r"
    flags += " --only caffenet-cudnn"
    done = subprocess.run(
        ["make", "gpu-report", f"PYTHON={sys.executable}", f"ARGS={flags}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(folder), "SIMULATED_CRASH": "cudnn -gpu=0 -output"},
        capture_output=True,
        text=True,
    )
    files = files_in(folder / "r.zip")
    assert list(statuses(files).values()) == ["passed", "failed", "passed"], done.stdout
    again = "caffenet-cudnn-eager"
    assert "3 / (Tf + Tb) =" in files[f"{again}.txt"] and files["summary.txt"] in done.stdout
    assert json.loads(files[f"{again}.json"])["settings"]["launch"] == "eager"
    assert not any(str(ROOT) in text or str(folder) in text for text in files.values())
