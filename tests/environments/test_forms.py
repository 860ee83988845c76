"""The examples of each form, and the rest of each contract.

Where verl or OpenRLHF can be imported, these tests run on its classes, and otherwise on the stand-ins.
"""

import inspect
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from rewards.environments.records import Action, Reply, ToolCall
from rewards.environments.settings import EnvironmentSettings
from rewards.records import RewardSetupError
from tests.support.environments import calling, make_environment, problem, said, user
from tests.support.runs import ROOT

EXAMPLES = ROOT / "examples" / "environments"
needs_skyrl = pytest.mark.skipif(not find_spec("skyrl_gym"), reason="needs skyrl-gym")


def example(name, **more):
    def placed(source):
        return f"{EXAMPLES}/{source}" if ".py:" in source else source

    section = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())["environment"]
    factory = section.get("factory") and placed(section["factory"])
    return make_environment(
        **section | {"tools": list(map(placed, section.get("tools", []))), "factory": factory} | more
    )


def summary(environment):
    found = environment.description
    names = [tool["function"]["name"] for tool in found.tools]
    return found.form, names, found.reads_text, found.gives_reward, found.needs


def test_our_own_form():
    with example("own", tools=[f"{EXAMPLES}/own_form.py:digit_sum"]) as game:
        assert summary(game) == ("own", ["digit_sum"], True, True, ("secret",))
        episode = game.start(problem(columns={"Secret": 7, "other": 1}))
        assert episode.opening == [user("the prompt\n\nI will say higher or lower.")]
        assert episode.act(Action("is it 3")) == Reply([user("higher")], -0.1)
        assert said(episode.act(calling("digit_sum", number=34))) == "7"
        assert episode.act(Action("7")) == Reply([user("Right.")], 1.0, done=True)
        assert game.start(problem(messages=[], columns={"secret": 1})).opening == [user("I will say higher or lower.")]


def test_our_own_form_may_be_async_and_deal_in_messages(written, tmp_path, monkeypatch):
    source = """
class Game:
    def __init__(self, log):
        self.log = log
    async def reset(self, answer, messages):
        return [{"role": "system", "content": answer}, *messages]
    async def step(self, action):
        return [{"role": "tool", "content": 5}] if action else None, None, not action
    def close(self):
        open(self.log, "w").close()
"""
    monkeypatch.setenv("LOG", str(tmp_path / "closed"))
    with make_environment(factory=written(source, "rewards.py") + ":Game", settings={"log": "${LOG}"}) as game:
        assert game.description.needs == ("answer",)
        episode = game.start(problem())
        assert episode.opening == [{"role": "system", "content": "42"}, user("the prompt")]
        assert episode.act(Action("a")) == Reply([{"role": "tool", "content": "5"}])
        assert episode.act(Action("")) == Reply([], done=True)
        assert episode.finish(snapshot=False).reward == 0
        assert (tmp_path / "closed").exists()


def test_trls_form():
    with example("trl") as safe:
        assert summary(safe) == ("trl", ["dial"], False, True, ("secret",))
        episode = safe.start(problem(columns={"secret": 7}))
        assert episode.opening == [user("the prompt It opens a safe.")]
        assert [said(episode.act(calling("dial", number=n))) for n in (9, 7)] == ["lower", "open"]
        assert episode.act(calling("get_reward")).tool_errors == 1
        assert episode.finish(snapshot=False).reward == 1


def test_trls_form_from_a_function_with_tools_called_step_and_close():
    class Counter:
        def reset(self, **row):
            return json.dumps(row)

        def step(self) -> str:
            """Steps."""

        def close(self) -> str:
            """Closes."""
            raise SystemExit

        @property
        def broken(self):
            raise SystemExit

        async def get_reward(self):
            return None

    with make_environment(factory=lambda: Counter()) as counter:
        assert summary(counter) == ("trl", ["close", "step"], False, True, ())
        episode = counter.start(problem(columns={"level": 3}))
        row = json.loads(episode.opening[0]["content"].removeprefix("the prompt"))
        assert row == {"prompt": [user("the prompt")], "answer": "42", "level": 3}
        assert episode.finish(snapshot=False).reward is None


def test_verls_form():
    with example("verl") as tools:
        assert summary(tools) == ("verl", ["times", "check"], False, True, ())
        a, b = ({"type": "integer", "description": text} for text in ("The first.", "The second."))
        parameters = {"type": "object", "properties": {"a": a, "b": b}, "required": ["a", "b"]}
        function = {"name": "times", "description": "Multiplies two numbers.", "parameters": parameters}
        assert tools.description.tools[0] == {"type": "function", "function": function}
        episode = tools.start(problem())
        assert said(episode.act(calling("times", a=6, b=7))) == '{"product": 42}'
        reply = episode.act(Action("", [ToolCall("check", {"product": n, "a": 6, "b": 7}) for n in (40, 41, 42)]))
        assert ([m["content"] for m in reply.messages], reply.reward) == (["wrong", "wrong", "right"], -0.2)
        assert tools.start(problem()).finish(snapshot=False).reward == 0  # it is scored without a call


VERL_TOOLS = '''
from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Logger(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.log = [self.config["first"]]
    async def create(self, instance_id=None, **kwargs):
        self.log.append(kwargs["create_kwargs"]["gold"])
        return await super().create(instance_id)
    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        kwargs["agent_data"].extra_fields["calls"] = calls = kwargs["agent_data"].extra_fields.get("calls", 0) + 1
        return ToolResponse(text=" ".join(self.log)), calls / parameters["by"], {}
    async def release(self, instance_id, **kwargs):
        self.log.append("released")

@function_tool
async def tip():
    """Tips."""
    return "thanks", 0.5
'''


def test_verls_file_of_tools_and_the_life_of_a_call(written):
    file = written(VERL_TOOLS)
    schema = {"type": "function", "function": {"name": "log", "description": "Logs."}}
    entry = {"class_name": "mine.Logger", "config": {"type": "native", "first": "made"}, "tool_schema": schema}
    listed = written(yaml.safe_dump({"tools": [entry]}), "tools.yaml")
    with make_environment(tools=[listed, f"{file}:tip"]) as tools:
        assert tools.settings.files() == [Path(listed), Path(file)]
        assert tools.description.tools[0] == schema
        columns = {"extra_info": {"tools_kwargs": {"log": {"create_kwargs": {"gold": "7"}}}}}
        for _ in range(2):
            episode = tools.start(problem(columns=columns))
            assert episode.act(calling("log", by=0)).tool_errors == 1
            reply = episode.act(calling("log", by=8))
            assert (said(reply), reply.reward) == ("made 7 released 7", 0.25)
        reply = episode.act(calling("tip"))
        assert (said(reply), reply.reward) == ("thanks", 0.5)


@needs_skyrl
def test_skyrls_environment_answers_as_it_does_by_itself():
    import skyrl_gym

    theirs = skyrl_gym.make("gsm8k_multi_turn", extras={"reward_spec": {"ground_truth": "42"}, "max_turns": 3})
    steps = {text: theirs.step(text) for text in ("no idea", "#### 41", "#### 42")}
    assert len({step["reward"] for step in steps.values()}) == 3
    with example("skyrl") as ours:
        assert summary(ours) == ("skyrl", [], True, True, ())
        for row in (problem(answer=42), problem(answer="1", columns={"reward_spec": {"ground_truth": "42"}})):
            episode = ours.start(row)
            assert episode.opening == row.messages
            for text, step in steps.items():
                assert episode.act(Action(text)) == Reply(step["observations"], step["reward"], step["done"])


@pytest.mark.parametrize("name", ["AgentExecutor", "SecondChance"])
def test_openrlhfs_form(name):
    with example("openrlhf", factory=f"{EXAMPLES}/openrlhf_form.py:{name}") as agent:
        assert summary(agent) == ("openrlhf", [], True, True, ())
        episode = agent.start(problem())
        assert episode.opening == [user("the prompt End with the number.")]
        assert episode.act(Action("41")) == Reply([user("That is wrong. Try again.")], 0.1)
        assert episode.act(Action("42")) == Reply([], 1.0, done=True)


FAULTY = """
from openrlhf.utils.agent import AgentExecutorBase
from verl.tools.base_tool import BaseTool
def bare(x): pass
class Game:
    def step(self, action): pass
class Empty:
    def reset(self): pass
class Raises:
    def __init__(self): 1 / 0
class Executor(AgentExecutorBase):
    async def execute(self): pass
class Blank(BaseTool):
    async def execute(self): pass
"""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": ["FILE:bare"]}, "bare cannot be described.*\n.*under `Args:`"),
        ({"tools": ["FILE:Game"]}, "is a `factory`"),
        ({"tools": ["FILE:Blank"]}, "no schema of its own"),
        ({"tools": ["calculator", "calculator"]}, "two tools are called calculator"),
        ({"tools": ["calculator"], "settings": {"a": 1}}, "Plain tools take no settings"),
        ({"factory": "FILE:Game", "settings": {"a": 1}}, "do not fit"),
        ({"factory": "FILE:Game", "form": "trl"}, "no method `reset`"),
        ({"factory": "FILE:Empty"}, "no `step`"),
        ({"factory": "FILE:Raises"}, "ZeroDivisionError"),
        ({"factory": "FILE:Executor"}, "runs the engine itself"),
    ],
)
def test_what_cannot_work_is_refused_when_it_loads(written, settings, message):
    settings = json.loads(json.dumps(settings).replace("FILE", written(FAULTY)))
    with make_environment(**settings) as environment, pytest.raises(RewardSetupError, match=message):
        environment.start(problem())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give tools, a factory or both"),
        ({"tools": ["calculater"]}, "must be calculator, python, file.py:name"),
        ({"factory": "game.py"}, "must be file.py:name"),
        ({"factory": {"a": "a.py:A"}}, "each source"),
        ({"factory": "a.py:A", "form": "verl"}, "only tools"),
        ({"tools": ["python"], "form": "skyrl"}, "needs a factory"),
        ({"tools": ["python"], "on_failure": "skip"}, "worst, unscored or stop"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        EnvironmentSettings(**settings)


@pytest.mark.quick
def test_an_object_is_saved_as_its_file_if_it_has_one():
    settings = EnvironmentSettings(tools=["python", said, "json:loads"], factory=lambda: None)
    saved, file = settings.model_dump(mode="json"), inspect.getfile(said)
    assert (saved["tools"], saved["factory"]) == (["python", f"{file}:said", "json:loads"], "<python object>:lambda")
    assert settings.files() == [Path(file)]
    with pytest.raises(ValidationError, match="lambda was a Python object"):
        EnvironmentSettings(**saved)
