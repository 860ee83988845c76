"""Templates that want calls in a style of their own: with ids, with JSON in a text, as content, or in channels."""

import json

import pytest

from rewards.environments.records import ToolCall
from tests.support.chats import ADD, byte_tokenizer, encoder_for, real_template, start, tool, user

pytestmark = pytest.mark.quick
ONE_AND_TWO = ToolCall("add", {"a": 1, "b": 2})
ARGUMENTS = '{"a": 1, "b": 2}'
TOOLS = "{% if tools %}Use <tool_call> for {{ tools | tojson }}{% endif %}"
TURNS = "{%% for m in messages %%}[{{ m.role }}]{{ m.content }}%s<|im_end|>{%% endfor %%}"
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
# It takes a result only directly after a call with the same id.
WITH_IDS = (
    "{% if m.role == 'tool' and m.tool_call_id != messages[loop.index0 - 1].tool_calls[0].id %}{{ fail() }}{% endif %}"
    "{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ fail() }}{% endif %}"
    "[TOOL_CALLS][{{ dict(c.function, id=c.id) | tojson }}]{% endfor %}"
)


def template(calls):
    return byte_tokenizer(TOOLS + TURNS % calls + PROMPT)


def history(tokenizer, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    chat = [
        user("hi"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        tool("3") | {"tool_call_id": "call_1"},
    ]
    encoder, problem = encoder_for(tokenizer, None, prompt=chat)
    return tokenizer.decode(list(next(encoder.encode([problem])).token_ids))


@pytest.mark.parametrize(
    "calls",
    [
        "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}",
        WITH_IDS,
        "",
    ],
)
def test_an_earlier_call_reads_the_same_as_an_object_and_as_json(calls):
    shown = history(template(calls), ARGUMENTS)
    assert ARGUMENTS in shown
    assert shown == history(template(calls), json.loads(ARGUMENTS))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "glm5", "gemma4", "gptoss", "deepseekv3", "llama3_2"])
def test_so_it_does_in_real_templates(name):
    tokenizer = byte_tokenizer(real_template(name))
    assert history(tokenizer, ARGUMENTS) == history(tokenizer, json.loads(ARGUMENTS))


def play(tokenizer, turn, end="<|im_end|>"):
    """Two turns of the same call. Returns the text that is put after each."""
    stop = tokenizer.convert_tokens_to_ids(end)
    conversation, added = start(tokenizer, [ADD], [stop]), []
    for _ in range(2):
        so_far = [*conversation.context.tolist(), *(ids := [*tokenizer.encode(turn), stop])]
        assert conversation.add_turn(ids, True).calls == [ONE_AND_TWO]
        conversation.add_replies([tool("3")], 20)
        assert conversation.context.tolist()[: len(so_far)] == so_far
        added.append(tokenizer.decode(conversation.context[len(so_far) :]))
    return added


@pytest.mark.parametrize(
    ("calls", "turn"),
    [
        (WITH_IDS, f'[THINK][TOOL_CALLS]no[/THINK][TOOL_CALLS][{{"name": "add", "arguments": {ARGUMENTS}}}]'),
        (WITH_IDS, f"So.[TOOL_CALLS]add[ARGS]{ARGUMENTS}"),
        ("", f'<reasoning><tool_call>{{</reasoning><tool_call>{{"name": "add", "arguments": {ARGUMENTS}}}</tool_call>'),
    ],
)
def test_an_episode_is_played_in_the_templates_own_format(calls, turn):
    assert play(template(calls), turn) == ["[tool]3<|im_end|>[assistant]"] * 2


@pytest.fixture
def harmony():
    tokenizer = byte_tokenizer(real_template("gptoss"))
    tokenizer.add_tokens([f"<|{name}|>" for name in ("start", "end", "channel", "message", "call", "return")], True)
    return tokenizer


@pytest.mark.parametrize(
    "header",
    ["<|channel|>commentary to=functions.add <|constrain|>json", " to=functions.add<|channel|>commentary json"],
)
def test_calls_in_channels(harmony, header):
    thought = "<|channel|>analysis<|message|>Not to=functions.sub<|message|>{}<|end|><|start|>assistant"
    result = '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"3"<|end|><|start|>assistant'
    assert play(harmony, f"{thought}{header}<|message|>{ARGUMENTS}", "<|call|>") == [result] * 2
    assert start(harmony, [ADD]).add_turn(harmony.encode(f"{header}<|message|>{{"), True).calls[0].error


def test_the_analysis_channel_is_dropped_where_the_template_drops_it(harmony):
    conversation = start(harmony)
    turn = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Five."
    conversation.add_turn(harmony.encode(turn), True)
    conversation.add_replies([user("No.")], 20)
    chat = [user("hi"), {"role": "assistant", "thinking": "Hm.", "content": "Five."}, user("No.")]
    assert harmony.decode(conversation.context) == harmony.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
