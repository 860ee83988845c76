"""Worked examples open as the episodes of their environment do."""

import pytest

from grpo import InputError
from grpo.data.call_style import as_message
from tests.support.chats import user
from tests.support.runs import plan_for, write_jsonl
from tests.support.supervised import bracketed

GAME = """
import random

class Game:
    def reset(self, prompt, size):
        return {result}

    def step(self, action):
        return None, 1.0, True

"""
REPLY = as_message("12", [])


@pytest.fixture
def load(tiny, tmp_path):
    def load(rows, result="f'up to {size}'", own=(), data=None, environment=None):
        (tmp_path / "game.py").write_text(GAME.format(result=result))
        game = environment or {"factory": f"{tmp_path}/game.py:Game"}
        prompts = str(write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "hi", "size": 9}]))
        train = [{"path": prompts, "environment": game if has_it else None} for has_it in own] or prompts
        settings = {
            "model": {"name": str(tiny())},
            "data": {"train": train, "prompt_template": "do {prompt}!"} | (data or {}),
            "environment": None if own else game,
            "rewards": ["repetition"],
            "supervised": {"data": str(write_jsonl(tmp_path / "worked.jsonl", rows))},
            "rollout": {"max_new_tokens": 5},
        }
        plan = plan_for(settings)
        return [text for example in plan.worked.all for text in bracketed(example, plan.model.tokenizer)]

    return load


@pytest.mark.parametrize("own", [(), (True,)], ids=["the config's", "the source's"])
def test_each_form_gets_the_text_of_reset_once(load, own):
    rows = [
        {"prompt": "hi", "completion": "12"},
        {"prompt": "hi\n\nup to 9", "completion": "12"},
        {"prompt": "do hi!\n\nup to 9", "completion": "12"},
        {"prompt": [user("hi")], "completion": [REPLY]},
        {"prompt": [user("do hi!\n\nup to 9"), REPLY]},
    ]
    texts = load([row | {"size": 9} for row in rows], own=own)
    assert texts == ["<s>user:do hi!\n\nup to 9<end>assistant:⟦12<end>⟧"] * len(rows)


@pytest.mark.parametrize(
    ("result", "opening"),
    [
        ("f'use {len(prompt)} letters'", "say hi\n\nuse 6 letters"),
        ("[{'role': 'user', 'content': f'task {len(prompt)} is: {prompt}'}]", "task 6 is: say hi"),
    ],
)
def test_a_text_of_reset_that_depends_on_the_prompt_comes_once_too(load, result, opening):
    rows = [{"prompt": prompt, "completion": "12", "size": 9} for prompt in ("say hi", opening)]
    assert load(rows, result, data={"prompt_template": None}) == [f"<s>user:{opening}<end>assistant:⟦12<end>⟧"] * 2


@pytest.mark.parametrize(
    ("prompt", "result"),
    [
        ("count up to 3", "'up to 9'"),
        ("count up to 3\n", "'up to 9'"),
        ("count up to 3", "f'up to {int(prompt[-1]) * 3}'"),
    ],
)
def test_a_prompt_that_only_resembles_the_text_of_reset_gets_that(load, prompt, result):
    texts = load([{"prompt": prompt, "completion": "12", "size": 9}], result, data={"prompt_template": None})
    assert texts == [f"<s>user:{prompt}\n\nup to 9<end>assistant:⟦12<end>⟧"]


@pytest.mark.parametrize(
    ("result", "opening"),
    [
        ("'now use these words' + ' a' * prompt.count('i')", "hi\n\nnow use these words a"),
        ("f'now use {len(prompt)} letters'", "hi\n\nnow use 7 letters"),
        ("[{'role': 'user', 'content': prompt.upper() + ' now use few words'}]", "HI now use few words"),
    ],
)
def test_a_text_of_reset_is_never_doubled(load, result, opening):
    try:
        (text,) = load([{"prompt": opening, "completion": "12", "size": 9}], result, data={"prompt_template": None})
    except InputError as error:
        text = str(error)
    assert text == f"<s>user:{opening}<end>assistant:⟦12<end>⟧" or "seems to hold the text of" in text


def test_reset_may_set_the_whole_task(load):
    for row in ({"completion": "12"}, {"messages": [user("up to 9"), REPLY]}):
        assert load([row | {"size": 9}], data={"prompt_template": None}) == ["<s>user:up to 9<end>assistant:⟦12<end>⟧"]


def test_reset_gets_a_chats_prompt_in_the_form_of_rl_and_may_replace_it(load):
    rows = [{"messages": [user("hi"), REPLY], "size": size} for size in (1, 2)]
    assert load(rows, "[{'role': 'user', 'content': prompt[::-1] * size}]") == [
        f"<s>user:{text}<end>assistant:⟦12<end>⟧" for text in ("ih", "ihih")
    ]


def test_a_held_out_prompt_is_known_under_the_text_of_reset(load, tmp_path):
    data = {"eval": str(write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "ho", "size": 9}]))}
    rows = [{"messages": [user(f"do {text}!\n\nup to 9"), REPLY], "size": 9} for text in ("hi", "ho")]
    assert len(load(rows, data=data)) == 1


@pytest.mark.parametrize(
    ("more", "settings", "cause"),
    [
        ({}, {}, "needs the column 'size'"),
        ({"size": 2}, {"result": "str(random.randrange(size))"}, "draws another at each call"),
        ({"size": 0}, {"result": "str(1 / size)"}, "failed.*ZeroDivisionError"),
        ({"size": 9}, {"own": (True, False)}, "differ in their environments"),
        ({}, {"environment": {"command": ["true"]}}, "the agent writes its own prompts"),
    ],
)
def test_an_opening_that_cannot_be_known_must_be_given(load, more, settings, cause):
    row = {"messages": [user("as seen"), REPLY]} | more
    with pytest.raises(InputError, match=f"(?s)line 1: the prompt .* is not known(?=.*opening_messages).*{cause}"):
        load([row], **settings)
    assert load([row | {"opening_messages": 1}], **settings) == ["<s>user:as seen<end>assistant:⟦12<end>⟧"]


@pytest.mark.parametrize("size", [0, 2, "one"])
def test_an_opening_must_end_before_a_turn(load, size):
    with pytest.raises(InputError, match="opening_messages is"):
        load([{"messages": [user("hi"), REPLY], "opening_messages": size}])
