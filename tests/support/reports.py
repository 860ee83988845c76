"""Run folders with chosen figures, and a browser that can reach nothing."""

import contextlib
import itertools
import json
import os
import select
import shutil
import subprocess

from grpo.config.loading import load_config
from grpo.config.yaml_text import dump_yaml
from tests.support.runs import write_jsonl


def write_run(folder, *overrides, seed=0, reward=0.5, steps=4, status="finished", completion="5", held_out=True):
    """`reward` is that of its last evaluation. It rises to there in equal steps."""
    has_length = any(override.startswith(("train.steps", "train.passes")) for override in overrides)
    own = [f"train.seed={seed}", *[f"train.steps={max(steps, 4)}"] * (not has_length)]
    config = load_config("quickstart", [*own, *["data.eval=null"] * (not held_out), *overrides])
    (folder / "samples").mkdir(parents=True)
    (folder / "config.yaml").write_text(dump_yaml(config.model_dump(exclude={"output_dir"})))
    hardware = {"system": "Linux", "cores": 2, "cpu_instructions": "AVX2", "gpus": []}
    facts = {"format_version": 1, "status": status, "engine": "vllm", "dtype": "float32", "hardware": hardware}
    facts["training_prompts"] = 16  # two steps' worth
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


def add_facts(folder, **facts):
    path = folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | facts))
    return folder


def write_supervised_run(folder, *overrides, seed=0):
    """As `grpo sft` writes it, with no prompts and no rewards. Its loss is 1 / step, for 5 steps."""
    settings = {"model": {"name": "some/model"}, "supervised": {"data": "/home/me/worked.jsonl", "steps": 5}}
    config = load_config(settings, [f"train.seed={seed}", *overrides])
    write_run(folder, steps=5, held_out=False)
    shutil.rmtree(folder / "samples")
    (folder / "config.yaml").write_text(dump_yaml(config.model_dump(exclude={"output_dir"})))
    same = {"grad_norm": 1.0, "learning_rate": 1e-4, "updates": 1, "skipped": 0, "time/step": 2.0, "time/learn": 2.0}
    rows = [{"step": n, "loss": 1 / n, "supervised/loss": 1 / n} | same for n in range(1, 6)]
    write_jsonl(folder / "metrics.jsonl", rows)
    return add_facts(folder, supervised=True, worked_examples=50, training_prompts=0)


def sample_row(source, row, completion, right, tidy=0.0, **more):
    """As a run logs it, with the rewards `math` and `tidy`."""
    rewards = {"math": right, "tidy": tidy}
    total = None if right is None else right + 0.5 * tidy
    texts = {"prompt": f"What is {row} + {row}?", "answer": str(2 * row), "completion": completion}
    return {"source": source, "row": row, **texts, "reward": total, "rewards": rewards, "finish_reason": "stop"} | more


def write_mixed_run(folder, *overrides, seed=0, start=(0.2, 0.1), end=(0.6, 0.3), steps=4, control=None):
    """A run with the evaluation sets `easy` (30 prompts) and `hard` (10), and the rewards `math` and `tidy`.

    `start` and `end` are the two sets' pass@1, which is also their `math`. `tidy` weighs a half, and goes from 0.4
    to 0.8 on `easy` and stays at 0.4 on `hard`. A control's blind reward is always 0.5.
    """
    rewards = "rewards=[{name: math}, {name: math, label: tidy, weight: 0.5}]"
    write_run(folder, rewards, *[f"control={control}"] * bool(control), *overrides, seed=seed, steps=steps)

    def figures(step):
        done, sets = step / steps, {}
        for name, before, after, tidied in zip(("easy", "hard"), start, end, (0.4, 0), strict=True):
            right, tidy = before + (after - before) * done, 0.4 + tidied * done
            sets[name] = {"pass@1": right, "reward": right + 0.5 * tidy, "reward/math": right, "reward/tidy": tidy}
            sets[name] |= {"length/mean": 20 - 10 * right, "truncated/fraction": 0.5 - tidied * done}
            sets[name] |= {"kl/per_token": 0.1 * done - 1e-9, "kl/per_sequence": (2 + right) * done}
        pooled = {key: 0.75 * sets["easy"][key] + 0.25 * sets["hard"][key] for key in sets["easy"]}
        pooled["reward/mean"] = pooled.pop("reward")
        apart = {f"source/{name}/{key}": value for name, own in sets.items() for key, value in own.items()}
        return {"step": step} | pooled | {"reward/std": 0.3, "reward/math/parsed": 1.0} | apart

    def trained(step):
        row = {key: value for key, value in figures(step).items() if "pass@" not in key and "kl/" not in key}
        blind = ("reward/mean", "reward/control", "source/easy/reward", "source/hard/reward")
        learned = {"groups/equal_fraction": step / 10, "kl/mean": step / 50, "entropy": 1 / step, "time/learn": 2.0}
        return row | learned | (dict.fromkeys(blind, 0.5) if control else {})

    counts = {"prompts": 40, "source/easy/prompts": 30, "source/hard/prompts": 10}
    write_jsonl(folder / "eval.jsonl", [figures(step) | counts for step in range(0, steps + 1, 2)])
    write_jsonl(folder / "metrics.jsonl", map(trained, range(1, steps + 1)))
    for step, text in ((0, "Let me think about"), (steps, "It is")):
        rows = [
            sample_row(name, row, f"{text} {2 * row + wrong}", 1 - wrong, row / 10)
            for name in ("easy", "hard")
            for row in range(1, 6)
            for wrong in (1, 0)
        ]
        write_jsonl(folder / "samples" / f"eval-{step:06}.jsonl", rows)
    return folder


def write_manifest(folder, baselines, grids=None, steps=4):
    """For the runs under runs/ARM/seed-N. `baselines` has each arm's, or None."""
    entries = [
        {"arm": arm, "grid": (grids or {}).get(arm, {}), "baseline": baseline, "seed": int(run.name[5:])}
        | {"path": str(run.relative_to(folder)), "steps": steps, "error": None}
        for arm, baseline in baselines.items()
        for run in sorted((folder / "runs" / arm).iterdir())
    ]
    (folder / "ablation.json").write_text(json.dumps({"format_version": 1, "name": folder.name, "runs": entries}))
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
