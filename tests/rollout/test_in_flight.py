"""Weight updates while samples are in flight."""

import signal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import grpo
from grpo.cluster.actors import Call
from grpo.data.order import PromptOrder
from grpo.episodes.player import Draw
from grpo.rollout import scheduler
from grpo.rollout.in_flight import InFlightBatches
from grpo.types import Trajectory
from rewards.failures import FailureMonitor
from rewards.records import Outcome, Progress, RewardError
from rewards.settings import parse_reward
from rollout_workers.engine import ENGINES
from rollout_workers.types import Advanced, Request, Sampling
from tests.support import naive
from tests.support.episodes import game_config
from tests.support.faults import faulty_engine
from tests.support.runs import needs_vllm, plan_for, read_jsonl, tiny_config, unexplained
from tests.support.scoring import make_scorer, reward_input

IN_FLIGHT = ["rollout.in_flight=true", "max_staleness=2"]


@pytest.fixture
def config(tiny, tmp_path):
    """Samples have 1 to 40 tokens, and the engines have room for less than a step's."""
    config = tiny_config(tiny(), tmp_path)
    config["rollout"] = {"group_size": 4, "max_new_tokens": 40, "max_concurrent": 10}
    return config | {"eval": {"max_prompts": 2}}


@pytest.fixture
def always_in_flight(monkeypatch):
    """The engines work only while a batch is awaited, a token at a time. So every sync finds unfinished samples."""
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)
    monkeypatch.setattr(InFlightBatches, "sample_ahead", lambda *_: None)


def logged(result, *keys, pattern="step-*"):
    files = sorted(result.output_dir.glob(f"samples/{pattern}"))
    return [[tuple(row[key] for key in keys) for row in read_jsonl(path)] for path in files]


@needs_vllm
@pytest.mark.usefixtures("warm_processes", "always_in_flight")
def test_each_token_has_the_logprob_of_its_own_version_and_is_within_the_bound(config, monkeypatch):
    batches, score = [], InFlightBatches.next
    monkeypatch.setattr(InFlightBatches, "next", lambda *given: batches.append(score(*given)) or batches[-1])
    result = grpo.train(
        config, [*IN_FLIGHT, "train.steps=4", "checkpoint.every=1", "checkpoint.keep=4", "eval.every=2"]
    )
    folders = [config["model"]["name"], *sorted(result.output_dir.glob("checkpoints/*/model"))[:3]]
    models = [AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False) for folder in folders]
    spans = logged(result, "version_spans", "weights_version")
    assert any(len(own) > 1 for step in spans for own, _ in step)
    for done, (batch, metrics) in enumerate(zip(batches, result.metrics, strict=True)):
        lags, weights = [], []
        trajectories = [each for group in batch.for_learner for each in group.trajectories]
        for trajectory, (own, first) in zip(trajectories, spans[done], strict=True):
            versions = np.repeat(*zip(*own, strict=True))
            table = torch.stack([naive.logprobs(model, trajectory, 1.0) for model in models])
            expected = table[versions, range(trajectory.length)]
            assert trajectory.sampler_logprobs.tolist() == pytest.approx(expected.tolist(), abs=2e-4)
            assert first == versions[0]
            lags += list(done - versions)
            weights += (table[done] - expected).exp().clamp(max=2).tolist()
        assert 0 <= min(lags) <= max(lags) == metrics["staleness/lag"] <= 2
        assert metrics["staleness/mean_lag"] == pytest.approx(np.mean(lags))
        assert metrics["mismatch/weight"] == pytest.approx(np.mean(weights), rel=1e-3)
        assert metrics["sync/logprob_gap"] < 1e-4
    assert max(row["staleness/logprob_gap"] for row in result.metrics) > 0.01
    assert unexplained(result.metrics[0]) == []


@needs_vllm
@pytest.mark.usefixtures("warm_processes")
def test_a_signal_and_a_resume_leave_each_step_the_samples_of_an_on_policy_run(config, tmp_path, monkeypatch):
    """The weights stand still, so only a lost, repeated or damaged sample could make a difference."""
    overrides = ["train.steps=4", "train.learning_rate=0", "algorithm.baseline=greedy", "data.eval=null"]
    steady = grpo.train(config, [*overrides, f"output_dir={tmp_path}/steady"])
    sample_ahead = InFlightBatches.sample_ahead

    def interrupted(batches, step, learning):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        sample_ahead(batches, step, learning)

    monkeypatch.setattr(InFlightBatches, "sample_ahead", interrupted)
    with pytest.raises(KeyboardInterrupt):
        grpo.train(config, [*overrides, *IN_FLIGHT])
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000002"]
    result = grpo.train(config, [*overrides, *IN_FLIGHT], resume=True)
    assert logged(result, "row", "completion_ids", "reward") == logged(steady, "row", "completion_ids", "reward")
    assert [row["greedy/reward"] for row in result.metrics] == [row["greedy/reward"] for row in steady.metrics]


@needs_vllm
@pytest.mark.usefixtures("warm_processes", "always_in_flight")
def test_an_episode_goes_on_across_updates_and_each_token_has_the_logprob_of_its_version(tiny, tmp_path, monkeypatch):
    config, batches, make = game_config(tiny(max_position_embeddings=2048), tmp_path), [], InFlightBatches.next
    monkeypatch.setattr(InFlightBatches, "next", lambda *given: batches.append(make(*given)) or batches[-1])
    result = grpo.train(config, [*IN_FLIGHT, "rollout.max_concurrent=10", "checkpoint.every=1", "checkpoint.keep=3"])
    folders = [config["model"]["name"], *sorted(result.output_dir.glob("checkpoints/*/model"))[:2]]
    models = [AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False) for folder in folders]
    rollouts = [rollout for batch in batches for group in batch.groups for rollout in group.rollouts]
    assert any(len({version for version, _ in rollout.version_spans}) > 1 for rollout in rollouts)
    for turn in (turn for rollout in rollouts for turn in rollout.turns):
        versions = np.repeat(*zip(*turn.sample.version_spans, strict=True))
        table = torch.stack([naive.logprobs(model, Trajectory.from_turns([turn]), 1.0) for model in models])
        assert turn.sample.logprobs.tolist() == pytest.approx(table[versions, range(len(versions))].tolist(), abs=2e-4)
    assert all(row["turns/mean"] == 3 and row["grad_norm"] > 0 and row["staleness/lag"] <= 2 for row in result.metrics)


@needs_vllm
@pytest.mark.slow
@pytest.mark.usefixtures("warm_processes", "always_in_flight")
def test_dynamic_sampling_takes_the_next_groups_and_a_resume_goes_on_after_them(config):
    config["rewards"] = [{"function": lambda tag, completion: tag % 2 * sum(map(ord, completion))}]
    overrides = [*IN_FLIGHT, "algorithm.dynamic_sampling.enabled=true", "train.steps=4"]
    grpo.train(config, overrides, callbacks=[lambda metrics: metrics["step"] == 2])
    result = grpo.train(config, overrides, resume=True)
    order = PromptOrder([range(1, 11)], [None], seed=0)
    for rows in logged(result, "row"):
        assert sorted(row for (row,) in rows[::4]) == sorted(order.take(len(rows) // 4))
    assert all(row["groups/replaced"] and row["staleness/lag"] <= 2 for row in result.metrics)


@needs_vllm
@pytest.mark.slow
@pytest.mark.usefixtures("warm_processes", "always_in_flight")
def test_a_curriculum_that_retires_every_prompt_ends_the_run(config):
    overrides = ["data.curriculum.retire_above=0.5", "data.curriculum.min_samples=4", "eval.pass_threshold=0"]
    result = grpo.train(config, [*IN_FLIGHT, *overrides, "train.steps=9"])
    assert [row["curriculum/left"] for row in result.metrics] == [7, 4, 1]


@needs_vllm
@pytest.mark.slow
@pytest.mark.usefixtures("warm_processes", "always_in_flight")
@pytest.mark.parametrize(("fault", "message"), [("head", "At step 2"), ("cache", "At step 2"), ("missed", "version 1")])
def test_the_probe_catches_a_faulty_sync(config, tiny, monkeypatch, fault, message):
    monkeypatch.setitem(ENGINES, "vllm", faulty_engine(fault, 2))
    with pytest.raises(grpo.RunError, match=message):
        grpo.train(config, [*IN_FLIGHT, f"model.name={tiny('llama', tie_word_embeddings=True)}"])


@needs_vllm
@pytest.mark.slow
@pytest.mark.usefixtures("warm_processes")
def test_one_token_beyond_the_bound_stops_the_run(config, monkeypatch):
    make = InFlightBatches._make

    def with_an_old_token(batches, step):
        sample = (batch := make(batches, step)).groups[0].rollouts[0].turns[0].sample
        sample.version_spans += ((0, 1),) * (step == 4)
        return batch

    monkeypatch.setattr(InFlightBatches, "_make", with_an_old_token)
    with pytest.raises(grpo.RunError, match="step 4 has a token from weights that are 3 steps behind"):
        grpo.train(config, [*IN_FLIGHT, "train.steps=4"])


@pytest.mark.quick
def test_a_worker_takes_groups_as_it_comes_free_and_those_of_a_lost_one_first(monkeypatch):
    class Worker:
        def __init__(self):
            self.given = []

        def call(self, _method, requests, *_):
            self.given.append(list(requests))
            return Call(self, "advance", tuple(requests))

    def only_the_fast_one(calls):
        return {call: Advanced({n: [] for n in call.ref}, 0) for call in calls if call.actor is fast}

    monkeypatch.setattr(scheduler, "first_completed", only_the_fast_one)
    slow, fast = Worker(), Worker()
    spec = SimpleNamespace(engine_spec=SimpleNamespace(concurrency=4, in_flight=True))
    pool = SimpleNamespace(workers=[slow, fast], lost={}, outdated=set(), spec=spec, restarts={})
    streaming = scheduler.Scheduler(pool, lambda: None, False, 1)
    for _ in range(10):
        streaming.submit([(draw for draw in [Draw(Request((1,), 0), Sampling(4, 1, 1.0))])], 0, False)
    for number in range(5):
        pool.lost = {slow: None} if number >= 2 else {}
        streaming.start()
        streaming.wait()
    assert slow.given == [[0, 2]]
    assert fast.given == [[1, 3], [4, 5], [0, 2], [6, 7], [8, 9]]


@pytest.mark.quick
def test_what_cannot_go_with_it_is_refused_before_any_process_starts(config):
    with pytest.raises(grpo.InputError, match="Set max_staleness"):
        plan_for(config, ["rollout.in_flight=true"])
    with pytest.raises(grpo.InputError, match="needs vLLM"):
        plan_for(config, [*IN_FLIGHT, "rollout.engine=transformers"])


@pytest.mark.quick
def test_a_reward_that_scores_group_by_group_is_still_judged_by_whole_batches():
    monitor = FailureMonitor(parse_reward({"name": "math"}), keep_going=False, scrub=str)
    monitor.has_worked, failed = True, [Outcome(failure="exception")] * 2
    for _ in range(3 * 4 - 1):
        monitor.record_batch(failed, Fraction(1, 4))
    with pytest.raises(RewardError, match="3 batches in a row"):
        monitor.record_batch(failed, Fraction(1, 4))


@pytest.mark.quick
def test_a_sample_that_is_scored_with_its_group_alone_cannot_dodge_a_penalty():
    def totals(scorer, *texts):
        group = [reward_input(text, finished=text != "cut", rewards=("penalty",)) for text in texts]
        return [score.total for score in scorer.score([group], Progress(0, 9), Fraction(1, 2))[0]]

    entry = {"function": lambda completion: -float(completion), "label": "penalty", "require_finished": True}
    with make_scorer(entry, keep_going=True) as scorer:
        assert totals(scorer, "3", "0") == [-3, 0]
        for _ in range(2):  # in the same batch, and in the next
            assert totals(scorer, "0", "cut", "fails") == [0, -3, -3]
        assert totals(scorer, "0", "cut", "fails") == [0, 0, 0]
