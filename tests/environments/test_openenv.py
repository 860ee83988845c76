"""OpenEnv's protocol, against a stand-in and, if GRPO_OPENENV_PYTHON is set, against its real server."""

import os
import sys

import pytest

from rewards.environments.records import Action
from rewards.records import ProcessLostError, RewardSetupError
from tests.support.environments import calling, make_environment, problem, said, user
from tests.support.servers import OPENENV_PYTHON, needs_openenv, serving, unused_port

REAL = '''
import sys, uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Say(Action):
    words: str

class Move(Action):
    x: int
    y: int = 0

class Seen(Observation):
    text: str

class Place(Observation):
    at: list[int]
    note: str | None = None

class Echo(Environment):
    SUPPORTS_CONCURRENT_SESSIONS, state = True, State()

    def reset(self, seed=None, level=0, mode=""):
        return Seen(text=f"{seed} {level} {mode}", metadata={"hidden": 1})

    def step(self, action):
        if isinstance(action, Move):
            return Place(at=[action.x, action.y], reward=action.x)
        if action.words == "raise":
            raise KeyError("broken")
        return Seen(text=action.words.upper(), reward=0.5, done=action.words == "bye")

class Shop(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS, state, _step_impl = True, State(), None

    def __init__(self):
        tools = FastMCP("shop")

        @tools.tool
        def buy(count: int) -> str:
            """Buys."""
            return f"bought {count}"

        super().__init__(tools)

    def reset(self, **others):
        return Observation(metadata={"task": "Buy two."})

    async def step_async(self, action, **others):
        seen = await super().step_async(action)
        if isinstance(action, CallToolAction):
            seen.reward, seen.done = -1 if seen.error else 1, action.arguments["count"] == 2
        return seen

app = FastAPI()
kinds = {"text": (Echo, Say, Seen), "json": (Echo, Move, Place), "tools": (Shop, CallToolAction, CallToolObservation)}
for name, kind in kinds.items():
    app.mount(f"/{name}", create_fastapi_app(*kind, max_concurrent_envs=2))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
'''
STAND_IN = """
import json, logging, sys
from websockets.sync.server import serve

logging.disable()
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
FIELDS = {"text": {"words": TEXT}, "json": {"x": NUMBER, "y": NUMBER}, "tools": {"tool_name": TEXT, "arguments": {}}}
sessions = {kind: set() for kind in FIELDS}

def schema(connection, request):
    if request.path.endswith("/schema"):
        fields = FIELDS[request.path.split("/")[1]] | {"metadata": {}}
        return connection.respond(200, json.dumps({"action": {"properties": fields}}))

def seen(reward=None, done=False, **fields):
    return {"type": "observation", "data": {"observation": {"metadata": {}, **fields}, "reward": reward, "done": done}}

def error(code, **fields):
    return {"type": "error", "data": {"code": code, "message": "broken", **fields}}

def answer(kind, type, data=None):
    if type == "state":
        return {"type": "state", "data": {}}
    if type == "reset" and kind == "tools":
        return seen(metadata={"task": "Buy two."})
    if type == "reset":
        return seen(text=f"{data['seed']} {data.get('level', 0)} {data.get('mode', '')}", metadata={"hidden": 1})
    if kind == "text":
        words = data["words"]
        return error("EXECUTION_ERROR") if words == "raise" else seen(0.5, words == "bye", text=words.upper())
    if kind == "json" and "x" not in data:
        return error("VALIDATION_ERROR", errors=[{"loc": ["x"], "msg": "Field required"}])
    if kind == "json":
        return seen(data["x"], at=[data["x"], data.get("y", 0)], note=None)
    if data["type"] == "list_tools":
        return seen(tools=[{"name": "buy", "description": "Buys.", "input_schema": {"required": ["count"]}}])
    if isinstance(count := data["arguments"]["count"], str):
        return seen(-1, result=None, error={"message": "no number"})
    return seen(1, count == 2, result={"content": [{"type": "text", "text": f"bought {count}"}]}, error=None)

def play(socket):
    kind = socket.request.path.split("/")[1]
    if len(sessions[kind]) == 2:
        return socket.send(json.dumps(error("CAPACITY_REACHED", max_sessions=2)))
    sessions[kind].add(socket)
    try:
        while (message := json.loads(socket.recv()))["type"] != "close":
            socket.send(json.dumps(answer(kind, **message)))
    finally:
        sessions[kind].remove(socket)

serve(play, "127.0.0.1", int(sys.argv[1]), process_request=schema).serve_forever()
"""


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=needs_openenv)])
def server(request, tmp_path_factory):
    python, source = (OPENENV_PYTHON, REAL) if request.param == "real" else (sys.executable, STAND_IN)
    (file := tmp_path_factory.mktemp("openenv") / "server.py").write_text(source)
    with serving(python, file) as (address, _):
        yield lambda kind, **more: make_environment(
            **{"openenv": f"ws://{address}/{kind}/ws", "max_concurrent": 2} | more
        )


@pytest.fixture(autouse=True)
def a_proxy_that_refuses(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with unused_port() as port:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
        yield


def test_a_turn_is_the_one_text_field_and_a_group_shares_its_seed(server):
    with server("text", settings={"mode": "easy"}) as environment:
        assert (environment.description.form, environment.description.gives_reward) == ("openenv", True)
        first, second = (environment.start(problem(group_seed=7, seed=n, columns={"level": 3})) for n in (1, 2))
        assert first.opening == second.opening == [user("the prompt\n\n7 3 easy")]
        replies = [first.act(Action(text)) for text in ("<think>hm</think>hello", "bye")]
        assert [(said(r), r.reward, r.done) for r in replies] == [("HELLO", 0.5, False), ("BYE", 0.5, True)]
        with pytest.raises(ProcessLostError, match=r"failed in `step`.*broken"):
            second.act(Action("raise"))
        environment.start(problem()).finish(False)  # in the lost episode's place


def test_any_other_action_is_json_and_a_malformed_one_is_the_models_error(server):
    with server("json") as environment:
        episode = environment.start(problem())
        opening = episode.opening[0]["content"]
        assert ('"x": {' in opening, "metadata" in opening, "hidden" in opening) == (True, False, False)
        texts = ["north {", '{"y": 1}', 'Not {"x": 1}, but ```{"x": 2, "y": 3, "metadata": {"x": 4}}```']
        assert [(said(r), r.reward, r.tool_errors) for r in map(episode.act, map(Action, texts))] == [
            ("Error: give the action as a JSON object.", None, 1),
            ("Error: x: Field required", None, 1),
            ("at: [2, 3]", 2, 0),
        ]


def test_a_servers_tools_give_rewards_until_it_is_done(server):
    with server("tools") as environment:
        (tool,) = (tool["function"] for tool in environment.description.tools)
        assert (tool["name"], tool["description"], tool["parameters"]["required"]) == ("buy", "Buys.", ["count"])
        assert not environment.description.reads_text
        episode = environment.start(problem(messages=[]))
        assert episode.opening == [user("Buy two.")]
        wrong, *replies = (episode.act(calling("buy", count=count)) for count in ("many", 1, 2, 2))
        assert (said(wrong)[:7], wrong.reward, wrong.tool_errors) == ("Error: ", -1, 1)
        assert [(said(r), r.reward) for r in replies] == [
            ("bought 1", 1),
            ("bought 2", 1),
            ("The episode is over.", None),
        ]
        assert environment.start(problem()).finish(False).reward == 0


def test_a_limit_on_sessions_is_found_at_the_start(server):
    advice = r"full at 2 sessions.* environment.max_concurrent to 2"
    with server("text", max_concurrent=3) as environment, pytest.raises(RewardSetupError, match=advice):
        _ = environment.description


def test_a_server_that_cannot_be_reached_is_an_error_at_the_start():
    with unused_port() as port, make_environment(openenv=f"ws://me:sesame@127.0.0.1:{port}/ws") as environment:
        expected = rf"^The environment: the OpenEnv server at 127.0.0.1:{port} cannot be reached"
        with pytest.raises(RewardSetupError, match=expected):
            _ = environment.description
