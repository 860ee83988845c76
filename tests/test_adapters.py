"""The examples of MCP and OpenEnv, as commands in real vLLM."""

import json
import sys

import pytest

from tests.support.episodes import STOP_TOKENS, player
from tests.support.loopback import needs_strace, run_on_loopback
from tests.support.runs import ROOT, command, needs_vllm, read_jsonl
from tests.support.servers import OPENENV_PYTHON, needs_openenv, serving

pytestmark = [pytest.mark.slow, needs_vllm, needs_strace]
EXAMPLES = ROOT / "examples" / "agents"
VARIED = "rewards=[{name: length, limit: 40}]"  # a random model is never right


def check_and_train(example, model, folder, *overrides):
    """Returns what the check prints, and every message of the environment's in training."""
    rollout = [
        f"rollout.stop_tokens={json.dumps(STOP_TOKENS[:3])}",
        r'rollout.stop=[")\n"]',
        "rollout.max_new_tokens=16",
    ]
    arguments = [
        EXAMPLES / example,
        f"model.name={model}",
        *rollout,
        "train.steps=2",
        "train.prompts_per_step=2",
        *overrides,
    ]
    checked = command("check", *arguments, cwd=folder)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    run_on_loopback("train", *arguments, "train.learning_rate=1e-3", "output_dir=run", cwd=folder)
    metrics = read_jsonl(folder / "run" / "metrics.jsonl")
    assert [(row["sync/logprob_gap"] < 1e-3, row["failed/environment"]) for row in metrics] == [(True, 0)] * 2
    assert any(row["grad_norm"] > 0 for row in metrics)
    samples = [sample for file in (folder / "run" / "samples").iterdir() for sample in read_jsonl(file)]
    return checked.stdout, [m["content"] for sample in samples for m in sample["messages"] if m["role"] != "assistant"]


@pytest.fixture
def multiplier(tiny, tmp_path):
    return player(tiny, tmp_path, "\ncall: multiply(111, 111)\n")


def test_an_mcp_server_over_stdio(multiplier, tmp_path):
    checked, seen = check_and_train("mcp.yaml", multiplier, tmp_path, "environment.timeout=120", VARIED)
    assert "tools: multiply" in checked
    assert any("12321" in text for text in seen)


def test_an_mcp_server_over_http(multiplier, tmp_path):
    with serving(sys.executable, EXAMPLES / "mcp_server.py") as (address, _):
        servers = [{"url": f"http://{address}/mcp?key=sesame-1", "headers": {"X-Key": "sesame-2"}}]
        checked, seen = check_and_train(
            "mcp.yaml", multiplier, tmp_path, f"environment.mcp={json.dumps(servers)}", VARIED
        )
    assert "tools: multiply" in checked
    assert any("12321" in text for text in seen)
    assert [file for file in (tmp_path / "run").rglob("*") if file.is_file() and b"sesame" in file.read_bytes()] == []


@needs_openenv
def test_an_openenv_server(tiny, tmp_path):
    with serving(OPENENV_PYTHON, EXAMPLES / "openenv_server.py") as (address, _):
        overrides = [f"environment.openenv=ws://{address}/ws", "rollout.group_size=12"]  # more episodes than sessions
        checked, seen = check_and_train("openenv.yaml", player(tiny, tmp_path, " 1", " 2"), tmp_path, *overrides)
    assert "my number, from 0 to" in checked
    assert {"Say a number.", "Higher.", "Lower."} <= set(seen)
