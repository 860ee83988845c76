"""Whole runs with a supervised warm-up, in real Ray and vLLM."""

import json
import shutil
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.experiments.ablation.command import run_ablation
from grpo.warm_up import WarmUp
from tests.support.runs import needs_vllm, read_jsonl, tiny_config, unexplained, write_jsonl
from tests.support.supervised import naive_loss
from tests.support.survival import PAUSING_IN_SAVES, Run, outcome

pytestmark = needs_vllm
ROWS = [{"prompt": f"write digits. this is example {n}.", "completion": str(7**n)[:4]} for n in range(6)]


def warm_config(model, folder):
    config = tiny_config(model, folder)
    data = str(write_jsonl(folder / "worked.jsonl", ROWS))
    config["supervised"] = {"data": data, "steps": 5, "batch_size": 4, "learning_rate": 3e-3, "weight": 0.1}
    config["checkpoint"] = {"every": 2, "keep": 9}
    config["eval"]["every"] = 2
    del config["output_dir"]
    (folder / "warm.yaml").write_text(yaml.safe_dump(config))
    return folder / "warm.yaml"


@pytest.fixture(scope="module")
def steady(tiny, tmp_path_factory, warm_processes):
    config = warm_config(tiny(), folder := tmp_path_factory.mktemp("warm"))
    return config, grpo.train(config, {"output_dir": folder / "run"})


def test_sft_needs_only_examples_and_equals_a_plain_training_loop(tiny, tmp_path, warm_processes):
    settings = {"steps": 3, "batch_size": 6, "learning_rate": 1e-3}
    config = {"model": {"name": str(tiny())}, "supervised": settings, "train": {"adam_epsilon": 1e-4}}
    result = grpo.sft(config, {"output_dir": tmp_path / "run"}, data=ROWS)
    assert [path.name for path in (result.output_dir / "logs").iterdir()] == ["learner.log"]
    assert unexplained(result.metrics[0]) == []

    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny()), AutoTokenizer.from_pretrained(tiny())
    texts = [(f"<s>user:{row['prompt']}<end>assistant:", f"{row['completion']}<end>") for row in ROWS]
    pairs = [[tokenizer.encode(text, add_special_tokens=False) for text in pair] for pair in texts]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4, weight_decay=0)
    for row in result.metrics:
        (loss := naive_loss(model, pairs)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    saved = AutoModelForCausalLM.from_pretrained(result.model_dir)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=1e-5, rtol=0)

    longer = grpo.sft(config, {"output_dir": result.output_dir, "supervised.steps": 4}, data=ROWS, resume=True)
    assert longer.metrics[3]["loss"] == pytest.approx(naive_loss(model, pairs).item(), rel=1e-4)
    with pytest.raises(grpo.InputError, match=r"supervised\.data: its content has changed"):
        grpo.sft(config, {"output_dir": result.output_dir, "supervised.steps": 5}, data=ROWS[1:], resume=True)
    with pytest.raises(grpo.InputError, match=r"train\.steps is for RL.*supervised\.steps"):
        grpo.sft(config, ["train.steps=9"], data=ROWS)


def test_rl_starts_at_its_reference_and_the_evaluations_show_three_models(steady, tmp_path):
    config, result = steady
    assert [row["kl/mean"] > 0 for row in result.metrics] == [False, True, True]
    assert all(row["sync/logprob_gap"] < 1e-4 and row["supervised/loss"] > 0 for row in result.metrics)
    assert [row["step"] for row in result.evaluations] == [-5, 0, 2, 3]
    alone = grpo.sft(config, {"output_dir": tmp_path / "alone", "eval.every": 0})
    assert [row | {"step": 0} for row in alone.evaluations] == [row | {"step": 0} for row in result.evaluations[:2]]
    assert alone.evaluations[0]["pass@1"] + 0.1 < alone.evaluations[1]["pass@1"]
    weights = (
        load_file(run / "model/model.safetensors") for run in (alone.output_dir, result.output_dir / "supervised")
    )
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    with pytest.raises(grpo.InputError, match="holds a run of `grpo sft`"):
        grpo.train(config, {"output_dir": alone.output_dir}, resume=True)


def test_with_lora_the_warmed_up_adapter_is_the_reference(steady, tmp_path):
    result = grpo.train(steady[0], {"output_dir": tmp_path / "run", "lora.rank": 2, "train.steps": 2})
    assert result.metrics[0]["kl/mean"] < 1e-9 < 1e-5 < result.metrics[1]["kl/mean"]
    assert result.evaluations[0]["reward/mean"] != result.evaluations[1]["reward/mean"]


def test_the_gain_is_that_of_compare_and_export_takes_the_best(steady, cli, tiny, tmp_path):
    config, result = steady
    assert (
        result.best_checkpoint.name == f"step-{max(result.evaluations[2:], key=lambda row: row['pass@1'])['step']:06}"
    )
    for name, model in (("a", tiny()), ("b", result.model_dir)):
        grpo.evaluate(config, {"model.name": model}, out=tmp_path / f"{name}.jsonl")
    compared = json.loads(cli("compare", "a.jsonl", "b.jsonl", "--json", cwd=tmp_path).stdout)
    assert json.loads((result.output_dir / "run.json").read_text())["gain"] == pytest.approx(compared)
    assert compared["difference"] == pytest.approx(result.evaluations[-1]["pass@1"] - result.evaluations[0]["pass@1"])

    run = shutil.copytree(result.output_dir, tmp_path / "run")
    write_jsonl(run / "eval.jsonl", [row | {"pass@1": 1 - row["step"] / 10} for row in result.evaluations])
    done = cli("export", run, "best", "--best", cwd=tmp_path)
    assert json.loads(done.stdout)["step"] == 2
    assert "picked on the held-out" in done.stderr
    weights = (folder / "model.safetensors" for folder in (tmp_path / "best", run / "checkpoints/step-000002/model"))
    assert len({path.read_bytes() for path in weights}) == 1


def test_rejection_sampling_is_two_commands(steady, tmp_path):
    config = steady[0]
    out, prompts = tmp_path / "samples.jsonl", config.parent / "train.jsonl"
    grpo.evaluate(config, {"data.eval": prompts}, out=out)
    passed = round(sum(4 * row["pass_rate"] for row in read_jsonl(out)))
    run = grpo.sft(config, {"supervised.data": out, "data.eval": None, "output_dir": tmp_path / "run"}).output_dir
    assert 0 < json.loads((run / "run.json").read_text())["worked_examples"] == passed < 40
    with pytest.raises(grpo.InputError, match="no worked example is left, as each has a prompt that is evaluated on"):
        grpo.sft(config, {"supervised.data": out, "data.eval": prompts})


def test_from_a_checkpoint_a_new_run_ends_as_the_old_one_did_and_leaves_it_alone(steady, tmp_path):
    config, result = steady
    old, source = result.output_dir, result.output_dir / "checkpoints" / "step-000002"
    files = {path: path.stat().st_mtime_ns for path in old.rglob("*")}
    for _ in range(2):
        new = grpo.train(config, {"output_dir": tmp_path / "new"}, from_checkpoint=source, resume=True)
    assert outcome(new.output_dir) == outcome(old)
    for overrides, message in [
        ({"train.steps": 2}, "the checkpoint is of step 2, and this run has 2"),
        ({"supervised.steps": 6}, r"supervised\.steps is not that of the run"),
        ({"data.train": write_jsonl(tmp_path / "other.jsonl", ROWS)}, "its training prompts are not those"),
        ({"output_dir": old}, "--from starts a new run"),
    ]:
        with pytest.raises(grpo.InputError, match=message):
            grpo.train(config, {"output_dir": tmp_path / "no"} | overrides, from_checkpoint=source, resume=True)
    assert not (tmp_path / "no").exists()
    assert {path: path.stat().st_mtime_ns for path in old.rglob("*") if path.name != ".lock"}.items() <= files.items()


@pytest.mark.slow
def test_a_kill_during_the_warm_up_and_a_failure_just_after_it_change_no_bit(steady, tmp_path, monkeypatch, capfd):
    config, result = steady
    with Run(config, tmp_path, program=PAUSING_IN_SAVES) as run:
        run.pause_at("save-4")
        run.process.kill()
    with mock.patch("grpo.trainer.Trainer.step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        grpo.train(config, {"output_dir": run.path}, resume=True)
    assert "Resuming the warm-up after step 2" in capfd.readouterr().err
    with pytest.raises(grpo.InputError, match=r"supervised\.learning_rate: 0\.003 in the run"):
        grpo.train(config, {"output_dir": run.path, "supervised.learning_rate": 1}, resume=True)
    with pytest.raises(grpo.InputError, match=r"eval\.max_new_tokens: 6 in the run"):
        grpo.train(config, {"output_dir": run.path, "rollout.max_new_tokens": 9}, resume=True)
    changed = {"output_dir": shutil.copytree(run.path, tmp_path / "changed"), "supervised.learning_rate": 0}
    before, after, *_ = grpo.train(config, changed | {"train.steps": 1}, resume=True, allow_changes=True).evaluations
    assert before | {"step": 0} == after
    monkeypatch.setattr(WarmUp, "step", lambda *_: 1 / 0)
    grpo.train(config, {"output_dir": run.path}, resume=True, callbacks=[lambda row: row["step"] == 2])
    grpo.train(config, {"output_dir": run.path}, resume=True)
    assert outcome(run.path) == outcome(result.output_dir)
    shutil.rmtree(run.path / "supervised")
    with pytest.raises(grpo.InputError, match="needs it as its reference"):
        grpo.train(config, {"output_dir": run.path, "train.steps": 4}, resume=True)


def test_an_ablation_warms_up_once_for_the_arms_that_share_it(steady, tmp_path, monkeypatch):
    config, result = steady
    arms = {"other": {"train.learning_rate": 1e-4, "rewards.0.weight": 2}, "same": {}, "short": {"supervised.steps": 1}}
    spec = {"base": str(config), "arms": arms, "seeds": [0], "parallel": 1, "output_dir": "out"}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    steps, step = [], WarmUp.step
    monkeypatch.setattr(WarmUp, "step", lambda self, number: steps.append(number) or step(self, number))
    assert run_ablation(str(tmp_path / "spec.yaml"), [], False, False, False)[1]
    assert steps == [1, 2, 3, 4, 5, 1]
    same = tmp_path / "out/runs/same/seed-0"
    assert outcome(same)["weights"] == outcome(result.output_dir)["weights"]
    assert [row["pass@1"] for row in read_jsonl(same / "eval.jsonl")] == [row["pass@1"] for row in result.evaluations]
