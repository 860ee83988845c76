"""A script as someone who comes from TRL writes it, in real vLLM, and what can be done with its adapter."""

import json
import statistics

import datasets
import pytest

import grpo
from tests.support.runs import needs_vllm, plan_for, read_jsonl, unexplained
from tests.support.tiny import END, EOS, TOKENS

pytestmark = needs_vllm
ROWS = [{"prompt": f"write as many digits as you can. this is problem {n}.", "tag": n} for n in range(18)]
HELD_OUT = {"near": ROWS[10:15], "far": [{"question": row["prompt"], "tag": row["tag"]} for row in ROWS[15:]]}


def digits(completions, **kwargs):
    return [sum(map(str.isdigit, text)) / 6 for text in completions]


def tagged(completions, tag, **kwargs):
    return [number / 100 for number in tag]


def arguments(**more):
    return {"data": datasets.Dataset.from_list(ROWS[:10]), "eval_data": HELD_OUT, "rewards": [digits, tagged]} | more


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    return {
        "model": {"name": str(tiny(tie_word_embeddings=True))},
        "lora": {"rank": 4},
        "rollout": {"group_size": 7, "max_new_tokens": 6, "stop": ["e", "77"], "top_p": 0.8, "top_k": 20},
        "train": {"passes": 3, "prompts_per_step": 3, "learning_rate": 3e-3},
        "eval": {"samples": 4, "pass_reward": "digits", "pass_threshold": 0.9, "drift": True},
        "output_dir": str(tmp_path_factory.mktemp("script") / "run"),
    }


@pytest.fixture(scope="module")
def ended(config, warm_processes):
    seen = []
    callbacks = [lambda metrics: metrics["step"] == 4, seen.append, len]  # a number does not end the run
    result = grpo.train(config, {"rollout.engine_args.max_num_batched_tokens": 96}, **arguments(callbacks=callbacks))
    assert seen == result.metrics == read_jsonl(result.output_dir / "metrics.jsonl")
    return result


def test_a_callback_saves_evaluates_and_ends_the_run(ended):
    assert [row["step"] for row in ended.metrics] == [1, 2, 3, 4]
    assert [row["step"] for row in ended.evaluations] == [0, 4]
    facts = json.loads((ended.output_dir / "run.json").read_text())
    assert (facts["status"], facts["model_step"], facts["engine"]) == ("finished", 4, "vllm")
    assert "'max_num_batched_tokens': 96" in (ended.output_dir / "logs" / "rollout-0.log").read_text()


def test_under_top_p_and_top_k_the_learner_agrees_with_the_sampler(ended):
    assert max(row["sync/logprob_gap"] for row in ended.metrics) < 1e-4
    assert [row["kl/mean"] > 0 for row in ended.metrics] == [False, True, True, True]
    assert ended.evaluations[-1]["reward/digits"] > ended.evaluations[0]["reward/digits"]


def test_a_stop_string_stays_in_the_completion_and_a_stop_token_does_not(ended):
    samples = [row for path in (ended.output_dir / "samples").iterdir() for row in read_jsonl(path)]
    for row in samples:
        assert row["completion"] == "".join(TOKENS[token] for token in row["completion_ids"] if token not in (EOS, END))
    assert {row["finish_reason"] for row in samples if row["completion"].endswith("e")} == {"stop"}


def test_each_evaluation_set_has_every_figure(ended):
    last, samples = ended.evaluations[-1], read_jsonl(ended.output_dir / "samples" / "eval-000004.jsonl")
    pooled = {"reward" if key == "reward/mean" else key for key in last if "source/" not in key} - {"step"}
    for name, rows in HELD_OUT.items():
        own = {key.removeprefix(f"source/{name}/"): value for key, value in last.items() if f"/{name}/" in key}
        assert own.keys() == pooled
        assert (own["prompts"], own["reward/tagged"]) == (len(rows), pytest.approx(rows[len(rows) // 2]["tag"] / 100))
        assert own["pass@1"] == pytest.approx(
            statistics.fmean(row["rewards"]["digits"] >= 0.9 for row in samples if row["source"] == name)
        )
    tokens = {name: sum(row["length"] for row in samples if row["source"] == name) for name in HELD_OUT}
    total = sum(last[f"source/{name}/kl/per_token"] * count for name, count in tokens.items())
    assert (last["kl/per_token"], last["kl/per_sequence"]) == pytest.approx((total / sum(tokens.values()), total / 32))
    assert unexplained(last) == []


def test_its_adapter_is_evaluated_into_a_file_that_can_be_trained_on(config, ended, tmp_path):
    out = tmp_path / "rates.jsonl"
    metrics = grpo.evaluate(config, {"model.name": ended.model_dir}, **arguments(out=out))
    assert metrics == {key: ended.evaluations[-1][key] for key in metrics}
    rows = read_jsonl(out)
    assert [{key: row[key] for key in ("prompt", "tag")} for row in rows] == ROWS[10:]
    for row in rows:
        assert row["pass_rate"] == sum(sample["rewards"]["digits"] >= 0.9 for sample in row["samples"]) / 4
    rates = [row["pass_rate"] for row in rows]
    overrides = {"data.train": out, "data.train.0.keep": {"pass_rate": {"max": min(rates)}}, "data.eval": "arithmetic"}
    overrides["rewards"] = [digits]
    assert len(plan_for(config, overrides).train[0].prompts) == rates.count(min(rates)) < 8
    (tmp_path / "mine.jsonl").write_text('{"prompt": "mine"}\n')
    for path, message in ((tmp_path / "mine.jsonl", "not overwritten"), (tmp_path / "rates.csv", "must name a .jsonl")):
        with pytest.raises(grpo.InputError, match=message):
            grpo.evaluate(config, **arguments(out=path))


@pytest.mark.slow
def test_its_adapter_is_trained_further(config, ended, tmp_path):
    overrides = {"model.adapter": ended.model_dir, "lora.rank": None, "train.steps": 2, "output_dir": tmp_path}
    further = grpo.train(config, overrides, **arguments())
    assert further.evaluations[0]["reward/mean"] == ended.evaluations[-1]["reward/mean"]
    assert [row["kl/mean"] > 0 for row in further.metrics] == [False, True]
    assert max(row["sync/logprob_gap"] for row in further.metrics) < 1e-4
    assert json.loads((further.model_dir / "adapter_config.json").read_text())["r"] == 4


@pytest.mark.slow
def test_a_resume_notices_changed_rows_and_otherwise_finishes_the_passes(config, ended):
    with pytest.raises(grpo.InputError, match=r"data\.train: its content has changed"):
        grpo.train(config, **arguments(data=[ROWS[0] | {"tag": 99}, *ROWS[1:10]], resume=True))
    for _ in range(2):  # the second finds it finished
        assert len(grpo.train(config, {"train.passes": 1.5}, **arguments(resume=True)).metrics) == 5
    assert len(json.loads((ended.output_dir / "run.json").read_text())["resumes"]) == 1


@pytest.mark.parametrize(
    ("overrides", "more", "message"),
    [
        ({}, {"callbacks": print}, r"callbacks=\[f\]"),
        ({}, {"callbacks": [lambda args, state, control: None]}, r"cannot be called as f\(metrics\)"),
        ({}, {"callbacks": [object()]}, r"cannot be called as f\(metrics\)"),
        ({"rollout.engine_args.enforce_eagre": True}, {}, "no such engine argument. The nearest is enforce_eager"),
        ({"rollout.engine_args.max_num_batched_tokens": "many"}, {}, "max_num_batched_tokens: should be a valid int"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(config, tmp_path, overrides, more, message):
    with pytest.raises(grpo.InputError, match=message):
        grpo.train(config, overrides | {"output_dir": tmp_path / "run"}, **arguments(**more))
    assert not (tmp_path / "run").exists()
