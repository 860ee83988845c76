"""Plain tools, and the two built-in ones."""

import random
import shutil

import pytest
from transformers.utils import get_json_schema

from rewards.environments.builtin_tools import ToolError, calculator, python_tool
from rewards.environments.records import Action, Description, Ending, Reply, ToolCall
from tests.support.environments import calling, make_environment, problem, said

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def make_tools():
    """They are local, and so are sent by value, like those of a user's script."""

    def divide(a: float, b: float = 2) -> float:
        """Divides.

        Args:
            a: The dividend.
            b: The divisor.
        """
        return a / b

    async def wait() -> list:
        """Waits."""
        import asyncio

        await asyncio.sleep(0)
        return [{"type": "text", "text": "done"}]

    return [divide, wait]


@pytest.fixture(scope="module")
def tools():
    with make_environment(tools=[*make_tools(), "calculator"]) as environment:
        yield environment


def test_the_schemas_are_those_of_transformers(tools):
    schemas = [get_json_schema(tool) for tool in [*make_tools(), calculator]]
    assert tools.description == Description("own", schemas, reads_text=False, gives_reward=False)


def test_each_call_gets_a_message_and_mistakes_are_counted(tools):
    answers = [
        (ToolCall("divide", {"a": 3}), "1.5"),
        (ToolCall("wait"), "done"),
        (ToolCall("calculator", {"expression": "6 * 7"}), "42"),
        (ToolCall("divide", {"a": 1, "b": 0}), "Error: ZeroDivisionError: division by zero"),
        (ToolCall("divide", {"c": 1}), "unexpected keyword argument 'c'"),
        (ToolCall("add"), "Error: there is no tool 'add'. The tools are: divide, wait, calculator."),
        (ToolCall("", error="that is not JSON"), "Error: that is not JSON"),
    ]
    episode = tools.start(problem())
    assert episode.opening == problem().messages
    reply = episode.act(Action("", [call for call, _ in answers]))
    for message, (call, text) in zip(reply.messages, answers, strict=True):
        assert (message["role"], message["name"], message["content"][-len(text) :]) == ("tool", call.name, text)
    assert (reply.tool_errors, reply.reward, reply.done) == (4, None, False)
    assert episode.act(Action("It is 42.")) == Reply([], done=True)
    assert episode.finish(snapshot=True) == Ending()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("expression", "result"),
    {
        "0.1 + 0.2": "0.3",
        " 1,250 × 4 =": "5000",
        "$12.50 ÷ 5": "2.5",
        "2^10 - -1": "1025",
        "1 / 3 * 3": "1",
        "2 / 3": "0.666666666667",
        "10**15 + 0.5": "1000000000000000.5",
        "123456789 * 987654321": "121932631112635269",
        "17 // 5 + 17 % 5": "5",
        "sqrt(2)": "1.41421356237",
        "abs(-4) ** 0.5": "2",
        "1e-7 / 4": "0.000000025",
        7: "7",
    }.items(),
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.quick
@pytest.mark.parametrize(
    ("expressions", "error"),
    [
        (["", "x + 1", "1, 2", "'a' * 3", "True", "print(1)", "1 << 2", "(" * 999, "-" * 99999 + "1"], "not an arith"),
        (["1 / 0", "0 ** -1", "1 % 0"], "division by zero"),
        (["9**9**9", "0.5 ** 10**9", "1e999", "2**9999 * 2**9999"], "too large"),
        (["sqrt(-1)", "(-8) ** 0.5"], "not a real number"),
    ],
)
def test_the_calculator_refuses_all_else(expressions, error):
    for expression in expressions:
        with pytest.raises(ToolError, match=error):
            calculator(expression)


@needs_sandbox
def test_python_shows_what_a_program_prints_and_its_last_value(tmp_path):
    with make_environment(tools=["python"]) as environment:
        episode = environment.start(problem(seed=9))
        first = random.Random(random.Random(9).getrandbits(32)).random()
        assert said(episode.act(calling("python", code="import random\nrandom.random()"))) == str(first)
        for code, output, errors in [
            ("print(6 * 7)\nx = 'a'\nx", "42\n'a'", 0),
            ("y = 1", "The program printed nothing.", 0),
            ("print(1)\nx", '1\nTraceback (most recent call last):\n  File "<code>", line 2, in <module>\n', 1),
            ("def", '  File "<code>", line 1', 1),
            ("import os; os._exit(1)", "Error: the program ended abnormally.", 1),
            (f"import os; os.path.exists('{tmp_path}')", "False", 0),
        ]:
            reply = episode.act(calling("python", code=code))
            assert (said(reply)[: len(output)], reply.tool_errors) == (output, errors)


@needs_sandbox
def test_pythons_own_time_limit_is_an_observation():
    with pytest.raises(ToolError, match=r"stopped after 0\.3 seconds"):
        python_tool(timeout=0.9, memory=2**29)("while True: pass")
