"""Whole runs with agents, in real vLLM."""

import os
import shutil
import threading
from importlib.util import find_spec

import psutil
import pytest
import yaml

import grpo
from tests.support.episodes import STOP_TOKENS, player
from tests.support.loopback import needs_strace, run_on_loopback
from tests.support.processes import left_alive
from tests.support.runs import ROOT, needs_vllm, read_jsonl, tiny_config, unexplained
from tests.support.survival import PAUSING_IN_SAVES, Run, outcome

pytestmark = needs_vllm
EXAMPLES = ROOT / "examples" / "agents"
AGENT = """
from openai import OpenAI

client = OpenAI()

def solve(messages, tag):
    def ask(chat, **options):
        return [c.message for c in client.chat.completions.create(model="policy", messages=chat, **options).choices]

    (first,) = ask(messages, stop="1")
    (second,) = ask([*messages, first, {"role": "user", "content": "again"}])
    votes = ask([{"role": "user", "content": f"anew {tag}"}], n=2) if len(second.content) % 2 else []
    assert "1" not in first.content
    return "".join(each.content for each in (first, second, *votes))
"""
MANY = """
import os, subprocess, time, urllib.request

def solve(base_url, api_key):
    child = subprocess.Popen(["sleep", "999"], start_new_session=True)
    with open(os.path.join(os.path.dirname(__file__), "pids"), "a") as file:
        print(os.getpid(), child.pid, base_url, time.time(), file=file)
    body, headers = b'{"messages": [{"role": "user", "content": "go"}]}', {"Authorization": f"Bearer {api_key}"}
    urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)).read()
    return time.time() - 1.7e9
"""


def agent_config(model, folder, source=AGENT, **environment):
    (folder / "own_agent.py").write_text(source)
    config = tiny_config(model, folder)
    config["environment"] = environment or {"agent": f"{folder}/own_agent.py:solve"}
    config["environment"] |= {"max_turns": 3, "max_context_tokens": 240}
    config["rollout"] |= {"group_size": 4, "max_new_tokens": 10, "stop_tokens": STOP_TOKENS}
    config["eval"] = {"samples": 2, "max_prompts": 2, "pass_threshold": 0.5}
    config["train"]["steps"] = 2
    return config


def assert_learns(run):
    metrics = read_jsonl(run / "metrics.jsonl")
    assert all(row["sync/logprob_gap"] < 1e-4 and row["failed/environment"] == 0 for row in metrics)
    assert any(row["grad_norm"] > 0 for row in metrics)
    return metrics


def test_an_agent_that_stops_extends_and_forks_is_trained_evaluated_and_reported(tiny, tmp_path, warm_processes, cli):
    config = agent_config(tiny(), tmp_path)
    result = grpo.train(config)
    assert 2 < assert_learns(result.output_dir)[0]["turns/mean"] < 4
    assert unexplained(result.metrics[0] | result.evaluations[0]) == []
    for row in read_jsonl(result.output_dir / "samples" / "step-000001.jsonl"):
        assert row["completion"] == "".join(call["messages"][-1]["content"] for call in row["calls"])
        assert row["reward"] == pytest.approx(sum(map(str.isdigit, row["completion"])) / 6)
        assert [call["extends"] for call in row["calls"]] in ([None, 0], [None, 0, None, None])
    assert grpo.evaluate(config).items() <= result.evaluations[0].items()
    cli("report", result.output_dir, cwd=tmp_path)
    assert "call 2: user" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_it_trains_with_in_flight_updates(tiny, tmp_path, warm_processes):
    result = grpo.train(agent_config(tiny(), tmp_path), ["rollout.in_flight=true", "max_staleness=2", "train.steps=4"])
    assert len(assert_learns(result.output_dir)) == 4


@pytest.mark.slow
@needs_strace
@pytest.mark.parametrize(
    "environment",
    [
        {"agent": f"{EXAMPLES}/agent.py:solve"},
        pytest.param(
            {"command": ["node", f"{EXAMPLES}/agent.js"]},
            marks=pytest.mark.skipif(not shutil.which("node"), reason="needs node"),
        ),
        pytest.param(
            {"agent": f"{EXAMPLES}/framework.py:solve"},
            marks=pytest.mark.skipif(not find_spec("agents"), reason="needs openai-agents"),
        ),
    ],
    ids=["openai", "node", "framework"],
)
def test_the_examples_train_unchanged_and_stay_on_loopback(tiny, tmp_path, environment):
    config = agent_config(player(tiny, tmp_path, "\ncall: add(1, 2)"), tmp_path, **environment)
    config["environment"]["max_context_tokens"] = 600
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    run_on_loopback("train", "config.yaml", cwd=tmp_path)
    assert assert_learns(tmp_path / "run")[0]["turns/max"] > 1


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_bit(tiny, tmp_path, warm_processes):
    config = agent_config(tiny(), tmp_path) | {"checkpoint": {"every": 1}, "output_dir": None}
    config["train"]["steps"] = 4
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with Run(file, tmp_path / "killed", program=PAUSING_IN_SAVES) as run:
        run.pause_at("save-3")
        run.process.kill()
    grpo.train(file, {"output_dir": run.path}, resume=True)
    assert outcome(run.path) == outcome(grpo.train(file, {"output_dir": tmp_path / "steady"}).output_dir)


@pytest.mark.slow
def test_512_episodes_at_once_leave_no_process_port_thread_or_file_behind(tiny, tmp_path, warm_processes):
    config = agent_config(tiny(), tmp_path, MANY) | {"rewards": [], "eval": {}}
    config["data"]["eval"] = None
    config["environment"] |= {"max_concurrent": 512, "timeout": 120}
    small = {"train.steps": 1, "train.prompts_per_step": 1, "output_dir": tmp_path / "first"}
    grpo.train(config, small)  # so that whatever Ray starts once is there
    (tmp_path / "pids").unlink()
    threads, files = set(threading.enumerate()), psutil.Process().num_fds()
    result = grpo.train(config, {"train.steps": 1, "train.prompts_per_step": 8, "rollout.group_size": 64})
    lines = [line.split() for line in (tmp_path / "pids").read_text().splitlines()]
    rewards = [row["reward"] for row in read_jsonl(result.output_dir / "samples" / "step-000001.jsonl")]
    assert len(lines) == len(rewards) == 512
    assert max(float(line[3]) for line in lines) - 1.7e9 < min(rewards)  # all had begun before the first ended
    pids = [int(pid) for line in lines for pid in line[:2]]
    assert left_alive([psutil.Process(pid) for pid in pids if os.path.exists(f"/proc/{pid}")]) == []
    port = int(lines[0][2].rpartition(":")[2].removesuffix("/v1"))
    assert [each for each in psutil.Process().net_connections() if each.laddr.port == port] == []
    for thread in set(threading.enumerate()) - threads:
        thread.join(5)
    assert set(threading.enumerate()) <= threads
    assert psutil.Process().num_fds() <= files + 2
