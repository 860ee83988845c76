"""The real TensorBoard and W&B libraries, the latter offline."""

import json
import os
import signal
import time
from importlib.util import find_spec

import pytest

import grpo
from grpo.experiments.ablation.runs import plan_runs
from grpo.experiments.ablation.spec import load_spec
from grpo.tracking import trackers
from grpo.tracking.settings import LoggingSettings
from grpo.tracking.trackers import Trackers
from tests.support.reports import write_run
from tests.support.runs import tiny_config

pytestmark = pytest.mark.skipif(not (find_spec("wandb") and find_spec("tensorboard")), reason="needs both loggers")
KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    for place in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{place}_DIR", str(tmp_path / "home"))


@pytest.fixture
def run(tmp_path):
    folder = write_run(tmp_path / "run", "logging.group=sweep", reward=1.0)
    (folder / "logs").mkdir()
    facts = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(facts | {"started": "2026"}))
    return folder


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(tag)]


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-*/*.wandb")
    data, place = path.read_bytes(), 7  # LevelDB's log format. The file is smaller than one of its blocks.
    while place < len(data):
        end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
        yield Record.FromString(data[place + 7 : end])
        place = end


def test_tensorboard_follows_the_logs_and_a_resume_doubles_nothing(run):
    for step in (5, 6):
        with Trackers(LoggingSettings(tensorboard=True), run, pytest.fail), (run / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "reward/mean": step / 4, "entropy": None}) + "\n")
    assert scalars(run, "reward/mean") == [(step, step / 4) for step in range(1, 7)]
    assert scalars(run, "eval/reward/mean") == [(0, 0), (2, 0.5), (4, 1)]


def test_wandb_gets_the_metrics_and_the_group_and_the_folder_gets_no_key(run):
    with Trackers(LoggingSettings(wandb=True), run, pytest.fail):
        pass
    records = list(wandb_records(run))
    assert {(r.run.project, r.run.run_group, r.run.display_name) for r in records if r.HasField("run")} == {
        ("grpo", "sweep", "run")
    }
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    assert [(row["step"], row["reward/mean"]) for row in rows if "step" in row] == [(n, n / 4) for n in range(1, 5)]
    assert [row["eval/step"] for row in rows if "eval/step" in row] == [0, 2, 4]
    assert [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []


def test_an_ablations_runs_share_a_group(tmp_path):
    runs = plan_runs(load_spec("kl-placement", ["logging.wandb=true"], print), pytest.fail)
    placed = [run.placed_in(tmp_path / "mine").logging for run in runs]
    assert {logging.group for logging in placed} == {"mine"}
    assert len({logging.name for logging in placed}) == 9


def test_a_logger_that_hangs_is_ended(run, monkeypatch):
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.5)
    notes = []
    with Trackers(LoggingSettings(tensorboard=True), run, notes.append) as both:
        os.kill((process := both.processes["tensorboard"]).pid, signal.SIGSTOP)
        time.sleep(0.1)
        both.check()
    assert process.poll() == -signal.SIGKILL
    assert "did not finish in time" in notes[0]


def test_a_logger_that_fails_does_not_stop_training(tiny, tmp_path, capsys):
    config = tiny_config(tiny(), tmp_path) | {"logging": {"tensorboard": True, "wandb": True, "project": "a/b"}}
    result = grpo.train(config, ["rollout.engine=transformers"])
    assert "logging.wandb: wandb failed: see" in capsys.readouterr().err
    assert "a/b" in (result.output_dir / "logs" / "wandb.log").read_text()
    expected = [(row["step"], pytest.approx(row["grad_norm"])) for row in result.metrics]
    assert scalars(result.output_dir, "grad_norm") == expected
