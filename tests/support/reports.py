"""Run folders with chosen figures, and a browser that can reach nothing."""

import contextlib
import itertools
import json
import os
import select
import shutil
import subprocess

import pytest

from grpo.config.loading import load_config
from grpo.config.yaml_text import dump_yaml
from tests.support.runs import write_jsonl

needs_browser = pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("bwrap")), reason="needs both")


def write_run(folder, *overrides, seed=0, reward=0.5, steps=4, status="finished", completion="5", held_out=True):
    """`reward` is that of its last evaluation. It rises to there in equal steps."""
    config = load_config("quickstart", [f"train.seed={seed}", *["data.eval=null"] * (not held_out), *overrides])
    (folder / "samples").mkdir(parents=True)
    (folder / "config.yaml").write_text(dump_yaml(config.model_dump(exclude={"output_dir"})))
    hardware = {"system": "Linux", "cores": 2, "cpu_instructions": "AVX2", "gpus": []}
    facts = {"format_version": 1, "status": status, "engine": "vllm", "dtype": "float32", "hardware": hardware}
    (folder / "run.json").write_text(json.dumps(facts | {"versions": {}, "model_step": steps, "seconds": {"eval": 7}}))
    rows = [{"step": n, "reward/mean": reward * n / steps, "entropy": 1.0} for n in range(steps + 1)]
    write_jsonl(folder / "metrics.jsonl", [row | {"kl/mean": 0.1, "time/learn": 2.0} for row in rows[1:]])
    if held_out:
        write_jsonl(folder / "eval.jsonl", [row | {"kl/per_sequence": row["step"] + seed} for row in rows[::2]])
    sample = {
        "source": "s",
        "row": 1,
        "prompt": "2 + 3?",
        "completion": completion,
        "reward": 1,
        "finish_reason": "stop",
    }
    for kind, step in itertools.product(("eval", "step"), (0, 1, steps)):
        write_jsonl(folder / "samples" / f"{kind}-{step:06}.jsonl", [sample])
    return folder


@contextlib.contextmanager
def browser(profile):
    """Chromium in a network namespace of its own. Yields a function that opens a page, and reports on it."""
    (commands_in, commands), (answers, answers_out) = os.pipe(), os.pipe()
    jail = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc", "--die-with-parent"]
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
    plumbing = ["bash", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "-"]
    process = subprocess.Popen(
        [*jail, *plumbing, "chromium", *flags], stdin=commands_in, stdout=answers_out, stderr=subprocess.DEVNULL
    )
    events, numbers, unread = [], itertools.count(1), bytearray()

    def receive():
        while b"\0" not in unread:
            assert select.select([answers], [], [], 60)[0], "Chromium does not answer"
            unread.extend(os.read(answers, 2**20))
        message, _, unread[:] = bytes(unread).partition(b"\0")
        events.append(json.loads(message))
        return events[-1]

    def ask(method, session=None, **params):
        command = {"id": next(numbers), "method": method, "params": params} | (
            {"sessionId": session} if session else {}
        )
        os.write(commands, json.dumps(command).encode() + b"\0")
        while (message := receive()).get("id") != command["id"]:
            pass
        return message["result"]

    def visit(path, expression):
        """What the page asked for, data aside, and the expression's value in it."""
        target = ask("Target.createTarget", url="about:blank")["targetId"]
        session = ask("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ("Network", "Page"):
            ask(f"{domain}.enable", session)
        events.clear()
        ask("Page.navigate", session, url=path.as_uri())
        while not any(event.get("method") == "Page.loadEventFired" for event in events):
            receive()
        value = ask("Runtime.evaluate", session, expression=expression, returnByValue=True)["result"]["value"]
        asked = [e["params"]["request"]["url"] for e in events if e.get("method") == "Network.requestWillBeSent"]
        return [url for url in asked if not url.startswith("data:")], value

    try:
        yield visit
    finally:
        process.kill()
        process.wait()
        for descriptor in (commands_in, commands, answers, answers_out):
            os.close(descriptor)
