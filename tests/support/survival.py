"""A run with every kind of state, as a process that can be watched, signalled and compared."""

import contextlib
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from grpo.cluster.cleanup import PREFIX
from tests.support.processes import left_alive
from tests.support.runs import GRPO, USERS_ENVIRONMENT, read_jsonl, tiny_config, write_jsonl

# It never saturates, so every step moves the weights. It waits at a step for as long as a file tells it to.
REWARD = """
import os, random, time

def noisy(prompts, completions, trainer_state, **kwargs):
    while os.path.exists(pause := f"pause-{trainer_state.global_step + 1}"):
        open(f"{pause}-reached", "w").close()
        time.sleep(0.02)
    huge = os.path.exists(f"overflow-{trainer_state.global_step + 1}")
    values = [(sum(map(str.isdigit, text)) / 6 + random.random()) * (1e17 if huge else 1) for text in completions]
    return [0.0 if prompt[-1] in "250" else value for prompt, value in zip(prompts, values)]  # for thinning
"""
STEPS = 12
PAUSING_IN_SAVES = (sys.executable, "-P", Path(__file__).with_name("grpo_pausing_in_saves.py"))


def survival_config(model, folder):
    """Twelve rows at three a step, so the checkpoint at step 4 ends an epoch and the one at step 6 does not."""
    config = tiny_config(model, folder)
    (folder / "noisy.py").write_text(REWARD)
    write_jsonl(
        folder / "train.jsonl", [{"prompt": f"{'write as many digits as you can. ' * 2}{n}"} for n in range(12)]
    )
    del config["output_dir"]
    config["rewards"] = [{"function": f"{folder}/noisy.py:noisy", "timeout": 300}]
    config["algorithm"] = {
        "kl": {"schedule": "adaptive", "target": 0.01, "adapt_rate": 0.5},
        "reference": {"refresh_every": 3, "mix": 0.5},
    }
    config["train"] |= {"steps": STEPS, "learning_rate": 3e-4, "schedule": "cosine", "warmup_steps": 2, "epochs": 2}
    config["eval"]["every"] = 3
    config["checkpoint"] = {"every": 2, "keep_best": "reward/mean"}
    (folder / "survive.yaml").write_text(yaml.safe_dump(config))
    return folder / "survive.yaml"


def outcome(folder):
    """All that must be the same however often the run was stopped."""

    def digest(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    metrics = read_jsonl(folder / "metrics.jsonl")
    return {
        "weights": [digest(path) for path in sorted((folder / "model").glob("*.safetensors"))],
        "metrics": [{key: value for key, value in row.items() if not key.startswith("time/")} for row in metrics],
        "evaluations": read_jsonl(folder / "eval.jsonl"),
        "samples": {path.name: digest(path) for path in (folder / "samples").rglob("*.*")},
        "last checkpoint": (max((folder / "checkpoints").glob("step-*")) / "SHA256SUMS").read_text(),
    }


def unused(shared_memory):
    """The files that no process has mapped. Those of tests that run beside this one are still in use."""
    inodes = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            inodes |= {int(line.split()[4]) for line in maps.read_text().splitlines() if " /dev/shm/" in line}
    left = []
    for path in shared_memory:
        with contextlib.suppress(FileNotFoundError):
            left += [] if path.stat().st_ino in inodes else [path]
    return left


class Run:
    """`grpo train --resume` into `folder`/run. At the end of the block it must have left nothing behind."""

    def __init__(self, config, folder, *overrides, wrap=(), verb="train", program=(GRPO,)):
        folder.mkdir(exist_ok=True)
        self.folder, self.path, self.seen = folder, folder / "run", set()
        # A temporary folder of its own, as other tests may be running. Ray needs a short path.
        self.temporary, self.shared = Path(tempfile.mkdtemp(prefix="t", dir="/tmp")), set(Path("/dev/shm").iterdir())
        environment = USERS_ENVIRONMENT | {"TMPDIR": str(self.temporary)}
        command = [*wrap, *program, verb, str(config), f"output_dir={self.path}", *overrides, "--resume"]
        with (folder / "stderr").open("w") as errors:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors, start_new_session=True
            )
        self.driver = psutil.Process(self.process.pid)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.kill()
        self.process.wait()
        alive = left_alive(self.seen)
        for process in alive:
            process.kill()
        left = [*self.temporary.glob(f"{PREFIX}*"), *unused(set(Path("/dev/shm").iterdir()) - self.shared)]
        shutil.rmtree(self.temporary, ignore_errors=True)
        if not failure:
            assert (alive, left) == ([], []), f"left behind: {alive} {left}"

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.seen |= set(self.driver.children(recursive=True))
        return [self.driver, *sorted(left_alive(self.seen, 0), key=lambda process: process.pid)]

    def starts(self, name):
        return re.findall(r"Process (\d+) has started", (self.path / "logs" / f"{name}.log").read_text())

    def actor(self, name):
        return psutil.Process(int(self.starts(name)[-1]))

    def wait_for(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None, self.stderr
            assert time.monotonic() < deadline, self.stderr
            time.sleep(0.02)

    def pause_at(self, step):
        """Returns once that step's samples are being scored. With PAUSING_IN_SAVES, it may also be "save-STEP"."""
        (self.folder / f"pause-{step}").touch()
        self.wait_for((self.folder / f"pause-{step}-reached").exists)
        self.family()

    def go_on(self):
        for path in self.folder.glob("pause-*"):
            path.unlink()

    def signal_all(self, number):
        """As a scheduler does."""
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def signal_group(self, number=signal.SIGINT):
        """As a terminal does."""
        os.killpg(self.process.pid, number)

    def finish(self, seconds=300):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.stderr
            self.family()
            time.sleep(0.25)
        self.go_on()
        return self.process.returncode


def run_to_the_end(config, folder, *overrides):
    with Run(config, folder, *overrides) as run:
        assert run.finish() == 0, run.stderr
    return run
