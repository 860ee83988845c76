"""Tasksets of the real library verifiers, in their real processes, against a server with known replies."""

import json
import re
import shutil
import sys
import threading
from difflib import SequenceMatcher
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
import yaml

from grpo.config.loading import load_config
from grpo.data.loading import read_prompt_sets, without_evaluated
from grpo.errors import InputError
from grpo.runs.secrets import start_user_code
from rewards.environments.records import Result
from rewards.records import ProcessLostError, RewardSetupError
from tests.support.environments import make_environment, problem
from tests.support.loopback import needs_strace, run_on_loopback
from tests.support.runs import ROOT, needs_vllm, read_jsonl

needs_verifiers = pytest.mark.skipif(not find_spec("verifiers"), reason="needs verifiers")
REVERSE = ROOT / "examples" / "agents" / "verifiers_reverse.py"

TRIALS = '''
import asyncio, os
import verifiers.v1 as vf
from mcp.server.mcpserver.exceptions import ToolError
from verifiers.v1.harnesses.null import NullHarness

class Count(vf.State):
    total: int = 0

class Counter(vf.Toolset[vf.ToolsetConfig, Count]):
    @vf.tool
    def add(self, number: int) -> int:
        """Adds to the total."""
        if number < 0:
            raise ToolError("no negative numbers")
        self.state.total += 12 // number
        return self.state.total

def script(package):
    return f"# /// script\\n# dependencies = ['{package}']\\n# ///\\nprint(7)"

class Trial(vf.Task[vf.TaskData, Count]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(vf.ToolsetConfig())]

    @vf.reward
    async def total(self, trace, runtime):
        match self.data.prompt_text:
            case "raise":
                raise KeyError("the rubric is broken")
            case "nan":
                return float("nan")
            case "slow":
                await asyncio.sleep(60)
            case "judge":
                await vf.Judge().complete("is it right?")
            case "sandbox":
                vf.runtimes.make_runtime(vf.PrimeConfig())
            case "numpy>=2" | "not-installed":
                return float((await runtime.run_uv_script(script(self.data.prompt))).stdout)
            case "key":
                return float(os.environ["OPENAI_API_KEY"] == "the user's")
        return trace.state.total

class Trials(vf.Taskset[Trial]):
    def load(self):
        return []

__all__ = ["Trials", "NullHarness"]
'''

GAME = """
import itertools
import verifiers.v1 as vf

class Secret(vf.TaskData):
    number: int

class Guess(vf.Task[Secret]):
    pass

class Games(vf.Taskset[Guess]):
    INFINITE = True

    def load(self):
        return (Guess(Secret(prompt="guess", system_prompt="be brief", number=n)) for n in itertools.count())

class Game(vf.SingleAgentEnv):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as talk:
            turn = await talk.turn()
            while not turn.terminated and turn.last_reply != str(task.data.number):
                turn = await talk.turn("no")
        talk.trace.record_reward("speed", 1 / talk.trace.num_turns)

__all__ = ["Games", "Game"]
"""

PLAIN = """
import verifiers.v1 as vf

class Job(vf.Task[vf.TaskData]):
    pass

class Jobs(vf.Taskset[Job]):
    def load(self):
        return [Job(vf.TaskData(prompt="work", **DATA))]

DATA, __all__ = {}, ["Jobs"]
"""
JUDGED = {"task": {"judges": [{"id": "reference", "base_url": "/nowhere"}]}}
WITH_ROLES = """
class Roles(vf.EnvConfig):
    {}

class Play(vf.Env[Roles]):
    async def run(self, task, agents): ...

__all__ += ["Play"]
"""


class Policy(BaseHTTPRequestHandler):
    """Streams the server's `replies` in turn: a text, or a number for the tool. Then it refuses with its `code`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        status, body = 400, json.dumps({"error": {"message": "refused", "code": self.server.code}})
        if self.server.replies:
            delta = {"role": "assistant", "content": (reply := self.server.replies.pop(0))}
            if isinstance(reply, int):
                function = {"name": "counter_add", "arguments": json.dumps({"number": reply})}
                call = {"index": 0, "id": f"call{len(self.server.requests)}", "type": "function", "function": function}
                delta = {"role": "assistant", "tool_calls": [call]}
            choice = {"index": 0, "delta": delta, "finish_reason": "tool_calls" if "tool_calls" in delta else "stop"}
            chunk = {"id": "1", "created": 0, "model": "m", "object": "chat.completion.chunk", "choices": [choice]}
            status, body = 200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def policy():
    with ThreadingHTTPServer(("127.0.0.1", 0), Policy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def play(policy):
    def episode(environment, task, *replies, code="max_turns_exceeded"):
        policy.replies, policy.requests, policy.code = list(replies), [], code
        url = f"http://127.0.0.1:{policy.server_port}/v1"
        process = environment.start_agent(problem(columns={"task": task}), url, "secret")
        try:
            fields = process.receive(60)
        finally:
            process.close()
        return Result(**fields)

    return episode


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    """For a user who is logged in to the hosted service. Its address here is a path, which nothing can connect to."""
    (home := tmp_path_factory.mktemp("home") / ".prime").mkdir()
    (home / "config.json").write_text(json.dumps({"api_key": "theirs", "inference_url": "/from-home"}))
    (file := home.parent / "trials.py").write_text(TRIALS)
    variables = {"HOME": str(home.parent), "PRIME_INFERENCE_URL": "/from-variable", "OPENAI_API_KEY": "the user's"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        started = make_environment(verifiers=str(file))
    with started as environment:
        yield environment


@needs_verifiers
def test_the_reward_is_the_rubrics(play, policy):
    with make_environment(verifiers=str(REVERSE), settings={"words": 3, "letters": 5}) as environment:
        assert environment.description.gives_reward
        rows = environment.tasks({})
        assert [len(row["task"]["answer"]) for row in rows] == [5, 5, 5]
        task, answer = rows[1]["task"], rows[1]["task"]["answer"]
        assert play(environment, task, answer) == Result(
            reward=1.5, extras={"similarity": 1, "exact": 1, "characters": 5}
        )
        assert play(environment, task, answer[:3]).reward == 2 * 3 / (3 + 5)
        assert play(environment, task, "123").reward == 0
    (request,) = policy.requests
    assert request["messages"] == [{"role": "user", "content": f"write {answer[::-1]} backwards, and nothing else."}]
    assert request["key"] == "Bearer secret"
    assert "tools" not in request  # the library's default would offer a shell


@needs_verifiers
def test_tools_keep_their_state_and_may_answer_with_an_error(trials, play, policy):
    assert play(trials, {"prompt": "add"}, 3, -1, 2, "done").reward == 12 // 3 + 12 // 2
    first, refused, last = (each["content"] for each in policy.requests[-1]["messages"] if each["role"] == "tool")
    assert (first, last) == ("4", "10")
    assert "no negative numbers" in refused


@needs_verifiers
@pytest.mark.parametrize("code", ["max_turns_exceeded", "context_length_exceeded"])
def test_at_a_bound_the_rubric_scores_what_there_is(trials, play, code):
    assert play(trials, {"prompt": "add"}, 4, code=code).reward == 3


@needs_verifiers
def test_a_rubric_has_the_users_key_and_runs_scripts_without_uv(trials, play):
    assert play(trials, {"prompt": "key"}, "done").reward == 1
    assert play(trials, {"prompt": "numpy>=2"}, "done").reward == 7


@needs_verifiers
@pytest.mark.parametrize(
    ("task", "replies", "detail"),
    [
        ({"prompt": "raise"}, ["done"], "the rubric is broken"),
        ({"prompt": "nan"}, ["done"], "must give finite rewards"),
        ({"prompt": "slow", "timeout": {"scoring": 0.1}}, ["done"], "scoring_timeout"),
        ({"prompt": "add"}, [0, "done"], "ZeroDivisionError"),
        ({"prompt": "add"}, [3], "invalid_value"),
        ({"prompt": "judge"}, ["done"], "hosted inference, which is turned off"),
        ({"prompt": "sandbox"}, ["done"], "asks for the runtime prime"),
        ({"prompt": "not-installed"}, ["done"], "pip install 'not-installed'"),
    ],
)
def test_an_error_loses_the_episode(trials, play, task, replies, detail):
    with pytest.raises(ProcessLostError) as lost:
        play(trials, task, *replies, code="invalid_value")
    assert detail in lost.value.detail


@needs_verifiers
def test_a_game_without_an_end_or_a_prompt_of_its_own(written, play, policy):
    with make_environment(verifiers=written(GAME)) as environment:
        assert len(environment.tasks({})) == 2000
        rows = environment.tasks({"limit": 3})
        assert [list(row) for row in rows] == [["task"]] * 3  # so that data.eval_fraction can tell them apart
        assert play(environment, rows[2]["task"], "0", "1", "2", "3").reward == 1 / 3
    assert [each["content"] for each in policy.requests[-1]["messages"]] == ["be brief", "guess", "0", "no", "1", "no"]


@needs_verifiers
@pytest.mark.parametrize(
    ("addition", "settings", "message"),
    [
        ("Job.NEEDS_CONTAINER = True", {}, "needs a container"),
        ("DATA = {'image': 'python'}", {}, "gives task 0 an image"),
        ("Jobs.load = lambda self: [vf.Task(vf.TaskData())]", {}, "cannot be made again"),
        ("Jobs.load = lambda self: 1 / 0", {}, "(?s)listing its tasks failed.*ZeroDivisionError"),
        (WITH_ROLES.format("one: vf.AgentConfig = vf.AgentConfig(runtime=vf.PrimeConfig())"), {}, "runtime prime"),
        (WITH_ROLES.format("one: vf.AgentConfig = vf.AgentConfig(harness={'id': 'bash'})"), {}, "BashHarness"),
        (WITH_ROLES.format("a: vf.AgentConfig = vf.AgentConfig(); b: vf.AgentConfig = a"), {}, "the roles a, b"),
        ("", {"task": {"judges": [{"id": "reference"}]}}, "hosted inference, which is turned off"),
        ("", {"colour": 1}, r"do not fit the taskset \(colour: .*It has: task, system_prompt"),
    ],
    ids=["container", "image", "class", "load", "runtime", "shell", "roles", "judge", "settings"],
)
def test_refusals(written, addition, settings, message):
    started = make_environment(verifiers=written(PLAIN + addition), settings=settings)
    with started as environment, pytest.raises(RewardSetupError, match=message):
        environment.tasks({})


@needs_verifiers
@pytest.mark.parametrize(
    ("addition", "sign"),
    [
        ("Job.wrote = vf.reward(lambda self, runtime: runtime.read('a'))", "uses `runtime`"),
        ("Job.setup = lambda self, trace, runtime: runtime.write('a', b'')", "uses `runtime`"),
        ("Job.finalize = lambda self, trace, runtime: [runtime.read(a) for a in 'ab']", "uses `runtime`"),
        ("Job.ran = vf.reward(lambda self, trace: any(m.tool_calls for m in trace.messages))", "uses `tool_calls`"),
        ("DATA = {'workdir': '/app'}", "task 0 has `workdir`"),
        (
            "ran = lambda t: t.tool_messages\nJob.ran = vf.reward(lambda self, trace: len(ran(trace)))",
            "`tool_messages`",
        ),
        (
            "Job.calls = staticmethod(lambda t: t.tool_calls)\n"
            "Job.ran = vf.reward(lambda self, trace: self.calls(trace))",
            "uses `tool_calls`",
        ),
        ("DATA = {'system_prompt': 'Count the files with the bash tool.'}", "task 0 says 'bash tool'"),
    ],
    ids=["reward", "setup", "finalize", "calls", "workdir", "helper", "method", "prompt"],
)
def test_a_taskset_that_may_count_on_a_shell_is_refused(written, addition, sign):
    started = make_environment(verifiers=written(PLAIN + addition))
    with started as environment, pytest.raises(RewardSetupError, match=f"default shell, as .*{sign}.*NullHarness"):
        environment.tasks({})


@needs_verifiers
def test_a_runtime_that_is_only_taken_is_no_sign_of_a_shell(written):
    addition = "Job.setup = lambda self, trace, runtime: print('runtime')\n"
    addition += "DATA = {'system_prompt': 'Use the shell method, using the terminal velocity.'}"
    with make_environment(verifiers=written(PLAIN + addition), settings=JUDGED) as environment:
        assert len(environment.tasks({})) == 1


def test_what_is_not_installed_is_refused():
    message = "none is ever fetched" if find_spec("verifiers") else "pip install verifiers==0.4.0"
    with make_environment(verifiers="someone/my-taskset@1.0") as environment:  # noqa: SIM117
        with pytest.raises(RewardSetupError, match=message):
            _ = environment.description


@needs_verifiers
def test_the_tasks_are_the_data(tmp_path, monkeypatch):
    shutil.copy(REVERSE, tmp_path / "my_taskset.py")
    monkeypatch.syspath_prepend(tmp_path)  # as if it were installed
    settings = {"model": {"name": "m"}, "environment": {"verifiers": "my-taskset", "settings": {"words": 20}}}
    with start_user_code(config := load_config(settings, ["data.eval_fraction=0.25"])) as code:
        (train,), (held_out,) = read_prompt_sets(config.data, code, training=True)
        assert (len(train.problems), len(held_out.problems), train.source.label) == (15, 5, "my-taskset")
        first = {"path": "verifiers:my-taskset", "settings": {"words": 4}}
        train, held_out = read_prompt_sets(load_config(settings, {"data.eval": first}).data, code, training=True)
        assert [each.number for each in without_evaluated(train, held_out, "text")[0].dropped] == [1, 2, 3, 4]
    assert "my_taskset" not in sys.modules


@pytest.mark.parametrize(
    "file", ["my_taskset.py", "my_taskset/__init__.py", "my-taskset/my_taskset/__init__.py", "my-taskset/my_taskset.py"]
)
def test_a_taskset_beside_the_config_is_found(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    (tmp_path / "run.yaml").write_text("{model: {name: m}, environment: {verifiers: my-taskset}}")
    for overrides in ([], {"data.train": f"verifiers:{tmp_path}/my-taskset"}):
        config = load_config(tmp_path / "run.yaml", overrides)
        assert config.environment.verifiers == str(tmp_path / file)
        assert [(each.path, each.title) for each in config.data.train] == [
            (f"verifiers:{tmp_path / file}", "my_taskset")
        ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": "verifiers:other"}, "Set environment.verifiers=other"),
        ({"data.system_prompt": "be brief"}, "the taskset writes its prompts"),
        ({"data.train": {"path": "verifiers:mine", "settings": {"limit": 0}}}, "must be at least 1"),
    ],
)
def test_configs_that_cannot_work(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config({"model": {"name": "m"}, "environment": {"verifiers": "mine"}}, overrides)


@pytest.mark.slow
@needs_verifiers
@needs_vllm
@needs_strace
def test_a_taskset_trains_in_vllm_and_stays_on_loopback(tiny, tmp_path):
    shutil.copy(REVERSE, tmp_path)
    settings = {
        "model": {"name": str(tiny()), "dtype": "float32"},
        "environment": {"verifiers": "verifiers-reverse"},
        "rollout": {"engine": "vllm", "group_size": 4, "max_new_tokens": 8},
        "train": {"steps": 2, "prompts_per_step": 3, "learning_rate": 3e-3},
        "output_dir": "run",
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    run_on_loopback("train", "run.yaml", cwd=tmp_path, env={"PRIME_API_KEY": "logged in"})
    metrics = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [step["sync/logprob_gap"] < 1e-3 for step in metrics] == [True, True]
    assert all(step["reward/environment/similarity"] == pytest.approx(step["reward/mean"]) for step in metrics)
    samples = [
        sample for file in sorted((tmp_path / "run").glob("samples/step-*.jsonl")) for sample in read_jsonl(file)
    ]
    assert len(samples) == 24
    assert len({sample["reward"] for sample in samples}) > 2
    for sample in samples:
        asked, reply = (message["content"] for message in sample["messages"])
        answer = re.fullmatch(r"write (\w+) backwards.*", asked)[1][::-1]
        assert sample["reward"] == pytest.approx(SequenceMatcher(None, reply.strip(), answer).ratio())
