import pickle

import pytest

from grpo import InputError
from grpo.data.tool_calls import find_format
from rewards.environments.records import ToolCall
from tests.support.chats import ADD, CHATML, byte_tokenizer, encoder_for, real_template, schema, start, tool

pytestmark = pytest.mark.quick

RUN = schema("run", "Runs code.", code="string")
ONE_AND_TWO = ToolCall("add", {"a": 1, "b": 2})
JSON = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
EXAMPLE = {"prompt": "1+2?", "calls": [{"name": "add", "arguments": {"a": 1, "b": 2}, "result": 3}], "completion": "3!"}


def format_of(template, name="auto"):
    return find_format(name, [ADD, RUN], byte_tokenizer(real_template(template)) if template else byte_tokenizer(), {})


def prompt_text(tokenizer, tools, **settings):
    encoder, problem = encoder_for(tokenizer, tools, **settings)
    return tokenizer.decode(list(next(encoder.encode([problem])).token_ids))


@pytest.mark.parametrize(
    ("template", "name"),
    [
        *[("qwen2_5", "hermes"), ("qwen3", "hermes"), ("qwen3_coder", "qwen3_xml"), ("qwen3_5_think", "qwen3_xml")],
        *[("nemotron_3_nano", "qwen3_xml"), ("glm4moe", "glm45"), ("glm5", "glm45"), ("llama3_2", "llama3_json")],
        *[("smollm2", "plain"), ("gemma3", "plain"), ("deepseek_r1_distill", "plain")],
    ],
)
def test_the_format_is_found_from_the_template(template, name):
    assert format_of(template).name == name


def test_a_tokenizers_own_response_template_comes_first():
    tokenizer = byte_tokenizer(real_template("qwen3").replace("tool_call>", "use>"))
    calls = {"open": "<use>", "close": "</use>", "content": "json", "repeats": True}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    found = find_format("auto", [ADD], tokenizer, {})
    assert found.parse(f"So <use>{JSON}</use>") == ("So", [ONE_AND_TWO])
    assert found.read("<use>{</use>")[1][0].error


@pytest.mark.parametrize(
    ("template", "text", "calls"),
    [
        ("qwen3", f"<tool_call>{JSON}</tool_call>\n<tool_call>{JSON}", [ONE_AND_TWO] * 2),
        ("qwen3", JSON, []),
        (
            "qwen3_coder",
            "<tool_call>\n<function=run>\n<parameter=code>\n  12\n\n</parameter>\n</function>\n</tool_call>",
            [ToolCall("run", {"code": "  12\n"})],
        ),
        (
            "glm4moe",
            "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            [ToolCall("add", {"a": 1})],
        ),
        ("llama3_1", '<|python_tag|>{"name": "add", "parameters": {"a": 1, "b": 2}}', [ONE_AND_TWO]),
        ("llama3_1", '{"answer": 3}', []),
        (None, "Well.\ncall: add(1, b=2) and then\ncall:add(a=1, b=2)", [ONE_AND_TWO] * 2),
        (None, "I call: add(1, 2)", []),
        (None, "call: run((1 + 2) * 3) (at last)", [ToolCall("run", {"code": "(1 + 2) * 3"})]),
        (None, "call: run(1,234)", [ToolCall("run", {"code": "1,234"})]),
        (None, "call: run(12)", [ToolCall("run", {"code": "12"})]),
        (None, "call: run(\nx = 1\nprint(':)', x)\n)", [ToolCall("run", {"code": "x = 1\nprint(':)', x)"})]),
        (None, 'call: run(code="a\\nb")', [ToolCall("run", {"code": "a\nb"})]),
        (None, "call: other(1 + 2)", [ToolCall("other")]),
    ],
)
def test_calls_are_read(template, text, calls):
    assert format_of(template).parse(text)[1] == calls


@pytest.mark.parametrize(
    ("template", "text"),
    [
        *[("qwen3", f"<tool_call>{body}</tool_call>") for body in ("", "{", "[1]", '{"name": 1}', "[" * 5000)],
        ("qwen3", '<tool_call>{"name": "add", "arguments": 3}</tool_call>'),
        ("qwen3_coder", "<tool_call>add</tool_call>"),
        ("glm4moe", "<tool_call></tool_call>"),
        ("llama3_1", '{"name": "add", '),
        *[(None, f"call: {rest}") for rest in ("", "add", "add(1, 2", "add(1 2)", "add(1, 2, 3)", "add(x, {1})")],
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_malformed_call_is_a_call_with_an_error(template, text):
    (call,) = format_of(template).read(text)[1]
    assert call.error


def test_a_malformed_call_spares_the_others_and_stays_in_the_messages():
    tokenizer = byte_tokenizer(real_template("qwen3"))
    conversation, text = start(tokenizer, [ADD]), f"<tool_call>oops</tool_call><tool_call>{JSON}</tool_call>"
    bad, good = conversation.add_turn(tokenizer.encode(text), True).calls
    assert bad.error
    assert good == ONE_AND_TWO
    assert conversation.messages[-1]["content"] == text


def test_the_plain_format_shows_tools_calls_and_results_as_text():
    tokenizer = byte_tokenizer()
    code = {"name": "run", "arguments": {"code": "1 + 2"}, "result": "3"}
    conversation = start(tokenizer, [ADD, RUN], examples=[EXAMPLE | {"calls": [*EXAMPLE["calls"], code]}])
    conversation.add_turn(tokenizer.encode("call: add(1, 2)\ncall: add(2, 2)<|im_end|>"), True)
    conversation.add_replies([tool("3"), tool("4")], 9)
    assert tokenizer.decode(conversation.context).replace("<|im_start|>", "").split("<|im_end|>\n") == [
        "system\nTo use a tool, write call: name(arguments) and wait for the result. Tools:\n"
        "add(a: integer, b: integer) Adds two numbers.\nrun(code: string) Runs code.",
        *["user\n1+2?", "assistant\ncall: add(a=1, b=2)", "user\nresult: 3"],
        *["assistant\ncall: run(1 + 2)", "user\nresult: 3", "assistant\n3!"],
        *["user\nhi", "assistant\ncall: add(1, 2)\ncall: add(2, 2)", "user\nresult: 3\nresult: 4", "assistant\n"],
    ]


def test_an_example_shows_its_call_in_the_models_format_and_only_with_tools():
    tokenizer = byte_tokenizer(real_template("qwen2_5"))
    shown = prompt_text(tokenizer, [ADD], examples=[EXAMPLE])
    assert f"assistant\n<tool_call>\n{JSON}\n</tool_call><|im_end|>" in shown
    assert "<tool_response>\n3\n</tool_response>" in shown
    without = prompt_text(tokenizer, None, examples=[{"prompt": "1+2?", "completion": "3!"}])
    assert prompt_text(tokenizer, None, examples=[EXAMPLE]) == prompt_text(tokenizer, [], examples=[EXAMPLE]) == without


def test_an_example_that_calls_an_unknown_tool_is_refused():
    with pytest.raises(InputError, match="examples call add, but the tools of x are run"):
        start(byte_tokenizer(), [RUN], examples=[EXAMPLE])


@pytest.mark.parametrize(
    ("template", "name", "message"),
    [
        ("olmo3_instruct", "auto", "as '<function_calls>look_up.*none of the usual formats.*or to plain"),
        ("qwen3", "qwen3_xml", "the format qwen3_xml does not read that"),
        ("qwen3", "response_template", "has no response_template"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(template, name, message):
    with pytest.raises(InputError, match=message):
        format_of(template, name)


@pytest.mark.slow  # importing vLLM takes 10 s
def test_a_parser_of_vllm_can_be_named():
    found = format_of("olmo3_instruct", "olmo3")
    assert found.parse("<function_calls>add(a=1, b=2)</function_calls>")[1] == [ONE_AND_TWO]
    assert found.read("<function_calls>add(a=</function_calls>")[1][0].error
    assert found.parse("It is 3.") == ("It is 3.", [])
    with pytest.raises(InputError, match=r"no format 'hermez'. Choose one of .*hermes"):
        format_of("qwen3", "hermez")


HERMES = CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}",
)


@pytest.mark.parametrize("depth", [63, 64, 150, 400, 900, 100_000])
@pytest.mark.parametrize(
    "written", ['<tool_call>{"name": "add", "arguments": {"a": VALUE}}</tool_call>', "call: add(VALUE)"]
)
def test_a_call_that_is_nested_too_deep_is_malformed(depth, written):
    tokenizer = byte_tokenizer(HERMES)
    conversation = start(tokenizer, [ADD], tool_format="plain" if written.startswith("call") else "hermes")
    action = conversation.add_turn(tokenizer.encode(written.replace("VALUE", "[" * depth + "]" * depth)), True)
    assert [bool(call.error) for call in action.calls] == [depth > 63]
    assert pickle.loads(pickle.dumps((action, conversation.messages)))[0] == action
