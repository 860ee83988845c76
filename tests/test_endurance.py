"""Random kills, and a long run. With -s, each prints its figures."""

import contextlib
import random
import time
from collections import Counter
from pathlib import Path
from statistics import median

import psutil
import pytest

from grpo.cluster.cleanup import PREFIX
from tests.support.survival import STEPS, Run, outcome, run_to_the_end, survival_config

pytestmark = pytest.mark.slow

KILLS = 30
SOAK_STEPS, WARM_UP = 500, 100


def role(run, process):
    if process == run.driver:
        return "driver"
    for name in ("learner", "rollout-0"):
        with contextlib.suppress(FileNotFoundError, IndexError):  # it has not started yet
            if run.actor(name) == process:
                return name
    command = " ".join(process.cmdline())
    if "rewards.worker" in command:
        return ("keeper", "reward's parent", "keeper", "reward")[min(process.parents().index(run.driver), 3)]
    known = ("watchdog.py", "dashboard/agent.py", "gcs_server")
    return process.name() if process.name() == "raylet" else next((k for k in known if k in command), process.name())


def steps_done(run):
    path = run.path / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def test_a_random_process_is_killed_at_a_random_moment(tiny, tmp_path):
    config, start = survival_config(tiny(), tmp_path), time.monotonic()
    with Run(config, tmp_path / "undisturbed") as run:
        run.wait_for(lambda: steps_done(run))
        start_up = time.monotonic() - start
        assert run.finish() == 0
    expected, results = outcome(run.path), Counter()
    for trial in range(KILLS):
        rng = random.Random(trial)
        with Run(config, tmp_path / str(trial)) as run:
            # By the clock alone, nearly every kill would fall into the start-up.
            if rng.random() < 0.25:
                time.sleep(rng.uniform(0, 0.9 * start_up))
            else:
                step = rng.randrange(1, STEPS - 2)
                run.wait_for(lambda: steps_done(run) >= step)  # noqa: B023
                time.sleep(rng.uniform(0, 0.4))
            victims = []
            for process in run.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    victims.append((role(run, process), process))
            # Half of the time it is one of the four that hold the work, or Ray's many helpers would take most kills.
            main = [victim for victim in victims if victim[0] in ("driver", "learner", "rollout-0", "reward")]
            name, victim = rng.choice(sorted(main if rng.random() < 0.5 else victims, key=lambda pair: pair[0]))
            moment = steps_done(run)
            victim.kill()
            status = run.finish()
        assert status in (0, 1) or name == "driver", run.stderr
        assert "Traceback" not in run.stderr
        if status == 1:
            assert run.stderr.splitlines()[-1].startswith("To resume: "), run.stderr
        if status:
            run_to_the_end(config, run.folder)
        print(f"{trial}: {name} after step {moment}, exit status {status}")
        assert outcome(run.path) == expected
        results[name, "resumed" if status else "went on"] += 1
    print(*(f"{name}: {how}, {count}" for (name, how), count in sorted(results.items())), sep="\n")


def measure(run):
    """In MB. A process's own memory leaves out shared pages, so the object store is counted once, by the raylet."""
    sizes = {}
    for process in run.family():
        memory = process.memory_info()
        sizes[f"{role(run, process)} {process.pid}"] = (memory.rss - memory.shared) / 1e6
        if process.name() == "raylet":
            (store,) = {path for path in Path(f"/proc/{process.pid}/fd").iterdir() if "plasma" in str(path.resolve())}
            sizes["object store"] = store.stat().st_blocks * 512 / 1e6
            assert PREFIX in process.cwd()
            sizes["temporary folder"] = (
                sum(p.stat().st_size for p in Path(process.cwd()).rglob("*") if p.is_file()) / 1e6
            )
    return sizes


def test_memory_and_temporary_files_stay_flat(tiny, tmp_path):
    overrides = [f"train.steps={SOAK_STEPS}", "checkpoint.every=25", "eval.every=25", "train.epochs=1"]
    readings = {}
    with Run(survival_config(tiny(), tmp_path), tmp_path, *overrides) as run:
        for step in range(WARM_UP, SOAK_STEPS + 1, 20):
            (tmp_path / f"pause-{step}").touch()
        for step in range(WARM_UP, SOAK_STEPS + 1, 20):
            run.pause_at(step)
            readings[step] = measure(run)
            (tmp_path / f"pause-{step}").unlink()
        assert run.finish() == 0
    growth = {}
    for name in readings[SOAK_STEPS]:
        early, late = (median(readings[s][name] for s in range(a, a + 81, 20)) for a in (WARM_UP, SOAK_STEPS - 80))
        print(f"{name}: {early:.2f} MB, then {late:.2f} MB")
        growth[name] = late - early
    # One copy of the weights a step would be 100 MB.
    assert {name: mb for name, mb in growth.items() if mb > (0.2 if name == "temporary folder" else 5)} == {}
