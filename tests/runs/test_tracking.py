"""The real TensorBoard and W&B libraries, the latter offline."""

import json
import os
import signal
import string
from importlib.util import find_spec

import pytest

import grpo
from grpo.config.sections import LoggingSettings
from grpo.experiments.ablation.runs import plan_runs
from grpo.experiments.ablation.spec import load_spec
from grpo.runs import tracker_process, trackers
from grpo.runs.trackers import Trackers
from tests.support.reports import sample_row, write_run
from tests.support.runs import tiny_config, write_jsonl

pytestmark = pytest.mark.skipif(not (find_spec("wandb") and find_spec("tensorboard")), reason="needs both trackers")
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


def test_tensorboard_follows_the_logs_and_a_resume_doubles_nothing(run, notes):
    for step in (5, 6):
        with Trackers(LoggingSettings(tensorboard=True), run), (run / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "reward/mean": step / 4, "entropy": None}) + "\n")
    assert scalars(run, "reward/mean") == [(step, step / 4) for step in range(1, 7)]
    assert scalars(run, "eval/reward/mean") == [(0, 0), (2, 0.5), (4, 1)]
    assert not notes


def test_wandb_gets_the_metrics_and_the_group_and_the_folder_gets_no_key(run, notes):
    with Trackers(LoggingSettings(wandb=True), run):
        pass
    assert not notes
    records = list(wandb_records(run))
    assert {(r.run.project, r.run.run_group, r.run.display_name) for r in records if r.HasField("run")} == {
        ("grpo", "sweep", "run")
    }
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    assert [(row["step"], row["reward/mean"]) for row in rows if "step" in row] == [(n, n / 4) for n in range(1, 5)]
    assert [row["eval/step"] for row in rows if "eval/step" in row] == [0, 2, 4]
    assert [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []


def test_every_name_reaches_both_trackers_as_a_metric_of_its_own(run, notes):
    in_wandb = {
        "source/a_b/reward": "source/a_b/reward",
        "source/a*b/reward": "source/a_b/reward_2",
        "source/part-*-train/reward": "source/part-_-train/reward",
        "reward/judge/5*": "reward/judge/5_",
        "source/caf\udce9/reward": "source/caf\\udce9/reward",
        "reward/Judge": "reward/Judge",
        "reward/judge": "reward/judge_2",
    }
    in_wandb |= {name: name for name in ("reward/judge.v2", f"source/é \n\0{string.punctuation.replace('*', '')}/n")}
    row = {"step": 1} | {name: number for number, name in enumerate(in_wandb)}
    for file in ("metrics.jsonl", "eval.jsonl"):
        (run / file).write_text(json.dumps(row) + "\n")
    with Trackers(LoggingSettings(tensorboard=True, wandb=True), run):
        pass
    assert not notes
    assert json.loads((run / "metrics.jsonl").read_text()) == row
    records = list(wandb_records(run))
    logged = {item.key or item.nested_key[0]: item.value_json for record in records for item in record.history.item}
    axes = {record.metric.name: record.metric.step_metric for record in records}
    for prefix in ("", "eval/"):
        for name, renamed in in_wandb.items():
            assert (logged[prefix + renamed], axes[prefix + renamed]) == (str(row[name]), f"{prefix}step")
            assert scalars(run, prefix + name.replace("\udce9", "\\udce9")) == [(1, row[name])]


def logged_tables(folder, key):
    """Each as a list of rows, from the files that W&B would upload."""
    paths = folder.glob(f"wandb/offline-*/files/media/table/{key}_*.table.json")
    tables = [json.loads(path.read_text()) for path in paths]
    rows = [[dict(zip(table["columns"], row, strict=True)) for row in table["data"]] for table in tables]
    return sorted(rows, key=lambda table: table[0]["step"])


@pytest.fixture
def sampled(run):
    """Steps 1 to 50, with samples for all but step 25, and evaluations at 0, 2 and 4."""
    write_jsonl(run / "metrics.jsonl", [{"step": step, "reward/mean": 0.5} for step in range(1, 51)])
    chat = {"prompt": [{"role": "user", "content": "é?"}], "answer": 4, "finish_reason": "length"}
    rows = [
        sample_row("easy", 1, "<b>2</b>", 1, 0.5),
        sample_row("hard", 2, "\ud800", None, rewards={"own": 2}, **chat),
    ]
    for name in ("eval-000000", "eval-000002", "eval-000004", "step-000001", "step-000002", "step-000050"):
        write_jsonl(run / "samples" / f"{name}.jsonl", rows)
    return run


def test_wandb_gets_completions_for_each_evaluation_and_for_some_steps(sampled, notes):
    with Trackers(LoggingSettings(wandb=True), sampled):
        pass
    assert not notes
    assert [table[0]["step"] for table in logged_tables(sampled, "completions")] == [1, 50]
    tables = logged_tables(sampled, "eval/completions")
    assert [table[0]["step"] for table in tables] == [0, 2, 4]
    assert {name: [row[name] for row in tables[1]] for name in tables[1][0]} == {
        "step": [2, 2],
        "source": ["easy", "hard"],
        "prompt": ["What is 1 + 1?", '[{"role": "user", "content": "é?"}]'],
        "answer": ["2", "4"],
        "completion": ["<b>2</b>", "\\ud800"],
        "reward": [1.25, None],
        "finish_reason": ["stop", "length"],
        "reward/math": [1, None],
        "reward/tidy": [0.5, None],
        "reward/own": [None, 2],
    }


def test_a_resume_sends_no_table_that_wandb_already_has(sampled, monkeypatch):
    import wandb

    def resumed(start=wandb.init, **settings):
        """Offline there is no server to hand back the summary of the earlier part."""
        started = start(**settings)
        started.summary.update({"step": 2, "eval/step": 2})
        return started

    monkeypatch.setattr(wandb, "init", resumed)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        tracker = tracker_process.WeightsAndBiases(sampled)
        for prefix, step in (("eval/", 0), ("", 1), ("eval/", 2), ("eval/", 4), ("", 50)):
            tracker.add(prefix, step, {"reward/mean": 0.5})
        tracker.close(finished=True)
    finally:
        wandb.teardown()
    assert [table[0]["step"] for table in logged_tables(sampled, "completions")] == [50]
    assert [table[0]["step"] for table in logged_tables(sampled, "eval/completions")] == [4]


def test_a_table_is_bounded_and_is_spread_over_the_whole_file(tmp_path):
    write_jsonl(path := tmp_path / "samples.jsonl", [sample_row("s", row, "x" * 5000, 1) for row in range(640)])
    path.write_bytes(b"damaged" + path.read_bytes())
    rows = tracker_process.table_rows(path, 0)
    assert [int(row["answer"]) // 2 for row in rows] == list(range(10, 640, 10))
    assert rows[0]["completion"] == f"{'x' * 1500}\n[2,000 characters left out]\n{'x' * 1500}"


def test_an_ablations_runs_share_a_group(tmp_path, notes):
    runs = plan_runs(load_spec("kl-placement", ["logging.wandb=true"]))
    placed = [run.placed_in(tmp_path / "mine").logging for run in runs]
    assert {logging.group for logging in placed} == {"mine"}
    assert len({logging.name for logging in placed}) == 9
    assert not notes


def test_a_tracker_that_hangs_is_ended(run, monkeypatch, notes):
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.5)
    with Trackers(LoggingSettings(tensorboard=True), run) as running:
        os.kill((process := running.processes["tensorboard"][0]).pid, signal.SIGSTOP)
        running.check()
    assert process.poll() == -signal.SIGKILL
    assert "did not finish in time" in notes[0]


def test_a_tracker_that_fails_does_not_stop_training(tiny, tmp_path, capsys, warm_processes):
    config = tiny_config(tiny(), tmp_path) | {"logging": {"tensorboard": True, "wandb": True, "project": "a/b"}}
    result = grpo.train(config, ["rollout.engine=transformers"])
    assert "logging.wandb: wandb failed: see" in capsys.readouterr().err
    assert "a/b" in (result.output_dir / "logs" / "wandb.log").read_text()
    expected = [(row["step"], pytest.approx(row["grad_norm"])) for row in result.metrics]
    assert scalars(result.output_dir, "grad_norm") == expected


def test_a_tracker_that_cannot_start_costs_a_note(run, notes):
    (run / "logs" / "tensorboard.log").mkdir()
    with Trackers(LoggingSettings(tensorboard=True), run):
        assert "could not be started" in notes[0]
