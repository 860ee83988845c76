"""One run of the real command, with two workers, looked at from every side."""

import json
import re
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo.config.loading import load_config
from grpo.preflight.machines import why_no_vllm
from tests.support.loopback import assert_on_loopback, needs_strace, run_on_loopback, traced
from tests.support.runs import command, read_jsonl, tiny_config, unexplained

STEPS = 12


def write_config(model, folder):
    config = tiny_config(model, folder)
    config["rewards"] = [{"function": "rewards.py:digits", "weight": 2}, {"function": "rewards.py:tagged", "weight": 0}]
    (folder / "tiny.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    write_config(tiny(), folder)
    overrides = [f"train.steps={STEPS}", "rollout.workers=2", "eval.every=5", "checkpoint.every=3", "eval.pass_at=[2]"]
    done = traced("train", "tiny.yaml", *overrides, cwd=folder)
    logs = {name: read_jsonl(folder / "run" / f"{name}.jsonl") for name in ("metrics", "eval")}
    return SimpleNamespace(folder=folder, path=folder / "run", out=done.stdout, err=done.stderr, **logs)


def test_it_learns(run):
    assert run.eval[0]["pass@1"] < 0.2
    assert run.eval[-1]["pass@1"] > 0.8


def test_the_result_is_on_stdout_and_plain_progress_on_stderr(run):
    expected = {"output_dir": str(run.path), "model_dir": str(run.path / "model"), "steps": STEPS, "eval": run.eval[-1]}
    assert json.loads(run.out) == expected | {"best_checkpoint": str(run.path / "checkpoints" / f"step-{STEPS:06}")}
    assert re.search(r"^step 1/12 +reward .* grad .* equal .* kl .* entropy .* length .* clip .* left ", run.err, re.M)
    known = (
        "Training ",
        "Objective: ",
        "pass@k: ",
        "Run folder: ",
        "To resume: ",
        "step ",
        "eval at ",
        "Gain in pass@1 ",
        "The best checkpoint is ",
        "note: ",
        "a reward may print",
    )
    others = [line for line in run.err.splitlines() if not line.startswith(known)]
    phases = [line.removesuffix("...") for line in others if line.endswith("...")]
    assert phases[:4] == [
        "reading the data",
        "starting Ray and loading the model",
        "testing the weight sync",
        "evaluating",
    ]
    assert set(phases[4:]) == {"evaluating", "saving"}
    progress = r"[\w ]+(\.\.\.|: \d+ s so far(, \d+ samples to go)?)"
    assert [line for line in others if not re.fullmatch(progress, line)] == []
    assert sorted(log.name for log in (run.path / "logs").iterdir()) == [
        "learner.log",
        "rollout-0.log",
        "rollout-1.log",
    ]


@needs_strace
def test_it_listens_and_connects_on_loopback_only(run):
    assert_on_loopback((run.folder / "trace").read_text())


@pytest.mark.slow
@needs_strace
def test_a_sharded_learner_stays_on_loopback_too(tiny, tmp_path):
    write_config(tiny(), tmp_path)
    run_on_loopback("train", "tiny.yaml", "learner.workers=2", "train.steps=1", cwd=tmp_path)


def test_the_metrics_agree_with_the_saved_samples(run):
    assert [row["step"] for row in run.metrics] == list(range(1, STEPS + 1))
    for row in run.metrics:
        samples = read_jsonl(run.path / "samples" / f"step-{row['step']:06}.jsonl")
        digits = [sum(map(str.isdigit, sample["completion"])) / 6 for sample in samples]
        assert len(samples) == 3 * 7
        assert {sample["weights_version"] for sample in samples} == {row["step"] - 1}
        assert [sample["reward"] for sample in samples] == pytest.approx([2 * value for value in digits])
        assert (row["reward/mean"], row["reward/digits"]) == pytest.approx((2 * fmean(digits), fmean(digits)))
        assert row["length/mean"] == pytest.approx(fmean(sample["length"] for sample in samples))
        assert row["sync/logprob_gap"] < 1e-3
        assert row["time/step"] >= row["time/sample"] + row["time/learn"] + row["time/sync"]


def test_every_held_out_row_is_evaluated_before_during_and_after(run):
    assert [row["step"] for row in run.eval] == [0, 5, 10, STEPS]
    samples = read_jsonl(run.path / "samples" / "eval-000005.jsonl")
    assert [sample["row"] for sample in samples] == [row for row in range(1, 14) for _ in range(4)]
    passed = [sample["rewards"]["digits"] >= 0.5 for sample in samples]
    assert run.eval[1]["pass@1"] == pytest.approx(fmean(passed))
    assert run.eval[1]["pass@4"] == pytest.approx(fmean(any(passed[i : i + 4]) for i in range(0, 52, 4)))


def test_the_run_folder(run):
    facts = json.loads((run.path / "run.json").read_text())
    engine = "transformers" if why_no_vllm("cpu") else "vllm"
    assert (facts["format_version"], facts["status"], facts["engine"]) == (1, "finished", engine)
    assert {"torch", "ray", "transformers"} <= facts["versions"].keys()
    assert json.loads((run.path / "model" / "generation_config.json").read_text())["eos_token_id"] == [2, 3]
    config = load_config(run.path / "config.yaml")
    assert (config.output_dir, config.train.steps) == (None, STEPS)
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["step-000009", "step-000012"]
    for folder in (run.path / "model", run.path / "checkpoints" / "step-000009" / "model"):
        prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            [{"role": "user", "content": read_jsonl(run.folder / "eval.jsonl")[0]["prompt"]}],
            add_generation_prompt=True,
            return_tensors="pt",
        )
        token = AutoModelForCausalLM.from_pretrained(folder)(**prompt).logits[0, -1].argmax()
        assert AutoTokenizer.from_pretrained(folder).decode(token).isdigit()


def test_every_metric_is_explained(run):
    assert unexplained(run.metrics[0] | run.eval[0]) == []


def test_eval_on_the_last_checkpoint_repeats_the_runs_last_evaluation(run, cli, warm_processes):
    done = cli("eval", "config.yaml", "model.name=checkpoints/step-000012", "rollout.workers=1", cwd=run.path)
    assert {"step": STEPS, **json.loads(done.stdout)} == run.eval[-1]


def test_export_gives_a_checkpoints_model_in_any_precision(run, cli, tmp_path):
    (tmp_path / "half").mkdir()
    done = cli("export", run.path, tmp_path / "half", "--dtype", "bfloat16", cwd=tmp_path)
    assert json.loads(done.stdout)["step"] == STEPS
    half, whole = (AutoModelForCausalLM.from_pretrained(f) for f in (tmp_path / "half", run.path / "model"))
    assert half.dtype == torch.bfloat16
    for rounded, exact in zip(half.parameters(), whole.parameters(), strict=True):
        assert ((rounded - exact).abs() <= exact.abs() / 128).all()  # one of the two nearest numbers
    assert AutoTokenizer.from_pretrained(tmp_path / "half").chat_template


def test_resuming_a_finished_run_changes_nothing(run):
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    done = command("train", "config.yaml", "output_dir=.", "--resume", cwd=run.path)
    assert (done.returncode, done.stdout) == (0, run.out)
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "tiny.yaml"], "never overwritten"),
        (["train", "tiny.yaml", "[bold]\x1b[2J=1"], r"[bold]\x1b[2J: unknown key"),
        (["train", "run/config.yaml", "--resume"], "--resume needs an output_dir"),
        (["train", "run/config.yaml", "output_dir=run", "train.seed=1", "--resume"], "train.seed: 0 in the run, 1 now"),
        (["export", "run", "run/model"], "never overwritten"),
        (["eval", "tiny.yaml", "data.eval=null"], "data.eval: required"),
    ],
)
def test_bad_input_exits_with_2(run, arguments, message):
    done = command(*arguments, cwd=run.folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert read_jsonl(run.path / "metrics.jsonl") == run.metrics
