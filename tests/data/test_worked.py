"""From a file of worked examples to the tokens that are trained on."""

import json

import pandas as pd
import pytest

from grpo import InputError
from grpo.config.data import ChainSettings
from grpo.data.call_style import as_message
from grpo.data.chains import chain_rows
from rewards.environments.records import ToolCall
from tests.support import chats
from tests.support.chats import ADD, CHATML, byte_tokenizer, real_template, tool, user
from tests.support.runs import plan_for, write_jsonl
from tests.support.supervised import bracketed, warm_up_plan

CALL = as_message("", [ToolCall("add", {"a": 1, "b": 2})])
FUNCTION = {"name": "add", "arguments": '{"a": 1, "b": 2}'}
TOOLS = '''
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b
'''


def said(text):
    return as_message(text, [])


@pytest.fixture
def load(tiny, tmp_path):
    def load(rows, model=None, supervised=None, **more):
        file = write_jsonl(tmp_path / "worked.jsonl", rows) if isinstance(rows, list) else rows
        supervised = {"data": str(file)} | (supervised or {})
        plan = warm_up_plan({"model": {"name": str(model or tiny())}, "supervised": supervised} | more)
        return [text for example in plan.worked.all for text in bracketed(example, plan.model.tokenizer)]

    return load


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    return chats.byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi", "completion": "12"},
        {"Question": "hi", "Response": 12},
        {"prompt": "hi", "completion": "12<end>"},
        {"prompt": [user("hi")], "completion": [said("12")]},
        {"messages": [user("hi")], "completion": "12"},
        {"messages": [user("hi"), said("12")]},
        {"prompt": "hi", "messages": [user("hi"), said("12"), user("thanks")]},
        {"conversations": json.dumps([user("hi"), said("12")])},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "12"}]},
        {"instruction": "hi", "input": "", "output": "12"},
        {"prompt": "hi", "pass_rate": 0.5, "samples": [{"completion": c, "passed": c == "12"} for c in ("9", "12")]},
        {"prompt": "hi", "pass_rate": 0.5, "samples": [{"completion": c, "reward": c == "12"} for c in ("9", "12")]},
    ],
)
def test_each_form_trains_on_the_reply_and_its_stop_token(load, row):
    assert load([row]) == ["<s>user:hi<end>assistant:⟦12<end>⟧"]


@pytest.mark.parametrize("write", ["to_csv", "to_parquet", "to_excel"])
def test_other_files_give_the_same(load, tmp_path, write):
    file = tmp_path / f"worked.{write.removeprefix('to_').replace('excel', 'xlsx')}"
    getattr(pd.DataFrame({"question": ["hi"], "steps": ["007"]}), write)(file, index=False)
    assert load(file, supervised={"completion_field": "steps"}) == ["<s>user:hi<end>assistant:⟦007<end>⟧"]


def test_no_part_of_a_row_is_passed_over(load):
    assert load([{"instruction": "a", "input": "b", "output": "c"}]) == ["<s>user:a\n\nb<end>assistant:⟦c<end>⟧"]
    (text,) = load([{"messages": [user("a"), said("b"), user("c")], "completion": "d"}])
    assert text == "<s>user:a<end>assistant:b<end>user:c<end>assistant:⟦d<end>⟧"


def test_without_a_template_it_ends_with_the_end_of_the_text(load):
    assert load([{"prompt": "1+1=", "completion": "2"}], data={"chat": False}) == ["<s>1+1=⟦2</s>⟧"]


def test_a_sample_that_was_cut_off_gets_no_stop_token(load):
    row = {"prompt": "hi", "pass_rate": 1, "samples": [{"completion": "12", "passed": True, "finish_reason": "length"}]}
    assert load([row]) == ["<s>user:hi<end>assistant:⟦12⟧"]


def test_every_turn_is_trained_on_except_a_greeting_and_those_without_weight(load):
    chat = [said("yo"), user("a"), said("b"), user("c"), said("d") | {"weight": 0}, user("e"), said("f"), said("g")]
    assert load([{"messages": chat}]) == [
        "<s>assistant:yo<end>user:a<end>assistant:⟦b<end>⟧user:c<end>assistant:d<end>user:e<end>assistant:⟦f\ng<end>⟧"
    ]


def test_a_stop_tokens_name_within_a_turn_cuts_nothing(load, byte_model):
    (text,) = load([{"prompt": "hi", "completion": "write <|im_end|> here"}], byte_model)
    assert text.endswith("⟦write <|im_end|> here<|im_end|>⟧")


def test_the_prompt_has_the_very_ids_of_rl(tiny, tmp_path):
    rows = str(write_jsonl(tmp_path / "rows.jsonl", [{"task": "hi", "n": 3, "completion": "12"}]))
    source = {"path": rows, "prompt_field": "task", "prompt_template": "do {prompt} {n}x", "system_prompt": "be good"}
    data = {"train": source, "examples": [{"prompt": "q", "completion": "a"}]}
    source["prompt_template"] = "do {prompt}!"
    plan = plan_for(
        {"model": {"name": str(tiny())}, "data": data, "rewards": ["repetition"], "supervised": {"data": rows}}
        | {"rollout": {"max_new_tokens": 5}}
    )
    (example,), (prompt,) = plan.worked.all, plan.train[0].prompts
    assert example.prefix.tolist() == list(prompt.token_ids)
    assert bracketed(example, plan.model.tokenizer)[0].endswith("assistant:a<end>user:do hi!<end>assistant:⟦12<end>⟧")


def test_the_environments_tools_are_written_as_in_an_episode_and_their_replies_are_not_trained(
    load, byte_model, tmp_path
):
    (tmp_path / "tools.py").write_text(TOOLS)
    row = {"messages": [user("1+2?"), CALL, tool("3"), said("It is 3.")]}
    (text,) = load([row], byte_model, environment={"tools": [f"{tmp_path}/tools.py:add"]})
    assert "add(a: integer, b: integer) Adds two numbers." in text
    assert text.endswith(
        "assistant\n⟦call: add(a=1, b=2)<|im_end|>⟧\n<|im_start|>user\nresult: 3<|im_end|>\n"
        "<|im_start|>assistant\n⟦It is 3.<|im_end|>⟧"
    )
    with pytest.raises(InputError, match="line 1 has a tool call, which the chat template does not write"):
        load([row], byte_model)


@pytest.mark.parametrize(
    "call",
    [CALL, CALL | {"tool_calls": json.dumps(CALL["tool_calls"])}, {"role": "assistant", "function_call": FUNCTION}],
)
def test_a_rows_own_tools_give_what_transformers_renders(load, byte_model, call):
    chat, template = [user("1+2?"), CALL, tool("3"), said("It is 3.")], real_template("qwen2_5")
    (text,) = load(
        [{"messages": [chat[0], call, *chat[2:]], "tools": [ADD]}], byte_model, data={"chat_template": template}
    )
    expected = byte_tokenizer(template).apply_chat_template(chat, tools=[ADD], tokenize=False)
    assert text.replace("⟦", "").replace("⟧", "") == expected.rstrip()
    assert [piece.partition("⟧")[0] for piece in text.split("⟦")[1:]] == [
        '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call><|im_end|>',
        "It is 3.<|im_end|>",
    ]


def test_where_the_template_drops_earlier_thinking_each_turn_has_the_context_that_it_would_get(load, byte_model):
    chat = [user("a"), said("<think>\nhm\n</think>\n\nb"), user("c"), said("d") | {"reasoning_content": "so"}]
    first, second = load([{"messages": chat}], byte_model, data={"chat_template": real_template("qwen3")})
    assert first.endswith("assistant\n⟦<think>\nhm\n</think>\n\nb<|im_end|>⟧")
    assert second.endswith(
        "\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n⟦<think>\nso\n</think>\n\nd<|im_end|>⟧"
    )
    assert "hm" not in second


@pytest.mark.parametrize(
    ("completion", "trained"),
    [("<think>\nhm</think>b", "hm</think>b"), ("hm</think>b", "hm</think>b"), ("b", "\n</think>\n\nb")],
)
def test_reasoning_that_the_template_opens_is_opened_once_and_closed(load, byte_model, completion, trained):
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n", "assistant\n<think>{{ '\n' }}"
    )
    (text,) = load([{"prompt": "a", "completion": completion}], byte_model, data={"chat_template": template})
    assert text.endswith(f"assistant\n<think>\n⟦{trained}<|im_end|>⟧")


def test_examples_that_do_not_fit_are_counted_and_dropped_and_one_that_just_fits_stays(load, notes):
    rows = [{"prompt": "hi", "completion": "a" * length} for length in (236, 237, 10**6, 0)]  # the rest is 20 tokens
    assert load(rows) == [f"<s>user:hi<end>assistant:⟦{'a' * 236}<end>⟧"]
    assert any("Dropped 2 of 4" in note and "context of 256" in note and "lines 2, 3" in note for note in notes)
    assert any("Dropped 1 of 4" in note and "blank" in note for note in notes)


@pytest.mark.parametrize("held_out", ["eval", "eval_fraction"])
def test_a_held_out_prompt_is_taken_out_wherever_a_chat_asks_it(load, tmp_path, held_out):
    prompts = str(write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "one"}, {"prompt": "two"}]))
    data = {"eval": prompts} if held_out == "eval" else {"train": prompts, "eval_fraction": 0.5}
    system = {"role": "system", "content": "s"}
    asked = [
        [*before, user(text), said("x")]
        for text in ("One ", "two", "three")
        for before in ([], [system], [user("hello"), said("hi")])
    ]
    settings = {"data": data, "rewards": ["repetition"], "eval": {"max_prompts": 1}, "rollout": {"max_new_tokens": 5}}
    assert len(load([{"messages": chat} for chat in asked], **settings)) == (3 if held_out == "eval" else 6)


def test_so_is_one_that_a_chat_asks_as_the_model_is_shown_it(load, tmp_path):
    rows = [{"prompt": "sky?", "choices": ["red", "blue"], "answer": "B"}]
    data = {"eval": str(write_jsonl(tmp_path / "prompts.jsonl", rows)), "prompt_template": "pick: {prompt}"}
    texts = ("pick: sky?\nA. red\nB. blue", "sky?\nA. red\nB. blue", "pick: sea?")
    asked = [{"messages": [user(text), said("x")]} for text in texts]
    kept = load(asked, data=data, rewards=["multiple_choice"], rollout={"max_new_tokens": 5})
    assert kept == ["<s>user:pick: sea?<end>assistant:⟦x<end>⟧"]


@pytest.mark.parametrize(("prompts", "kept"), [("ab", "c"), ("gg", "g")])
def test_a_column_that_the_environment_reads_tells_tasks_apart_only_if_their_prompts_do_not(
    load, tmp_path, prompts, kept
):
    (tmp_path / "game.py").write_text(
        "class Game:\n    def reset(self, answer): pass\n    def step(self, action): return None, 1.0, True\n"
    )
    rows = [{"prompt": prompt, "answer": n, "completion": str(n)} for n, prompt in enumerate(prompts + kept)]
    settings = {
        "data": {"eval": str(write_jsonl(tmp_path / "prompts.jsonl", rows[:2]))},
        "rollout": {"max_new_tokens": 5},
    }
    texts = load(rows, environment={"factory": f"{tmp_path}/game.py:Game"}, **settings)
    assert texts == [f"<s>user:{kept}<end>assistant:⟦2<end>⟧"]


def test_a_sample_of_a_model_whose_template_opened_its_reasoning_gets_the_tag(load, byte_model):
    row = {"prompt": "a", "pass_rate": 1, "samples": [{"completion": "hm</think>b", "passed": True}]}
    assert load([row], byte_model)[0].endswith("assistant\n⟦<think>\nhm</think>b<|im_end|>⟧")


def test_a_turn_ends_with_the_next_header_where_that_is_the_stop_token(load):
    template = "{% for m in messages %}{{ '<end>' if m.role == 'user' else 'bot:' }}{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}bot:{% endif %}"
    chat = [user("a"), said("b"), user("c"), said("d")]
    assert load([{"messages": chat}], data={"chat_template": template}) == ["<end>abot:⟦b<end>⟧cbot:⟦d<end>⟧"]


def test_gpt_oss_gets_its_channels_after_a_call_too(load, byte_model):
    result = {"role": "tool", "content": "3"}
    chat = [user("1+2?"), CALL | {"thinking": "add"}, result, said("3") | {"thinking": "so"}]
    last = load([{"messages": chat, "tools": [ADD]}], byte_model, data={"chat_template": real_template("gptoss")})[-1]
    assert "<|start|>functions.add to=assistant" in last
    assert "⟦<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>3<|return|>" in last


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("hi")]}, "line 1: the chat has no turn of the assistant"),
        ({"messages": [user("hi"), said("a") | {"weight": 0}, said("b")]}, "differ in `weight`"),
        ({"messages": [user("hi"), said("a") | {"tool_calls": "add"}]}, "`tool_calls` must be a list of calls"),
        ({"prompt": "hi", "completion": "a", "label": False}, "may mark bad completions"),
        ({"prompt": "hi", "answer": 3}, "no column 'completion'.*completion_field to one of: answer, prompt"),
        ({"prompt": "hi", "completion": "a" * 300}, "no worked example is left.*context of 256"),
        ({"prompt": "hi", "completion": {"text": "a"}}, "must be a text, or a list of messages"),
        ({"prompt": "hi", "pass_rate": 0, "samples": [{"completion": "a", "passed": False}]}, "No sample in .* passed"),
        ({"prompt": "hi", "pass_rate": 0.5, "samples": [{"reward": 0.3}, {"reward": 0.2}]}, "does not say which"),
    ],
)
def test_bad_input_is_named(load, row, message):
    with pytest.raises(InputError, match=message):
        load([row])


def test_chains_are_right_and_no_set_of_numbers_is_in_two_splits():
    splits = {}
    for split in ("train", "validation", "test"):
        rows = list(chain_rows(ChainSettings(steps=[1, 3], largest=9, size=300), split))
        assert len({row["prompt"] for row in rows}) == 300
        for row in rows:
            question = row["prompt"].removeprefix("What is ").removesuffix("?")
            assert eval(question) == int(row["answer"]) == int(row["completion"].split()[-1])
            assert [eval(line.replace("=", "==")) for line in row["completion"].split("\n")] == [True] * row["steps"]
            assert splits.setdefault(tuple(sorted(question.split()[::2])), split) == split
