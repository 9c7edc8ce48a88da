import os
import subprocess
import sys
import time

from benchmarks.gpu_report import Step, run_steps
from tests.support import ROOT


def python(code):
    return [sys.executable, "-c", code]


def test_it_goes_on_past_a_failure_a_hang_and_a_missing_tool(tmp_path):
    late = tmp_path / "late"
    hang = ["sh", "-c", 'echo before the hang; (sleep 1; touch "$0") & sleep 600', str(late)]
    steps = [
        Step("first", python("import sys; sys.exit('a reason')"), 100),
        Step("second", hang, 0.5),
        Step("third", ["unused"], 1, "it is not installed"),
        Step("fourth", [str(tmp_path / "missing")], 1),
        Step("fifth", python("print('a result')"), 100),
    ]
    with open(tmp_path / "report", "a") as report:
        assert not run_steps(steps, 60, report)
        assert run_steps(steps[2:5:2], 60, report)
    text, summary = (tmp_path / "report").read_text().split("===== summary\n")[:2]
    assert text.index("\na reason") < text.index("\nbefore the hang") < text.index("\na result")
    outcomes = ["FAILED with status 1", "FAILED: out of time", "skipped: it is not", "FAILED to start", "ok"]
    for step, outcome, line in zip(steps, outcomes, summary.splitlines(), strict=False):
        assert line.startswith(f"{step.name}: {outcome}")
    time.sleep(1.2)
    assert not late.exists()  # the hung step's children were ended with it


def test_without_time_or_a_card_it_still_leaves_one_file(tmp_path):
    command = [sys.executable, ROOT / "bin" / "gpu-report", "new/folder", "--minutes", "0.01"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PIP_NO_INDEX": "1"}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    (report,) = (tmp_path / "new/folder").iterdir()
    assert finished.returncode == 1 and report.name in finished.stdout
    summary = report.read_text().split("===== summary")[1]
    assert all(name in summary for name in ("selfTest: FAILED", "benchmark", "PyTorch", "memcheck", "GPU tests"))
