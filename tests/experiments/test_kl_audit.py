"""`grpo kl-audit` on whole runs of tiny models, in real Ray and vLLM."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import grpo
from grpo.cli import app
from grpo.experiments.kl_audit import measure
from tests.support.episodes import game_config, player
from tests.support.runs import ROOT, needs_vllm, read_jsonl, tiny_config, write_jsonl


def audited(cli, *arguments, cwd):
    return json.loads(cli("kl-audit", *arguments, "--json", cwd=cwd).stdout)


def row_of(rows, term, level):
    (row,) = (
        each for each in rows if (each["term"], each["level"], each["importance_weighted"]) == (term, level, False)
    )
    return row


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "runs" / "version_1", tmp_path / "a=b"))
    return tmp_path / "a=b" / "run"


@needs_vllm
def test_far_from_the_reference_k1_in_reward_is_unbiased_and_the_losses_are_not(tiny, tmp_path, cli, warm_processes):
    config = tiny_config(tiny(), tmp_path)
    del config["data"]["eval"]
    config["train"] |= {"steps": 4, "prompts_per_step": 8}
    run = grpo.train(config, ["algorithm.kl.term=none", "rollout.max_new_tokens=3", "rollout.group_size=16"]).output_dir
    before, rows = files_in(run), audited(cli, run, "--batches", 10, cwd=tmp_path)
    assert files_in(run) == before
    assert rows[0]["kl"] > 0.5
    k1, k3 = row_of(rows, "k1-in-reward", "sequence"), row_of(rows, "k3-as-loss", "token")
    assert k1["bias_low"] == 0
    assert k1["bias_high"] < 0.35 < k3["bias_low"]
    assert 0.75 < (loss := row_of(rows, "k1-as-loss", "token"))["bias_low"] < 1 < loss["bias_high"] < 1.25
    assert [row["term"] for row in rows if row["own"]] == ["none"]
    assert rows[0]["run"]["reward_push_low"] > 0  # it is the reward that has led the policy away


def test_a_run_of_version_1_is_audited_for_as_long_as_there_is_time(old_run, cli, warm_processes, monkeypatch):
    monkeypatch.setattr(measure, "SECONDS", 0)
    beta = json.loads((old_run / "checkpoints/step-000002/learner.json").read_text())["beta"]
    lines = cli("kl-audit", old_run, "train.prompts_per_step=5", cwd=old_run.parent).stdout.splitlines()
    assert lines[0].endswith("from 4 batches.")
    assert [line.split()[:2] for line in lines if line.endswith("the run's")] == [["k3-as-loss", "token"]]
    assert any(line.startswith(f"At beta {beta:.3g} ") for line in lines)
    assert lines[-1].startswith("At step 2 ")


@pytest.mark.parametrize(
    ("arguments", "removed", "message"),
    [
        (["nowhere"], None, "nowhere is not a folder"),
        (["base"], None, "neither a run nor a checkpoint"),
        (["train.seed=1"], None, "No run is given"),
        (["run"], "checkpoints/step-000002/state.json", "has no whole checkpoint"),
        (["run/checkpoints/step-000002"], "checkpoints/step-000002/learner.json", "is damaged"),
        (["run/checkpoints/step-000002"], "config.yaml", "lacks its run's"),
        (["run", str(ROOT / "tests/runs/version_1/run")], None, "several runs"),
        (["run", "--batches", "3"], None, "must be from 4"),
        (["run", "--out", "train.jsonl"], None, "--out must name"),
        (
            ["run", "lora.rank=2", "algorithm.reference={refresh_every: null, mix: 1}"],
            None,
            "lora.rank: None in the run",
        ),
        (["run", "rollout.group_size=1", "algorithm.baseline=greedy"], None, "rollout.group_size=2"),
        (["run", "data.train=<python rows>"], None, "Add data.train=FILE"),
        (["run", "train.sede=1"], None, "train.seed"),
        (["run", "model.name=run/checkpoints/step-000002/model"], None, "model.name has other weights"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_loaded(old_run, arguments, removed, message):
    if removed:
        (old_run / removed).unlink()
    done = CliRunner().invoke(app, ["kl-audit", *arguments], catch_exceptions=False)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert "starting Ray" not in done.stderr


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["lora.rank=2", "learner.workers=2"]], ids=["full", "lora on two ranks"])
def test_the_reference_is_the_warmed_up_model(tiny, tmp_path, cli, warm_processes, overrides):
    """A run that does not learn stays at it."""
    config = tiny_config(tiny(), tmp_path)
    data = write_jsonl(tmp_path / "worked.jsonl", [{"prompt": f"example {n}", "completion": "123"} for n in range(4)])
    config["supervised"] = {"data": str(data), "steps": 2, "batch_size": 4, "learning_rate": 3e-3}
    run = grpo.train(config, ["train.learning_rate=0", "train.steps=1", *overrides]).output_dir
    done = cli("kl-audit", run, "--json", cwd=tmp_path)
    assert "the policy equals its reference" in done.stderr
    assert {(row["at_reference"], row["bias"], row["batches"]) for row in json.loads(done.stdout)} == {(True, None, 1)}
    grpo.sft(config, {"output_dir": tmp_path / "sft"})
    shutil.rmtree(run / "supervised" / "model")
    for folder, message in ((run, "the run's reference, is missing"), (tmp_path / "sft", "has no reference")):
        assert message in CliRunner().invoke(app, ["kl-audit", str(folder)]).stderr


@needs_vllm
@pytest.mark.slow
def test_checkpoints_of_episodes_with_a_users_estimator_are_drawn(tiny, tmp_path, cli, warm_processes):
    """The run's own log of the exact KL, at the step after a checkpoint, is of other samples of the same policy."""
    config = game_config(player(tiny, tmp_path, "</think>"), tmp_path)
    kl = {"term": f"{ROOT}/tests/support/own_objective.py:k3", "measure": "exact"}
    config |= {"algorithm": {"kl": kl, "dynamic_sampling": {"enabled": True}}, "checkpoint": {"every": 1, "keep": 9}}
    run = grpo.train(config, ["rollout.top_k=20", "lora.rank=4", "learner.workers=2"]).output_dir
    checkpoints = [run / "checkpoints" / f"step-00000{step}" for step in (2, 1)]
    rows = audited(cli, *checkpoints, "--batches", 4, "--out", "audit.svg", cwd=tmp_path)
    logged = [row["kl/exact_reverse"] for row in read_jsonl(run / "metrics.jsonl")]
    assert {row["step"]: row["kl"] for row in rows} == pytest.approx({1: logged[1], 2: logged[2]}, rel=0.3)
    own, built_in = rows[-1], row_of(rows[len(rows) // 2 :], "k3-as-loss", "token")
    assert (own["term"], own["own"]) == (kl["term"], True)
    assert (own["bias"], own["noise"]) == pytest.approx((built_in["bias"], built_in["noise"]), rel=1e-3)
    assert "own_objective.py:k3" in (tmp_path / "audit.svg").read_text()
