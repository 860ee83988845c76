"""Agents for tests/episodes/test_agents.py. The prompt names the one to run. A failed assertion loses its episode."""

import asyncio
import json
import os
import subprocess

import httpx2
import openai
import pytest

client = openai.OpenAI()
ADD = {
    "name": "add",
    "parameters": {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}},
}
TOOLS = [{"type": "function", "function": ADD}]


def user(text):
    return {"role": "user", "content": text}


def create(*messages, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def ask(*messages, **options):
    return create(*messages, **options).choices[0].message


def solve(prompt):
    return globals()[prompt]()


def reserialises():
    (choice,) = create(user("go"), tools=TOOLS).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments) == {"a": 1, "b": 2}
    again = {"id": "other", "type": "function", "function": {"arguments": '{"b":2.0,\n"a":1}', "name": "add"}}
    result = {"role": "tool", "tool_call_id": "other", "content": [{"type": "text", "text": "3<|im_end|>"}]}
    return ask(user("go"), {"role": "assistant", "tool_calls": [again]}, result, tools=TOOLS).content


def forks():
    first, second = (choice.message for choice in create(user("go"), n=2).choices)
    ask(user("go"), first, user("more"))
    ask(user("go"), {"role": "assistant", "content": second.content + "!"}, user("more"))
    ask(user("anew"))


def goes_on_from_both():
    for choice in create(user("go"), n=2).choices:
        ask(user("go"), choice.message, user("more"))


def withdraws_its_tools():
    chat = [{"role": "system", "content": "use <think>"}, user("go")]
    first = ask(*chat, tools=TOOLS)
    ask(*chat, first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"})


def returns_the_first():
    first, _ = ask(user("go")), ask(user("go"))
    return first.content


def returns_a_number():
    return int(ask(user("go")).content.strip(".").split()[-1])


def streams():
    with client.chat.completions.stream(
        model="any", messages=[user("go")], n=2, stream_options={"include_usage": True}, extra_body={"tools": TOOLS}
    ) as stream:
        whole = stream.get_final_completion()
    assert [choice.finish_reason for choice in whole.choices] == ["tool_calls", "stop"]
    assert whole.choices[0].message.tool_calls[0].function.name == "add"
    assert [model.id for model in client.models.list()] == ["policy"]
    return f"{whole.choices[1].message.content} {whole.usage.prompt_tokens} {whole.usage.completion_tokens}"


def stops():
    first = ask(user("go"), stop="END", max_tokens=20, temperature=0.1, top_p=1, seed=3)
    ask(user("go"), first, user("more"), temperature=0.2)
    return first.content


def is_refused():
    def status(body, key=os.environ["OPENAI_API_KEY"], path="chat/completions"):
        headers = {"Authorization": f"Bearer {key}"}
        response = httpx2.post(f"{client.base_url}{path}", content=body, headers=headers, trust_env=False)
        assert response.json()["error"].keys() == {"message", "type", "code", "param"}
        return response.status_code

    good = json.dumps({"messages": [user("go")]})
    assert [status(good, key="sk-0"), status("{"), status(b" " * (2**24 + 1)), status(good, path="responses")] == [
        401,
        400,
        413,
        404,
    ]
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for messages, options in (
        ([image], {}),
        ([user("go") | {"name": 3}], {}),
        ([], {}),
        ([user("go")], {"logprobs": True}),
        ([user("go")], {"n": 0}),
    ):
        with pytest.raises(openai.BadRequestError):
            create(*messages, **options)
    for length in (1000, 10**6):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 600") as refused:
            create(user("x" * length))
        assert refused.value.code == "context_length_exceeded"
    ask(user("go"))
    return os.environ["OPENAI_API_KEY"]


def hangs_up():
    with pytest.raises(openai.APITimeoutError):
        client.with_options(max_retries=0, timeout=0.3).chat.completions.create(model="any", messages=[user("go")])
    return ask(user("go")).content


async def at_once(texts=("a", "b", "a")):
    create = openai.AsyncOpenAI().chat.completions.create
    await asyncio.gather(*(create(model="any", messages=[user(text)]) for text in texts))


def in_another_order():
    for text in "baa":
        ask(user(text))


def costs():
    return -len(ask(user("go")).content)


def loops():
    while True:
        ask(user("go"))


def outgrows():
    ask(user("go"))
    ask(user("x" * 1000))


def crashes():
    ask(user("go"))
    os._exit(3)


def hangs():
    ask(user("go"))
    while True:  # calls that are refused must not keep it alive
        with pytest.raises(openai.BadRequestError):
            ask(user("x" * 1000))


def never_calls():
    return 100


def returns_a_list():
    return [ask(user("go"))]


def leaves_a_child():
    ask(user("go"))
    return subprocess.check_output("setsid sleep 999 >/dev/null & echo $!", shell=True, text=True).strip()


def toy():
    """It stops after one of the two first tokens. Otherwise it goes on, and then asks anew, twice."""
    first = ask(user("go"))
    if first.content == os.environ["FIRST_TOKEN"]:
        return 0.4
    second = ask(user("go"), first, user("on"))
    others = [choice.message.content for choice in create(user("new"), n=2).choices]
    return sum(map(ord, second.content + others[0] * 2 + others[1] * 3)) % 7 / 6
