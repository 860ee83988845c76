"""Loading data for an environment, and `grpo check` and `grpo score` on such a config."""

import re
from pathlib import Path

import pytest

from grpo.commands.check import run_check
from grpo.commands.score import run_score
from grpo.config.loading import load_config
from grpo.errors import InputError
from grpo.preflight.checks import fingerprints
from grpo.runs.resume import changed_facts
from tests.support.runs import plan_for, write_jsonl

ALL_CLEAR = "Nothing stands in the way of training."
CODE = r"""
class Game:
    def __init__(self, says="more", fails=""):
        self.says, self.fails, self.turns = says, fails, 0

    def reset(self, secret):
        assert self.fails != "reset", "no board"

    def step(self, action):
        assert self.fails != "step", "no move"
        self.turns += 1
        return self.says, 0.25, False

def turns(environment):
    return environment.turns

def spoken(messages):
    return len(messages)

def in_trl(completions, **kwargs):
    return [game.turns == 5 for game in kwargs["environments"]]
"""
GAME = {"factory": "mine.py:Game"}
CALCULATOR = {"tools": ["calculator"]}


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"add {a} and 3", "answer": a + 3, "secret": a} for a in range(4, 9)])
    model, rollout = str(tiny(max_position_embeddings=2048)), {"engine": "transformers", "max_new_tokens": 8}
    return {"model": {"name": model}, "data": {"train": "rows.jsonl"}, "rollout": rollout}


def check(config, **sections):
    return "\n".join(run_check(load_config(config | sections))[0])


def test_each_source_has_its_environment_and_its_parts_of_the_reward(config):
    sources = ["rows.jsonl", {"path": "rows.jsonl", "environment": GAME}]
    config |= {"data": {"train": sources}, "environment": CALCULATOR, "rewards": ["exact_match"]}
    plan = plan_for(config)
    found = [(each.problems[0].layout.environment.key, each.problems[0].layout.rewards) for each in plan.train]
    assert found == [("environment", ("exact_match",)), ("data.train.1.environment", ("exact_match", "environment"))]
    prompts = [plan.model.tokenizer.decode(list(each.prompts[0].token_ids)) for each in plan.train]
    assert ["calculator(expression" in prompt for prompt in prompts] == [True, False]

    before = {"fingerprints": fingerprints(plan)}
    Path("mine.py").write_text(CODE + "# mended")
    (change,) = changed_facts(before, {"fingerprints": fingerprints(plan)})
    assert (change.key, change.effect) == ("data.train.1.environment.files", "unknown")


def test_what_no_episode_could_start_on_or_earn_from_is_refused(config):
    with pytest.raises(InputError, match="its environment gives no reward"):
        plan_for(config | {"environment": CALCULATOR})
    with pytest.raises(InputError, match="pass_reward is environment, but the environment gives no reward"):
        check(config, environment=CALCULATOR, rewards=["exact_match"], eval={"pass_reward": "environment"})
    write_jsonl(Path("rows.jsonl"), [{"prompt": "a"}])
    with pytest.raises(InputError, match=r"environment asks for 'secret', which .*rows.jsonl does not have"):
        plan_for(config | {"environment": GAME})


def test_check_calls_the_tool_and_marks_only_the_turns(config):
    report = check(config, environment=CALCULATOR, rewards=["exact_match"])
    # The tiny tokenizer has no capital T.
    played = "assistant:⟦call: calculator(1 + 1)<end>⟧user:result: 2<end>assistant:⟦_he answer is 7.<end>⟧\n"
    assert f"user:add 4 and 3<end>{played}" in report
    assert ALL_CLEAR in report


def test_check_gives_rewards_the_episode_and_hides_secrets(config):
    environment = GAME | {"settings": {"says": "open-sesame"}, "secrets": ["says"]}
    report = check(config, environment=environment, rewards=["mine.py:turns", "mine.py:spoken", "mine.py:in_trl"])
    assert "⟧user:[hidden]<end>assistant:⟦" in report
    assert "The environment's reward: 0.5," in report
    assert "turns 2, spoken 2, in_trl 0" in report
    assert ALL_CLEAR in report


def test_check_shows_each_context_where_the_template_rewrites_earlier_turns(config):
    config["data"]["chat_template"] = "{{ messages | length }}:{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    first, second = re.findall(r"^  \| (.*)", check(config, environment=GAME), re.M)
    assert first == "1:add 4 and 3<end>⟦_et me try 5.<end>⟧"
    assert second == "3:add 4 and 3<end>_et me try 5.<end>more<end>⟦_he answer is 7.<end>⟧"


def test_check_reports_a_fault_with_its_cause(config, notes):
    with pytest.raises(InputError, match=r"(?s)cannot start on .*line 1: Traceback.*no board"):
        check(config, environment=GAME | {"settings": {"fails": "reset"}})
    report = check(config, environment=GAME | {"settings": {"fails": "step"}})
    assert "on rows, the environment lost a made-up episode (exception)." in report
    assert re.search(r"(?s)Let me try 5.*AssertionError: no move", notes[-1])


def test_score_reads_a_saved_conversation_and_leaves_out_what_needs_the_environment(config, notes):
    messages = [{"role": role, "content": "7"} for role in ("user", "assistant", "user", "assistant")]
    row = {"source": "rows", "row": 1, "prompt": "add 4 and 3", "answer": 7, "completion": "7", "weights_version": 0}
    row |= {"messages": messages, "opening_messages": 1}
    saved = write_jsonl(Path("saved.jsonl"), [row | {"finish_reason": reason} for reason in ("stop", "max_turns")])
    rewards = ["mine.py:turns", "mine.py:spoken", {"name": "exact_match", "require_finished": True}]
    results = run_score(load_config(config | {"environment": GAME, "rewards": rewards}), saved)
    assert [each["rewards"] for each in results] == [{"spoken": 4, "exact_match": 1}, {"spoken": 4, "exact_match": 0}]
    assert notes == ["grpo score cannot replay an environment, so the scores leave out its own reward, turns."]
    with pytest.raises(InputError, match="cannot replay an environment"):
        run_score(load_config(config | {"environment": GAME}), saved)
