"""Sampling ahead of the learner, and the timeline that shows it."""

import json
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.config.loading import load_config
from grpo.errors import ActorLostError
from grpo.rollout.batches import BatchSource
from rollout_workers.engine import ENGINES
from tests.support.faults import faulty_engine
from tests.support.runs import needs_vllm, read_jsonl, tiny_config, unexplained

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]


def logged(result, key):
    """For each step, that field of its samples."""
    return [[row[key] for row in read_jsonl(path)] for path in sorted(result.output_dir.glob("samples/step-*"))]


def versions(result):
    return [version for (version,) in map(set, logged(result, "weights_version"))]


def sampled_logprobs(folder, rows):
    model, tokenizer, found = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        prompt, ids = tokenizer(row["prompt"])["input_ids"], row["completion_ids"]
        table = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        found.append(table[range(len(ids)), ids].detach())
    return torch.cat(found)


def test_each_batch_is_as_stale_as_allowed_and_is_weighted_against_its_sampler(tiny, tmp_path):
    config = tiny_config(tiny(), tmp_path) | {"max_staleness": 2, "profile": True}
    result = grpo.train(config, ["train.steps=6", "checkpoint.every=1", "checkpoint.keep=6", "data.chat=false"])
    assert versions(result) == [0, 0, 0, 1, 2, 3]
    assert [row["staleness/lag"] for row in result.metrics] == [0, 1, 2, 2, 2, 2]
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-4
    assert unexplained(result.metrics[0]) == []
    assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"]

    rows, saved = read_jsonl(result.output_dir / "samples/step-000004.jsonl"), result.output_dir / "checkpoints"
    sampler, old = (sampled_logprobs(saved / f"step-00000{step}" / "model", rows) for step in (1, 3))
    assert result.metrics[3]["staleness/logprob_gap"] == pytest.approx(float((old - sampler).abs().mean()), rel=1e-3)
    weight = float((old - sampler).exp().clamp(max=2).mean())
    assert result.metrics[3]["mismatch/weight"] == pytest.approx(weight, rel=1e-3) != pytest.approx(1, abs=0.01)

    events = json.loads((result.output_dir / "timeline.json").read_bytes())["traceEvents"]
    assert {e["args"]["name"] for e in events if e["ph"] == "M"} == {"driver", "learner", "rollout-0"}
    learning, drawing = ([e for e in events if e["name"] == name] for name in ("step", "advance"))
    at_once = [any(a["ts"] < b["ts"] + b["dur"] and b["ts"] < a["ts"] + a["dur"] for b in drawing) for a in learning]
    assert sum(at_once[:4]) >= 2  # a tiny model's step can be over before the worker is called
    assert not any(at_once[4:])  # nothing is drawn for steps that will not come


def test_a_failure_a_signal_a_lost_worker_and_a_resume_skip_no_prompt(tiny, tmp_path, monkeypatch):
    config = tiny_config(tiny(), tmp_path) | {"max_staleness": 1}
    steady = grpo.train(config, ["train.steps=7", "max_staleness=0", f"output_dir={tmp_path}/steady"])
    sample, struck = BatchSource._make, set()

    def with_faults(batches, step, **more):
        if step not in struck:
            struck.add(step)
            if step == 3:
                pool = batches.sampler.scheduler.pool
                pool.lost[pool.workers[0]] = ActorLostError("it is gone")
            if step == 7:
                signal.raise_signal(signal.SIGINT)
                pytest.fail("the signal waited for samples that nobody will use")
            if step == 5:
                raise grpo.RunError("the reward broke")
        return sample(batches, step, **more)

    monkeypatch.setattr(BatchSource, "_make", with_faults)
    with pytest.raises(grpo.RunError, match="the reward broke"):
        grpo.train(config, ["train.steps=7"])
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000004"]
    with pytest.raises(KeyboardInterrupt):
        grpo.train(config, ["train.steps=7"], resume=True)
    assert (tmp_path / "run" / "checkpoints" / "step-000006").is_dir()
    result = grpo.train(config, ["train.steps=7"], resume=True)
    assert versions(result) == [0, 0, 2, 2, 4, 4, 6]
    assert [row["staleness/lag"] for row in result.metrics] == [0, 1, 0, 1, 0, 1, 0]
    assert logged(result, "row") == logged(steady, "row")


def test_the_probe_catches_a_faulty_sync_at_the_usual_limit(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "vllm", faulty_engine("head", 2))
    with pytest.raises(grpo.RunError, match=r"At step 2 .*limit in float32 is 0\.001"):
        grpo.train(tiny_config(tiny("llama", tie_word_embeddings=True), tmp_path), ["max_staleness=1"])


@pytest.mark.parametrize(
    ("overrides", "correction"),
    [
        ([], "none"),
        (["max_staleness=1"], "truncate"),
        (["max_staleness=1", "algorithm.mismatch.correction=mask"], "mask"),
    ],
)
def test_stale_samples_get_importance_weights_by_default(overrides, correction):
    assert load_config("quickstart", overrides).algorithm.mismatch.correction == correction
