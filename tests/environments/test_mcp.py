"""MCP servers' tools, in episodes' real processes."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from grpo.config.loading import load_config
from grpo.runs.secrets import find_secrets
from rewards.environments.records import Action
from rewards.records import ProcessLostError, RewardSetupError
from tests.support.environments import calling, make_environment, problem, said
from tests.support.processes import left_alive
from tests.support.servers import serving, unused_port

# The protocol of before 2026, which most servers speak. Without the library, it starts at once.
BY_HAND = """
import json, os, subprocess, sys, time

child = subprocess.Popen(["sleep", "999"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
count = 0
for request in map(json.loads, sys.stdin):
    method, params, reply = request["method"], request.get("params") or {}, None
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "old", "version": "1"}}
        reply = {"protocolVersion": "2025-06-18", **about}
    elif method == "tools/list":
        names, more = (["hang", "die", "picky"], {}) if params.get("cursor") else (["count"], {"nextCursor": "2"})
        reply = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}
    elif params.get("name") == "count":
        count += 1
        reply = {"content": [], "structuredContent": {"count": count, "pids": [os.getpid(), child.pid]}}
    elif params.get("name") == "hang":
        time.sleep(999)
    elif params.get("name") == "die":
        os._exit(1)
    if "id" in request:
        answer = {"result": reply} if reply else {"error": {"code": -32602, "message": "not like that"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""
WITH_THE_LIBRARY = '''
import sys, uvicorn
from mcp.server.mcpserver import Image, MCPServer
from starlette.responses import Response

server, is_busy = MCPServer("new", log_level="CRITICAL"), []

@server.tool()
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b

@server.tool(structured_output=False)
def draw():
    return ["a cat", Image(data=b"cat", format="png")]

@server.tool()
def overload() -> None:
    is_busy.append(True)

async def app(scope, receive, send):
    status = 401 if scope["type"] == "http" and (b"x-key", b"sesame-1") not in scope["headers"] else None
    status = 503 if is_busy and is_busy.pop() else status
    await (Response(status_code=status) if status else inner)(scope, receive, send)

inner = server.streamable_http_app()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
'''
GAME = '''
import os

class Game:
    def step(self, action):
        return "stepped", 1.0, True

def crash() -> str:
    """Crashes."""
    os._exit(1)
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    for name, source in {"old": BY_HAND, "new": WITH_THE_LIBRARY, "game": GAME}.items():
        (folder / f"{name}.py").write_text(source)
    return folder


@pytest.fixture(scope="module")
def over_stdio(folder):
    own = {"factory": f"{folder}/game.py:Game", "tools": [f"{folder}/game.py:crash"]}
    with make_environment(mcp=[{"command": ["python", f"{folder}/old.py"]}], **own) as environment:
        yield environment


@pytest.fixture(scope="module")
def http_server(folder):
    with serving(sys.executable, folder / "new.py") as (address, process):
        yield f"http://{address}/mcp", process


def counted(episode):
    result = json.loads(said(episode.act(calling("count"))))
    return result["count"], list(map(psutil.Process, result["pids"]))


def test_each_episode_has_its_own_server_beside_the_tools_and_the_factory(over_stdio):
    names = [tool["function"]["name"] for tool in over_stdio.description.tools]
    assert names == ["crash", "count", "hang", "die", "picky"]
    first, second = over_stdio.start(problem()), over_stdio.start(problem())
    counts, processes = zip(*map(counted, (first, first, second)), strict=True)
    assert counts == (1, 2, 1)
    refused = first.act(calling("picky"))
    assert (said(refused), refused.tool_errors) == ("Error: not like that", 1)
    assert first.act(Action("text")).reward == 1
    for episode in (first, second):
        episode.finish(False)
    assert left_alive([*processes[0], *processes[2]], 5) == []


@pytest.mark.parametrize(("tool", "failure"), [("die", "exception"), ("hang", "timeout"), ("crash", "crash")])
def test_a_fault_loses_only_its_episode_and_leaves_no_process(over_stdio, tool, failure):
    faulty, sound = over_stdio.start(problem()), over_stdio.start(problem())
    _, processes = counted(faulty)
    faulty._timeout = 1 if tool == "hang" else 30
    with pytest.raises(ProcessLostError) as lost:
        faulty.act(calling(tool))
    assert lost.value.failure == failure
    assert left_alive(processes, 5) == []
    assert counted(sound)[0] == 1
    sound.finish(False)


def test_over_http_with_a_key_and_past_a_proxy(http_server, monkeypatch):
    url, server = http_server
    monkeypatch.setenv("MY_KEY", "sesame-1")
    with unused_port() as port:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
        with make_environment(mcp=[{"url": url, "headers": {"X-Key": "${MY_KEY}"}}]) as environment:
            add = environment.description.tools[0]["function"]
            assert (add["name"], add["description"], add["parameters"]["required"]) == ("add", "Adds.", ["a", "b"])
            episode, later = environment.start(problem()), environment.start(problem())
            assert said(episode.act(calling("add", a=2, b=3))) == "5"
            wrong = episode.act(calling("add", a="two"))
            assert (said(wrong)[:5], wrong.tool_errors) == ("Error", 1)
            (drawn,) = episode.act(calling("draw")).messages
            assert {f"a cat\n{mark}": file for mark, file in drawn["image_files"].items()} == {drawn["content"]: "Y2F0"}
            episode.act(calling("overload"))
            with pytest.raises(ProcessLostError, match="status 503"):
                episode.act(calling("add", a=2, b=3))

            with make_environment(mcp=[{"url": url}]) as keyless, pytest.raises(RewardSetupError, match="status 401"):
                _ = keyless.description
            server.kill()
            server.wait()
            with pytest.raises(ProcessLostError, match="did not answer a call of add"):
                later.act(calling("add", a=2, b=3))


@pytest.mark.parametrize("server", [{"command": ["false"]}, {"url": "http://me:sesame-1@127.0.0.1:{}/mcp"}])
def test_a_server_that_cannot_be_reached_is_an_error_at_the_start(server):
    with unused_port() as port:
        server = {"url": server["url"].format(port)} if "url" in server else server
        with make_environment(mcp=[server]) as environment, pytest.raises(RewardSetupError) as raised:
            _ = environment.description
    title = f"at 127.0.0.1:{port}" if "url" in server else "`false`"
    assert str(raised.value).startswith(f"The environment: the MCP server {title} gave no session: ")
    assert "sesame" not in str(raised.value)


def test_keys_in_headers_and_addresses_stay_out_of_the_saved_config():
    servers = [
        {"url": "http://127.0.0.1/mcp", "headers": {"X-Own": "sesame-1", "Authorization": "Bearer ${MY_KEY}"}},
        {"url": "http://127.0.0.1/mcp?k=sesame-2"},
    ]
    environment = {"mcp": servers, "openenv": "ws://me:sesame-3@127.0.0.1/ws"}
    config = load_config(Path(__file__).parents[2] / "examples/agents/openenv.yaml", {"environment": environment})
    secrets = find_secrets(config)
    saved = secrets.hide(config.model_dump(mode="json"))["environment"]
    assert "sesame" not in json.dumps(saved) + secrets.scrub("sesame-1 sesame-2 sesame-3")
    assert [server["url"] for server in saved["mcp"]] == ["http://127.0.0.1/mcp", "${GRPO_URL}"]
    assert saved["mcp"][0]["headers"]["Authorization"] == "Bearer ${MY_KEY}"
    type(config.environment)(**saved)
