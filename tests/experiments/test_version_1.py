"""An ablation folder that an earlier release wrote, kept in version_1 beside this file. It must stay as it is.

The arm k3 finished, and k1 was interrupted after the first of its two steps. expected-summary.json is from the same
release and the same spec, without the interruption. The paths in each config.yaml were made relative, and the
processes' logs were removed. The model, the data and the reward are those of tests/runs/version_1.
"""

import json
import shutil
from pathlib import Path

import pytest

from grpo.experiments.ablation.command import run_ablation
from grpo.experiments.report.study import read_study
from grpo.experiments.report.summary import summarise
from grpo.runs.folder import flatten
from tests.support.ablations import summary_without_times
from tests.support.runs import ROOT


@pytest.fixture(autouse=True)
def copy_of_version_1(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "runs" / "version_1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    for config in tmp_path.glob("out/runs/*/*/config.yaml"):  # absolute again, as they were written
        config.write_text(config.read_text().replace("../../../..", str(tmp_path)))
    monkeypatch.chdir(tmp_path)


@pytest.mark.quick
def test_it_is_summarised_as_it_stands(no_notes):
    summary = summarise(read_study([Path("out")]))
    assert [(run.arm, run.status, run.steps) for run in summary.runs] == [
        ("k3", "finished", 2),
        ("k1", "interrupted", 1),
    ]
    assert [(arm.baseline, arm.provisional) for arm in summary.arms] == [(None, False), ("k3", True)]


def test_it_resumes_and_reports_what_that_release_would_have(warm_processes):
    finished = {path: path.read_bytes() for path in Path("out/runs/k3").rglob("*") if path.is_file()}
    lines, succeeded = run_ablation("spec.yaml", [], resume=True, allow_changes=False, dry=False)
    assert succeeded
    assert {path: path.read_bytes() for path in finished} == finished
    assert [resume["step"] for resume in json.loads(Path("out/runs/k1/seed-0/run.json").read_text())["resumes"]] == [1]
    expected = dict(flatten(json.loads(Path("expected-summary.json").read_text()) | {"time": None}))
    found = dict(flatten(summary_without_times(Path("out"))))
    for key, value in expected.items():
        assert found[key] == (pytest.approx(value, rel=1e-3, abs=1e-5) if isinstance(value, float) else value), key
    assert any(line.startswith("k1 against k3.") for line in lines)
    assert "Reward against KL" in Path("out/report.html").read_text()
