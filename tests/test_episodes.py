"""Whole runs with tools and environments, in real vLLM."""

import json
from importlib.util import find_spec

import psutil
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.rollout.groups import Group
from grpo.types import Trajectory
from tests.support import naive
from tests.support.episodes import FORGETFUL_TEMPLATE, STOP_TOKENS, game_config, player
from tests.support.processes import left_alive
from tests.support.runs import ROOT, needs_vllm, read_jsonl, unexplained, write_jsonl
from tests.support.survival import PAUSING_IN_SAVES, Run, outcome
from tests.support.tiny import CHAT_TEMPLATE

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]

FAULTY = '''
import os, time

class Box:
    def reset(self, fault, **row):
        self.fault = fault
        with open(os.path.join(os.path.dirname(__file__), "pids"), "a") as file:
            print(os.getpid(), file=file)

    def go(self) -> str:
        """Goes."""
        if self.fault == "hang":
            time.sleep(999)
        if self.fault == "exit":
            os._exit(3)
        return "a" * 10**8 if self.fault == "flood" else "ok"

    def get_reward(self):
        return 1.0
'''
# The first episode's first step ends only once the other problem's episodes have had all their turns.
WAITING = """
import glob, os, time

class Waiting:
    def reset(self, tag):
        self.tag, self.turns = tag, 0

    def step(self, action):
        self.turns += 1
        here = os.path.dirname(__file__)
        while self.tag == 0 and len(glob.glob(f"{here}/done-*")) < 4:
            time.sleep(0.01)
        if self.tag == 1 and self.turns == 3:
            open(f"{here}/done-{os.getpid()}", "w").close()
        return "go on", len(action) / 10, self.turns == 3
"""


def samples_of(result, step=1):
    return read_jsonl(result.output_dir / "samples" / f"step-{step:06}.jsonl")


@pytest.mark.parametrize(
    ("forgets", "overrides"),
    [
        (False, ["rollout.top_k=20", "eval.drift=true", "algorithm.kl.term=k1-in-reward"]),
        (True, ["environment.reproducible=false", "environment.max_concurrent=5"]),
        pytest.param(True, ["rollout.engine=transformers", "learner.prefix_tree=false"], marks=pytest.mark.slow),
    ],
)
def test_the_learner_scores_each_turn_as_it_was_sampled(tiny, tmp_path, monkeypatch, forgets, overrides):
    model, played, trajectory = player(tiny, tmp_path, "</think>"), [], Group.trajectories
    monkeypatch.setattr(Group, "trajectories", lambda group: played.extend(group.rollouts) or trajectory(group))
    config = game_config(model, tmp_path)
    config["data"] |= {"chat_template": FORGETFUL_TEMPLATE} if forgets else {}
    result = grpo.train(config, overrides)
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-4
    assert all(row["turns/mean"] == 3 and row["grad_norm"] > 0 for row in result.metrics)
    assert unexplained(result.metrics[0] | result.evaluations[0]) == []
    assert any(Trajectory.from_turns(episode.turns).forks for episode in played) == forgets

    first = [episode for episode in played if episode.weights_version == 0][-12:]
    tokenizer, rows = AutoTokenizer.from_pretrained(model), samples_of(result)
    for episode, row in zip(first, rows, strict=True):
        turns = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
        assert row["reward"] == pytest.approx(sum(map(str.isdigit, "".join(turns))) / 6)
        assert (row["completion"], row["turns"]) == (turns[-1], 3)
        assert row["completion_ids"] == [int(token) for turn in episode.turns for token in turn.sample.token_ids]
        assert row["messages"][2]["content"] in tokenizer.decode(episode.turns[1].context)
    assert result.metrics[0]["length/mean"] == pytest.approx(sum(len(row["completion_ids"]) for row in rows) / 12)
    if forgets:  # without top-k, so the sampler's log-probs are the plain model's
        plain = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
        for turn in (turn for episode in first for turn in episode.turns):
            tokens, count = [*turn.context.tolist(), *turn.sample.token_ids.tolist()], len(turn.sample.token_ids)
            expected = naive.distributions(plain, tokens[:-1])[-count:][torch.arange(count), tokens[-count:]]
            assert turn.sample.logprobs.tolist() == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("form", "calls"),
    [
        pytest.param("tools", ["calculator(37 * 48)", "digit_sum(12)", "nothing()"], marks=pytest.mark.slow),
        ("trl", ["dial(1)", "dial(2)", "dial(3)"]),
        pytest.param("verl", ["multiply(37, 48)", "check(1776, 37, 48)"], marks=pytest.mark.slow),
        ("openrlhf", ["f()"]),
        pytest.param("skyrl", ["f()"], marks=pytest.mark.skipif(not find_spec("skyrl_gym"), reason="no skyrl-gym")),
    ],
)
def test_the_example_of_each_form_trains(tiny, tmp_path, form, calls):
    phrases = [f"\ncall: {call}\n" for call in calls] + ["#### 1776", " 1776", " 1064"]
    overrides = {
        "model.name": player(tiny, tmp_path, *phrases),
        "rollout": {"max_new_tokens": 16, "stop_tokens": STOP_TOKENS[:3], "stop": [")\n"], "group_size": 8},
        "train": {"steps": 2, "learning_rate": 1e-3},
        "output_dir": tmp_path / "run",
    }
    metrics = grpo.train(ROOT / "examples" / "environments" / f"{form}.yaml", overrides).metrics
    assert all(row["turns/max"] > 1 and row["failed/environment"] == 0 for row in metrics)
    assert max(row["sync/logprob_gap"] for row in metrics) < 1e-4
    assert any(row["grad_norm"] > 0 and row["groups/equal_fraction"] < 1 for row in metrics)
    assert (metrics[0]["tools/calls"] > metrics[0]["tools/errors"]) == (form in ("tools", "trl", "verl"))


def test_a_faulty_tool_or_a_model_that_never_stops_costs_only_its_episode(tiny, tmp_path):
    config, faults = game_config(player(tiny, tmp_path, "\ncall: go()\n"), tmp_path), ["none", "hang", "exit", "flood"]
    (tmp_path / "box.py").write_text(FAULTY)
    config["data"] = {"train": str(write_jsonl(tmp_path / "faults.jsonl", [{"prompt": f, "fault": f} for f in faults]))}
    config["environment"] |= {"factory": f"{tmp_path}/box.py:Box", "timeout": 4, "max_turns": 2, "max_failure_rate": 1}
    config["rollout"] |= {"stop_tokens": STOP_TOKENS[:3], "stop": [")\n"]}
    result = grpo.train(config, ["train.steps=1", "train.prompts_per_step=4", "rollout.group_size=16"])
    (metrics,), rows = result.metrics, samples_of(result)
    for row in rows:
        is_lost = row["prompt"] in ("hang", "exit") and row["tool_calls"] > 0
        assert (row["finish_reason"] == "failed", row["reward"]) == (is_lost, 0 if is_lost else 1)
        assert len(json.dumps(row)) < 5000

    def count(prompt, reason=None):
        return sum(row["prompt"] == prompt and row["finish_reason"] == reason for row in rows)

    assert all(0 < count(fault, "failed") < 16 for fault in ("hang", "exit"))
    assert metrics["failed/environment"] == (count("hang", "failed") + count("exit", "failed")) / 64
    assert metrics["finish/max_turns"] == (count("none", "max_turns") + count("flood", "max_turns")) / 64 > 0
    assert metrics["tools/cut"] == sum(row["tool_calls"] for row in rows if row["prompt"] == "flood") / 64 > 0
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(set(pids)) == 64
    assert left_alive([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], 0) == []


def test_a_slow_step_holds_up_only_its_own_episode(tiny, tmp_path):
    config = game_config(tiny(), tmp_path)
    (tmp_path / "waiting.py").write_text(WAITING)
    config["environment"] |= {"factory": f"{tmp_path}/waiting.py:Waiting", "reproducible": False}
    overrides = ["data.eval=null", "data.shuffle=false", "train.steps=1", "train.prompts_per_step=2"]
    (metrics,) = grpo.train(config, overrides).metrics
    assert (metrics["turns/mean"], metrics["failed/environment"]) == (3, 0)


def test_episodes_end_at_the_bound_on_their_context_beside_a_source_without_any(tiny, tmp_path):
    config = game_config(tiny(), tmp_path)
    game = {"path": config["data"]["train"], "environment": config.pop("environment") | {"max_context_tokens": 115}}
    config["data"] = {"train": [game, config["data"]["eval"]]}
    config["rewards"] = [{"name": "length", "limit": 8}]
    result = grpo.train(config, ["train.steps=1", "train.prompts_per_step=8"])
    episodes = [row for row in samples_of(result) if row["source"] == "train"]
    assert {row["finish_reason"] for row in episodes} == {"max_context"}
    assert [row for row in samples_of(result) if "messages" in row] == episodes
    assert (len(episodes), result.metrics[0]["finish/max_context"]) == (24, 1)
    assert result.metrics[0]["sync/logprob_gap"] < 1e-4


def test_an_evaluations_file_has_whole_conversations(tiny, tmp_path):
    metrics = grpo.evaluate(game_config(tiny(), tmp_path), ["eval.pass_threshold=0.9"], out=tmp_path / "out.jsonl")
    samples = [sample for row in read_jsonl(tmp_path / "out.jsonl") for sample in row["samples"]]
    assert {tuple(message["role"] for message in sample["messages"]) for sample in samples} == {
        ("user", "assistant") * 3
    }
    assert 0 < metrics["pass@1"] == sum(sample["reward"] >= 0.9 for sample in samples) / 8 < 1


@pytest.mark.slow
def test_a_run_with_an_environment_is_killed_and_resumed_to_the_bit(tiny, tmp_path):
    config = game_config(player(tiny, tmp_path, "</think>"), tmp_path)
    config["data"]["chat_template"] = FORGETFUL_TEMPLATE
    config |= {"checkpoint": {"every": 2}, "algorithm": {"mismatch": {"correction": "truncate"}}}
    config["train"] |= {"steps": 7, "learning_rate": 3e-4}
    (path := tmp_path / "game.yaml").write_text(yaml.safe_dump(config))
    with Run(path, tmp_path / "killed", program=PAUSING_IN_SAVES) as run:
        run.pause_at("save-6")
        run.process.kill()
    grpo.train(path, [f"output_dir={run.path}"], resume=True)
    expected = outcome(grpo.train(path).output_dir)
    assert all(row["grad_norm"] > 0.01 for row in expected["metrics"])
    assert outcome(run.path) == expected


ODD = """
import random, numpy

SHARED, ARRAYS = random.Random(), numpy.random.default_rng()

def draws():
    return [random.random(), SHARED.random(), ARRAYS.random()]

class Odd:
    def reset(self, tag):
        self.tag = tag
        if tag <= 0:
            raise KeyError("no such task")
        return [{"role": "user", "content": "a" * 200 if tag == 1 else draws()}]

    def step(self, action):
        if self.tag == 2:
            return [{"role": "referee", "content": None}], 0, False
        return draws() if self.tag == 3 else None, random.random(), False
"""


def test_odd_environments_lose_their_episodes_and_sound_ones_draw_their_own_numbers(tiny, tmp_path):
    config, rows = game_config(tiny(), tmp_path), [{"tag": tag} for tag in range(5)]  # reset writes the prompt
    (tmp_path / "odd.py").write_text(ODD)
    strict = "{% for m in messages if m.role == 'referee' %}{{ raise_exception('no referees') }}{% endfor %}"
    config["data"] = {
        "train": str(write_jsonl(tmp_path / "tags.jsonl", rows)),
        "eval": str(write_jsonl(tmp_path / "lost.jsonl", [{"tag": -1}])),
        "chat_template": strict + CHAT_TEMPLATE,
        "shuffle": False,
    }
    limits = {"max_turns": 2, "max_observation_tokens": 80, "max_context_tokens": 210, "max_failure_rate": 1}
    config["environment"] = {"factory": f"{tmp_path}/odd.py:Odd", **limits}
    config["algorithm"] = {"overlong": {"mask_truncated": True}}
    result = grpo.train(
        config, ["train.steps=1", "train.prompts_per_step=5", "eval.drift=true", "eval.pass_threshold=0"]
    )
    groups = [samples_of(result)[first : first + 4] for first in range(0, 20, 4)]
    causes = [{row["failures"].get("environment") for row in group} for group in groups]
    for (cause,), expected in zip(causes, ("no such task", "no room for a turn", "no referees"), strict=False):
        assert expected in cause
    assert causes[3:] == [{None}, {None}]
    assert result.metrics[0]["grad_norm"] > 0  # episodes that end at max_turns are not masked as truncated
    # An episode that is lost before its first turn says nothing of the model.
    assert [result.evaluations[0][key] for key in ("pass@1", "pass/unscored", "diversity")] == [None, 4, None]
    assert [{row["reward"] for row in group} for group in groups[:3]] == [{None}, {None}, {0}]

    def numbers(rows, message):
        return {number for row in rows for number in json.loads(row["messages"][message]["content"])}

    assert len(numbers(groups[3], 0)) == 3  # a group has one problem
    assert len(numbers(groups[3] + groups[4], 0) | numbers(groups[3], 2)) == 2 * 3 + 4 * 3


THEIRS = '''
def rows() -> list:
    """Gives two rows."""
    return [("zebra", 1), ("yak", 2)]

def as_in_verl(solution_str, extra_info, **kwargs):
    return {"score": solution_str.count("yak"), "turns": extra_info["num_turns"]}

def as_in_trl(completions, **kwargs):
    return [sum(message["content"] == rows() for message in turns) for turns in completions]
'''
# As Mistral's and gpt-oss's, it takes a result only after a call that it has written.
OWN_CALLS = (
    "{% if tools %}{{ tools[0].function.name }}{% endif %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% if m.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool') %}"
    "{{ fail() }}{% endif %}{% for c in m.tool_calls %}CALL{{ c.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.mark.parametrize(
    "opening", ["[TOOL_CALLS]{}[ARGS]", pytest.param(" to=functions.{}<|message|>", marks=pytest.mark.slow)]
)
def test_calls_without_tags_train_and_other_trainers_rewards_see_the_whole_episode(tiny, tmp_path, opening):
    config = game_config(player(tiny, tmp_path, opening.format("rows") + "{}"), tmp_path)
    (tmp_path / "theirs.py").write_text(THEIRS)
    config["data"]["chat_template"] = OWN_CALLS.replace("CALL", opening.format("{{ c.function.name }}"))
    config["environment"] = {"tools": [f"{tmp_path}/theirs.py:rows"], "max_turns": 3}
    config["rewards"] = [f"{tmp_path}/theirs.py:as_in_{name}" for name in ("verl", "trl")]
    result = grpo.train(config, ["train.steps=1", "rollout.group_size=8", "data.eval=null"])
    for row in (rows := samples_of(result)):
        results = [message for message in row["messages"] if message["role"] == "tool" and "yak" in message["content"]]
        assert row["rewards"]["as_in_trl"] == len(results)
        if row["finish_reason"] != "max_turns":  # whose last results the model never read
            assert (row["rewards"]["as_in_verl"], row["rewards"]["as_in_verl/turns"]) == (
                len(results),
                2 * row["turns"],
            )
    assert max(row["turns"] for row in rows) == 3
    assert result.metrics[0]["grad_norm"] > 0
    assert result.metrics[0]["sync/logprob_gap"] < 1e-4
