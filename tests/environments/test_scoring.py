"""The environment's part of a score, and what rewards see of an episode."""

from dataclasses import replace

import pytest

from rewards.controls import under_control
from rewards.environments.records import Action
from rewards.environments.settings import EnvironmentSettings
from rewards.records import Outcome, RewardError, RewardSetupError, Score
from rewards.scorer import Scorer
from rewards.settings import parse_reward, spell_out_reward
from rewards.user_code import running
from tests.support.environments import make_environment, problem, user
from tests.support.runs import ROOT
from tests.support.scoring import reward_input, score_groups, totals

GAME = """
import threading
class Game:
    def reset(self):
        self.lock, self.moves = threading.Lock(), []
    def step(self, action):
        self.moves.append(action)
        return "go on", 1, False
def value(completion):
    return float(completion)
def of_trl(prompts, completions, **kwargs):
    games = kwargs["environments"]
    assert all(isinstance(game, Game) and not hasattr(game, "lock") for game in games)
    return [{"score": len(g.moves), "seen": [p, c]} for g, p, c in zip(games, prompts, completions)]
"""
RAISED, HUNG = Outcome(failure="exception", detail="KeyError: 1"), Outcome(failure="timeout")


@pytest.fixture
def scorer_of(written):
    file = written(GAME)

    def make(rewards=(), **sections):
        entries = [parse_reward(spell_out_reward(f"{file}:{r}" if r in ("value", "of_trl") else r)) for r in rewards]
        settings = {key: EnvironmentSettings(factory=f"{file}:Game", **more) for key, more in sections.items()}
        return Scorer(entries, environments=settings)

    return make


def played(outcome, completion="1", key="a", **fields):
    episode = outcome if isinstance(outcome, Outcome) else Outcome(outcome)
    return reward_input(completion, episode=episode, environment_key=key, **fields)


def test_each_environment_has_its_weight_and_its_rule_for_failures(scorer_of):
    sections = {"a": {"weight": 2}, "b": {"on_failure": -5}, "c": {"on_failure": "unscored"}}
    with scorer_of(**sections) as scorer:
        groups = [[played(each, key=key) for each in (3.0, -1.0, None, RAISED, HUNG)] for key in sections]
        scores = score_groups(scorer, *groups)
    assert [score.total for score in scores] == [6, -2, None, -2, -2, 3, -1, None, -5, -5, 3, -1, None, None, -1]
    assert [score.parts for score in scores[:4]] == [{"environment": value} for value in (3, -1, None, -1)]
    assert [score.failures.get("environment") for score in scores[2:5]] == [
        None,
        "raised KeyError: 1",
        "timed out after 30 s (its `timeout`)",
    ]


def test_a_lost_episode_reaches_no_reward_and_outscores_no_other(scorer_of):
    with scorer_of(["value"], a={}) as scorer:
        episodes = [played(None, "-2"), played(-1.0, "5"), played(HUNG, "9"), played(RAISED, "no number")]
        scores = score_groups(scorer, episodes, [reward_input("4")])
    assert [score.total for score in scores] == [-2, 4, -3, -3, 4]
    assert [list(score.failures) for score in scores] == [[], [], ["environment"], ["environment"], []]
    assert scores[-1].parts == {"value": 4}


def test_an_environment_that_keeps_failing_stops_the_run(scorer_of):
    with scorer_of(a={}, b={"on_failure": "stop"}) as scorer:
        with pytest.raises(RewardError, match="The environment keeps failing: on all 2 samples"):
            score_groups(scorer, [played(HUNG), played(HUNG)])
        with pytest.raises(RewardError, match="on_failure is stop, and the environment raised KeyError"):
            score_groups(scorer, [played(1.0, key="b"), played(RAISED, key="b")])


def test_rewards_see_the_conversation_and_the_environment(scorer_of, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    namesake = tmp_path / "elsewhere" / "mine.py"
    namesake.write_text("def ours(messages, environment):\n    return 10 * len(messages) + len(environment.moves)")
    scorer = scorer_of(["of_trl", f"{namesake}:ours", "value"], a={})
    with scorer, make_environment(factory=f"{tmp_path}/mine.py:Game") as environment:
        assert ["environment" in scorer.costly_fields([label]) for label in scorer.settings] == [True, True, False]
        scorer.check_columns(scorer.settings, [], "the data")
        episode = environment.start(problem())
        for text in "xy":
            episode.act(Action(text))
        messages = [user("q"), {"role": "assistant", "content": "x"}, user("go on")]
        fields = {"messages": messages, "opening_length": 1, "environment": episode.finish(snapshot=True).snapshot}
        (score,) = score_groups(scorer, [played(2.0, columns={"messages": []}, **fields)])
    assert score.parts == {"of_trl": 2, "ours": 32, "value": 1, "environment": 2}
    assert score.texts["of_trl/seen"] == str([messages[:1], messages[1:]]).replace("'", '"')


def test_a_reward_can_read_an_agent_whose_base_class_is_a_stand_in():
    agent = EnvironmentSettings(factory=f"{ROOT}/examples/environments/openrlhf_form.py:AgentExecutor")
    reward = parse_reward({"function": lambda environment: environment.turns})
    with running([reward], {"a": agent}, False, str) as (scorer, (environment,)):
        episode = environment.start(problem())
        episode.act(Action("no"))
        (score,) = score_groups(scorer, [played(0.0, environment=episode.finish(snapshot=True).snapshot)])
    assert (score.total, score.failures) == (1, {})


def test_without_an_episode_messages_is_the_column_or_else_the_one_turn():
    samples = [reward_input(columns={"messages": [1, 2, 3]}), reward_input()]
    assert totals([lambda messages: len(messages)], samples) == [3, 2]
    assert totals([lambda completion, messages=(): len(messages)], samples) == [3, 0]


def test_rewards_that_cannot_work_with_the_environments_are_refused(scorer_of):
    asks = pytest.raises(RewardSetupError, match="asks for 'environments'")
    with scorer_of([lambda completions, environments: []]) as scorer, asks:
        scorer.check_columns(scorer.settings, [], "the data")


@pytest.mark.quick
def test_the_format_control_is_blind_to_the_environment_and_pays_no_lost_episode():
    rewards, sound = {"math": parse_reward({"name": "math"})}, played(7.0, "It is 5.")
    for settings, parts in ((rewards, {"math": 0.0, "environment": 7.0}), ({}, {"environment": 7.0})):
        samples = (sound, replace(sound, completion=" "), replace(sound, episode=HUNG))
        assert [under_control("format", settings, s, Score(7.0, parts)).total for s in samples] == [1, 0, 0]
