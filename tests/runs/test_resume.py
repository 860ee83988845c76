"""Resuming the version-1 run folder that is kept beside this file. It must stay as it is."""

import errno
import fcntl
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import grpo
from grpo.config.loading import load_config
from grpo.data.order import PromptOrder
from grpo.preflight.checks import run_facts
from grpo.runs.folder import RunFolder
from grpo.runs.resume import Resume, with_saved_defaults
from tests.support.runs import plan_for, read_jsonl


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "moved"))
    return Path("run").absolute()


@pytest.fixture
def begin(run, notes):
    """Does all that a resume does before it starts any process, and returns the notes that this gave."""

    def begin(*overrides, allow_changes=False):
        overrides = ["output_dir=run", *overrides]
        notes.clear()
        with RunFolder(with_saved_defaults(load_config("run/config.yaml", overrides), run), True) as folder:
            Resume(folder, allow_changes).begin(run_facts(plan_for("run/config.yaml", overrides)))
        return "\n".join(notes)

    return begin


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_it_opens_and_goes_on_as_it_would_have(run, warm_processes):
    """It was killed after step 3, with a checkpoint at step 2. expected.jsonl is from a run that was not."""
    before = read_jsonl(run / "metrics.jsonl")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    result = grpo.train(run / "config.yaml", ["output_dir=run", "train.steps=5"], resume=True)
    assert result.metrics == read_jsonl(run / "metrics.jsonl")
    assert [row["step"] for row in result.metrics] == [1, 2, 3, 4, 5]
    assert [row["step"] for row in result.evaluations] == [0, 2, 4, 5]
    assert result.metrics[:2] == before[:2]
    for row, expected in zip(result.metrics, read_jsonl(Path("expected.jsonl")), strict=False):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    moments = load_file(run / "checkpoints" / "step-000005" / "optimizer.safetensors")
    assert {float(value) for name, value in moments.items() if name.endswith(".step")} == {5}
    facts = json.loads((run / "run.json").read_text())
    assert (facts["status"], facts["resumes"][0]["step"]) == ("finished", 2)
    best = max(result.evaluations[1:], key=lambda row: row["reward/mean"])["step"]
    assert {path.name for path in (run / "checkpoints").iterdir()} == {f"step-{step:06}" for step in (best, 5)}


def test_a_resume_may_thin_the_samples_log(run, warm_processes):
    thinning = ["logging.samples_every=2", "logging.samples_prompts=1"]
    grpo.train(run / "config.yaml", ["output_dir=run", "train.steps=5", *thinning], resume=True)
    saved = {path.stem: read_jsonl(path) for path in (run / "samples").iterdir()}
    before = {"step-000001": 8, "step-000002": 8, "eval-000000": 4, "eval-000002": 4}
    after = {"step-000004": 4, "eval-000004": 2, "eval-000005": 2}
    assert {name: len(rows) for name, rows in saved.items()} == before | after
    assert [len({row["row"] for row in saved[name]}) for name in after] == [1, 1, 1]
    assert len(read_jsonl(run / "metrics.jsonl")) == 5


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("algorithm.kl.beta=0.5", "algorithm.kl.beta: 0.04 in the run, 0.5 now"),
        ("train.learning_rate=1", "train.learning_rate"),
        ("rewards.0.weight=2", "rewards.0.weight"),
        ("rewards.1.name=repetition", "rewards.1.name"),
        ("eval.samples=3", "eval.samples"),
        ("data.train=other.jsonl", "data.train: its content has changed"),
        ("model.name=run/checkpoints/step-000002", "model.name: its content has changed"),
        ("model.reference=base", "model.reference: its content has changed"),
    ],
)
def test_a_change_that_alters_the_experiment_is_refused_by_name_unless_the_user_insists(run, begin, override, named):
    before = contents(run)
    Path("other.jsonl").write_text("".join(Path("train.jsonl").read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(grpo.InputError, match=f"(?s){named}.*--allow-changes"):
        begin(override)
    assert contents(run) == before
    assert named in begin(override, allow_changes=True)
    assert named in " ".join(json.loads((run / "run.json").read_text())["resumes"][0]["changes"])


def test_a_file_that_was_edited_in_place_is_noticed(run, begin):
    Path("reward.py").write_text(Path("reward.py").read_text() + "# mended\n")
    assert "rewards.0.function: its content has changed" in begin()
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace("3", "4"))
    with pytest.raises(grpo.InputError, match=r"data\.train: its content"):
        begin()


def test_what_only_concerns_the_running_of_it_may_change(run, begin):
    notes = begin("checkpoint.every=1", "eval.every=1", "recovery.call_timeout=9", "learner.micro_batch_tokens=64")
    assert "learner.micro_batch_tokens: None in the run, 64 now: the run will not be bit-identical" in notes
    assert not any(word in notes for word in ("every", "timeout", "experiment"))
    with pytest.raises(grpo.InputError, match=r"train\.steps is 1, and the run has done 2"):
        begin("train.steps=1")


def test_without_a_whole_checkpoint_it_starts_again_and_keeps_what_is_damaged(run, begin):
    (run / "checkpoints" / "step-000002" / "optimizer.safetensors").write_bytes(b"")
    (run / "checkpoints" / ".step-000004.abc.partial").mkdir()
    assert "step-000002 is damaged" in begin()
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["damaged-step-000002"]
    assert [read_jsonl(run / "metrics.jsonl"), read_jsonl(run / "eval.jsonl"), list((run / "samples").iterdir())] == [
        []
    ] * 3


def test_a_finished_run_is_left_alone_when_its_checkpoints_have_been_removed(run, begin):
    (run / "checkpoints" / "step-000002" / "model").rename(run / "model")
    shutil.rmtree(run / "checkpoints")
    facts = json.loads((run / "run.json").read_text()) | {"status": "finished", "model_step": 3}
    (run / "run.json").write_text(json.dumps(facts))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("  steps: 4", "  steps: 3"))
    before = contents(run)
    assert len(grpo.train("run/config.yaml", ["output_dir=run"], resume=True).metrics) == 3
    with pytest.raises(grpo.InputError, match="could only start again"):
        begin("train.steps=9")
    assert contents(run) == before


def test_a_damaged_line_in_a_log_is_reported_and_costs_no_other(run, begin):
    for name in ("eval.jsonl", "metrics.jsonl"):
        (run / name).write_text("x" + (run / name).read_text())
    with pytest.raises(grpo.InputError, match="has lost step 1"):
        begin()
    assert "eval.jsonl, line 1 is damaged" in begin(allow_changes=True)
    assert [row["step"] for name in ("eval", "metrics") for row in read_jsonl(run / f"{name}.jsonl")] == [2, 2]
    assert len((run / "logs" / "dropped-metrics.jsonl").read_text().splitlines()) == 2


def test_a_folder_that_is_in_use_foreign_or_too_new_is_refused(run, begin):
    config = load_config("run/config.yaml", ["output_dir=run"])
    with RunFolder(config, True), pytest.raises(grpo.InputError, match="another run is writing"):
        begin()
    with pytest.raises(grpo.InputError, match="holds no run"):
        grpo.train("run/config.yaml", ["output_dir=base"], resume=True)
    (run / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(grpo.InputError, match="format version 2"):
        begin()


def test_a_run_of_an_earlier_release_and_one_of_this_release_exclude_each_other(run):
    """Earlier releases call flock on the lock file themselves."""
    folder = RunFolder(load_config("run/config.yaml", ["output_dir=run"]), True)
    with (run / ".lock").open("a") as earlier:
        with folder, pytest.raises(BlockingIOError):
            fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(grpo.InputError, match="another run is writing"), folder:
            pass


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_that_has_no_locks_costs_only_a_note(run, number, notes, monkeypatch):
    def flock(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    with RunFolder(load_config("run/config.yaml", ["output_dir=run"]), True):
        assert notes == [f"{run} cannot be locked (no locks here), so nothing keeps a second run out of it."]


def test_of_two_runs_that_race_for_a_new_folder_one_gets_it(run):
    config = load_config("run/config.yaml", ["output_dir=new"])
    with RunFolder(config, True) as first, RunFolder(config, True) as second:
        first.begin(0, {})
        with pytest.raises(grpo.InputError, match="another run"):
            second.begin(0, {})


@pytest.mark.parametrize("weights", [[1], [0.7, 0.2, 0.1], [100, 1, 1]])
def test_the_data_position_comes_back_at_any_point(weights):
    def new(weights):
        return PromptOrder([range(10 * n, 10 * n + 4) for n in range(len(weights))], weights, seed=1)

    steady = new(weights)
    for _ in range(300):
        (resumed := new(weights)).move_to(steady.positions)
        assert resumed.take(1) == steady.take(1)
    (reweighted := new([1] * 3)).move_to(steady.positions)
    assert {item // 10 for item in reweighted.take(6)} == {0, 1, 2}
