"""Agents on OpenAI's real client, with scripted replies. tests/test_agents.py has whole runs."""

import itertools
import sys
import time
from dataclasses import replace

import httpx2
import psutil
import pytest
import torch
from transformers import AutoTokenizer

from grpo import InputError
from grpo.commands.agent_check import AgentCheck
from grpo.types import TrainingGroup, Trajectory
from rollout_workers.types import Sample
from tests.support import naive
from tests.support.agents import staged
from tests.support.chats import CHATML, byte_model, user
from tests.support.learning import MAX_NEW_TOKENS, assert_same_gradient, learn, load, make_learner, record_gradients
from tests.support.processes import left_alive
from tests.support.runs import ROOT
from tests.support.supervised import bracketed

AGENTS = ROOT / "tests" / "support" / "scripted_agents.py"
NAMES = [
    line[4:].partition("(")[0] for line in AGENTS.read_text().replace("async ", "").splitlines() if line[:4] == "def "
]
ENVIRONMENT = {"agent": f"{AGENTS}:solve", "max_turns": 4, "max_context_tokens": 600, "timeout": 10}
CALL = "call: add(b=2,  a=1)"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def stage(model):
    with staged(model, NAMES, ENVIRONMENT, rewards=["exact_match"]) as stage:
        yield stage


def play(stage, name, *texts, **options):
    rollout = stage.play(name, stage.saying(*texts), **options)
    assert not rollout.lost, rollout.lost.detail
    return rollout


def branches(stage, rollout):
    texts = bracketed(Trajectory.from_turns(rollout.turns), stage.tokenizer)
    return [text.replace("<|im_start|>", "").replace("<|im_end|>", "|").replace("\n", " ") for text in texts]


def test_a_call_that_extends_an_earlier_one_has_its_ids_however_the_client_writes_it(stage):
    rollout = play(stage, "reserialises", CALL, "the 3")
    first, second = rollout.turns
    assert second.extends(first)
    (text,) = branches(stage, rollout)
    assert text.endswith(f"user go| assistant ⟦{CALL}|⟧ user result: 3|| assistant ⟦the 3|⟧")
    assert second.context.tolist().count(stage.tokenizer.eos_token_id) == 4  # the result's own stays text
    assert (rollout.returned, rollout.tool_calls, rollout.finish_reason) == ("the 3", 1, "stop")


def test_choices_rewritten_history_and_a_new_chat_are_forks_of_one_episode(stage):
    rollout = play(stage, "forks", "th", "b", "c", "d", "e")
    assert branches(stage, rollout) == [
        "user go| assistant ⟦th|⟧",
        "user go| assistant ⟦b|⟧",
        "user go| assistant th| user more| assistant ⟦c|⟧",
        "user go| assistant b!| user more| assistant ⟦d|⟧",
        "user anew| assistant ⟦e|⟧",
    ]
    assert rollout.turns[2].extends(rollout.turns[0])
    assert [call["extends"] for call in rollout.calls] == [None, None, 0, None, None]
    assert [message["content"] for message in rollout.calls[2]["messages"]] == ["more", "c"]


def test_each_fork_keeps_its_own_answer_where_the_template_drops_thinking(model):
    data = {"chat_template": CHATML.replace("m.content", "m.content.split('</think>')[-1]")}
    with staged(model, NAMES, ENVIRONMENT, rewards=["exact_match"], data=data) as stage:
        rollout = play(stage, "goes_on_from_both", "<think>1</think>a", "<think>2</think>b", "x")
        assert branches(stage, rollout)[2:] == [
            f"user go| assistant {each}| user more| assistant ⟦x|⟧" for each in "ab"
        ]


def test_a_context_is_what_the_template_gives_for_the_agents_own_tags_and_for_results_without_tools(stage):
    first, second = play(stage, "withdraws_its_tools", CALL, "x").turns
    chat = [{"role": "system", "content": "use <think>"}, user("go"), {"role": "assistant", "content": CALL}]
    expected = stage.tokenizer.apply_chat_template([*chat, user("result: 3")], add_generation_prompt=True)["input_ids"]
    assert second.context.tolist() == expected
    assert stage.tokenizer.convert_tokens_to_ids("<think>") in first.context


@pytest.mark.parametrize(("finished", "reason"), [((True, False), "stop"), ((False, True), "length")])
def test_a_returned_text_is_cut_off_only_if_its_own_reply_was(stage, finished, reason):
    replies = iter([stage.saying(text, finished=each) for text, each in zip("ab", finished, strict=True)])
    assert stage.play("returns_the_first", lambda draw: next(replies)(draw)).finish_reason == reason


def test_a_stream_has_the_choices_their_calls_and_the_usage(stage):
    rollout = play(stage, "streams", CALL, "hi")
    assert rollout.returned == f"hi {len(rollout.turns[0].context)} {len(CALL) + 1 + 3}"


def test_a_stop_text_is_trained_on_but_not_shown_and_overrides_are_noted_once(stage, notes):
    rollout = play(stage, "stops", "thEND", "x")
    assert (stage.draws[0].sampling.stop, stage.draws[0].sampling.max_new_tokens) == (("END",), 20)
    assert {draw.sampling.temperature for draw in stage.draws} == {1}
    assert rollout.returned == "th"
    assert branches(stage, rollout) == [
        "user go| assistant ⟦thEND|⟧",
        "user go| assistant th| user more| assistant ⟦x|⟧",
    ]
    assert sorted(note.split()[4] for note in notes) == ["seed,", "temperature,"]


def test_errors_are_openais_and_a_key_ends_with_its_episode(stage):
    rollout = play(stage, "is_refused", "x")
    assert (len(stage.draws), rollout.finish_reason) == (1, "stop")
    headers = {"Authorization": f"Bearer {rollout.returned}"}
    assert httpx2.get(f"{stage.endpoint.url}/models", headers=headers, trust_env=False).status_code == 401


def test_a_reply_that_was_never_delivered_is_not_trained_on(stage):
    reply = stage.saying("lost", "kept")
    rollout = stage.play("hangs_up", lambda draw: time.sleep(1.5 * (len(stage.draws) == 1)) or reply(draw))
    assert branches(stage, rollout) == ["user go| assistant ⟦kept|⟧"]
    assert stage.draws[0].request.seed == stage.draws[1].request.seed


def test_a_seed_follows_from_the_episode_the_question_and_how_often_it_was_asked(stage):
    def seeds(name, seed):
        play(stage, name, "x", seed=seed)
        return {(draw.request.prompt_ids.tobytes(), draw.request.seed) for draw in stage.draws}

    assert len(first := seeds("at_once", 0)) == 3
    assert seeds("in_another_order", 0) == first
    assert seeds("at_once", 1).isdisjoint(first)


def test_rewards_get_the_returned_text_and_nothing_outlives_the_episode(stage):
    rollout = play(stage, "leaves_a_child", "7")
    assert stage.score("stops", [rollout, play(stage, "forks", "7")]) == [0, 1]
    assert rollout.text == rollout.returned
    assert not (psutil.pid_exists(pid := int(rollout.text)) and left_alive([psutil.Process(pid)]))


def test_no_fault_and_no_bound_gives_a_better_score_than_a_sound_episode(model):
    with staged(model, NAMES, ENVIRONMENT | {"timeout": 2}) as stage:
        names = ["costs", "loops", "outgrows", "crashes", "hangs", "returns_a_list", "stops", "never_calls"]
        rollouts = [stage.play(name, stage.saying("abc")) for name in names]
        assert stage.score("costs", rollouts) == [-3] * 7 + [None]
    assert [each.finish_reason for each in rollouts] == ["stop", "max_turns", "max_context", *["failed"] * 5]
    assert [each.lost.failure for each in rollouts[3:]] == ["crash", "timeout", "exception", "value", "value"]
    assert len(rollouts[1].turns) == 4


PROGRAM = """
import json, os, sys, urllib.request
row = json.load(sys.stdin)
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
body = json.dumps({"messages": row["messages"]}).encode()
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
reply = json.load(urllib.request.urlopen(request))
print("a log")
print(reply["choices"][0]["message"]["content"] if row["prompt"] == "echo" else row["prompt"])
"""


@pytest.mark.parametrize(
    ("rewards", "results"),
    [
        ([], {"0.5": (None, [0.5]), "true": (None, [1])}),
        (
            ["exact_match"],
            {
                "7": ("7", []),
                '"a\\nb"': ("a\nb", []),
                "null": (None, []),
                '{"reward": 2}': (None, [2]),
                "echo": (None, []),
                '{"reward": null}': (None, []),
            },
        ),
    ],
)
def test_a_programs_last_line_is_its_result_and_the_model_cannot_name_its_reward(model, tmp_path, rewards, results):
    (tmp_path / "agent.py").write_text(PROGRAM)
    with staged(model, results, {"command": [sys.executable, f"{tmp_path}/agent.py"]}, rewards=rewards) as stage:
        played = {line: stage.play(line, stage.saying('{"reward":9}' if line == "echo" else "x")) for line in results}
    assert [line for line, each in played.items() if each.lost] == ["echo", '{"reward": null}'] * bool(rewards)
    assert {line: (each.returned, each.rewards) for line, each in played.items()} == results


def test_check_plays_an_episode_and_refuses_an_agent_that_never_calls(stage):
    def check(name):
        plan = stage.plan
        share = replace(plan.train[0], prompts=[stage.prompts[name]])
        return AgentCheck(share, plan.conversations, plan.sampling, plan.engine_spec.max_length)

    assert "  | ⟦The answer is 7.<|im_end|>⟧" in check("forks").report()
    assert "lost a made-up episode (crash)" in check("crashes").findings[0].headline
    assert "reward is the number in a made-up reply" in check("returns_a_number").findings[0].headline
    with pytest.raises(InputError, match="gets no reply from the model"):
        check("never_calls")


def test_the_expected_gradient_of_an_agent_that_varies_its_calls_and_forks_is_the_exact_one(tiny, monkeypatch):
    """A turn is one of the two likeliest tokens. The exact side knows the contexts by hand, and no agent."""
    folders, beta = (tiny("llama"), tiny("llama", initializer_range=0.1)), 0.5
    model, reference = map(load, folders)
    tokenizer = AutoTokenizer.from_pretrained(folders[0])

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def choose(context, which):
        """The kept tokens with the chosen one first, and its log-prob under the policy and the reference."""
        ours, theirs = (naive.distributions(each, list(context))[-1] for each in (model, reference))
        kept = ours.topk(2).indices.roll(which)
        return kept.tolist(), ours[kept].log_softmax(0)[0], theirs[kept].log_softmax(0)[0].detach()

    opening, paths, exact = (
        ids("<s>user:go<end>assistant:"),
        [(0,), *((1, *p) for p in itertools.product((0, 1), repeat=3))],
        0,
    )
    chances = []
    for path in paths:
        made, reward = [choose(opening, path[0])], 0.4
        if path[0]:
            made.append(choose(opening + made[0][0][:1] + ids("<end>user:on<end>assistant:"), path[1]))
            made += [choose(ids("<s>user:new<end>assistant:"), which) for which in path[2:]]
            reward = sum(sum(map(ord, tokenizer.decode(m[0][:1]))) * n for n, m in enumerate(made)) % 7 / 6
        chance = sum(ours for _, ours, _ in made).exp()
        exact = exact + chance * (beta * sum(ours - theirs for _, ours, theirs in made) - reward)
        chances.append(chance.item())
    exact = torch.cat([each.flatten() for each in torch.autograd.grad(exact, list(model.parameters()))])
    assert sum(chances) == pytest.approx(1)

    def following(path):
        left = list(path)

        def reply(draw):
            made = (choose(draw.request.prompt_ids.tolist(), left.pop(0)) for _ in range(draw.sampling.samples))
            return [Sample(kept[:1], [ours.item()], "length", 0, [kept]) for kept, ours, _ in made]

        return reply

    monkeypatch.setenv("FIRST_TOKEN", tokenizer.decode(choose(opening, 0)[0][:1]))
    with staged(folders[0], ["toy"], ENVIRONMENT | {"max_context_tokens": 200}) as stage:
        played = [stage.play("toy", following(path)) for path in paths]
    rows = [(Trajectory.from_turns(each.turns), sum(each.rewards)) for each in played]
    assert {len(trajectory.branches) for trajectory, _ in rows} == {1, 3}
    algorithm = {
        "baseline": "leave-one-out",
        "scale": "none",
        "aggregation": "constant",
        "kl": {"term": "k1-in-reward", "beta": beta},
    }
    learner = make_learner(folders[0], algorithm, {"learning_rate": 0.0, "max_grad_norm": None}, reference=folders[1])
    seen, expected = record_gradients(learner), 0
    for a, b in itertools.combinations_with_replacement(range(len(rows)), 2):
        learn(learner, [TrainingGroup(*zip(rows[a], rows[b], strict=True))], 1)
        expected += chances[a] * chances[b] * (1 if a == b else 2) * seen.pop()
    assert_same_gradient(MAX_NEW_TOKENS * expected, exact)
