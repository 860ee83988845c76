"""The same work, for us and for TRL."""

import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.speed.watch import Watched, train
from grpo.cluster.actors import MALLOC_TUNABLES

LEARNING = ("quickstart", "data.eval=null")
STILL = "train.learning_rate=1e-12"  # so that both trainers keep drawing the same kind of samples
WHOLE = "algorithm.thinning=false"  # so that both learn from every sample
SHORT = (*LEARNING, STILL, WHOLE)
# The fastest that were found: see docs/performance.md. TRL is also given our allocator's settings.
TRL_MICRO_BATCH = 8
TRL_SETTINGS = {
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "use_vllm": True,
    "vllm_importance_sampling_correction": False,  # which would cost it a further pass
}
TRL_ON_A_CPU = {
    "GLIBC_TUNABLES": MALLOC_TUNABLES,
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(psutil.cpu_count(logical=False))),
    **dict.fromkeys(("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"), "1"),  # compiling takes minutes
}
TRL_ENVIRONMENT = {
    "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),  # with ninja, as for our engine
    **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS"), "1"),
    "VLLM_HOST_IP": "127.0.0.1",
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
}


def long_work(gsm8k: str) -> tuple[str, ...]:
    data = [f"data.train={gsm8k}", "data.prompt_field=question", *["data.subset=main"] * (not os.path.exists(gsm8k))]
    # This model earns no real reward here. Its weights would stay the reference's, whose pass would then be skipped.
    return (*SHORT, *data, "train.prompts_per_step=4", "rollout.max_new_tokens=128", "control=random")


def ask(module: str, *arguments: object, environment: Mapping[str, str] | None = None) -> Any:
    """What a module of this package prints last. This process loads no torch, whose pages the runs would share."""
    command = [sys.executable, "-P", "-m", f"benchmarks.speed.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(environment or {})})
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def supervised_run(trainer: str, job: Path, name: str, steps: int, micro_batch: int) -> Watched:
    """`job` is the folder that the module `supervised` has filled."""
    python, folder = [sys.executable, "-P", "-m"], job / name
    if trainer == "grpo":
        arguments = [str(job / "config.yaml"), f"supervised.steps={steps}", f"output_dir={folder}"]
        return Watched([*python, "grpo", "sft", *arguments], folder, {})
    arguments = list(map(str, (job / "job.json", folder, steps, micro_batch)))
    return Watched([*python, "benchmarks.speed.trl_sft_run", *arguments], folder, TRL_ENVIRONMENT | TRL_ON_A_CPU)


class Job:
    def __init__(self, work: Sequence[str], folder: Path) -> None:
        folder.mkdir()
        self.work = [each for each in work if not each.startswith("train.steps=")]  # `start` gives that
        self.folder, self.path, self.count = folder, folder / "job.json", 0
        self.facts = ask("peer", *work)
        self.facts["settings"] |= TRL_SETTINGS
        self.set_micro_batch(TRL_MICRO_BATCH)

    def set_micro_batch(self, size: int) -> None:
        """For TRL's runs from now on."""
        passes = self.facts["samples"] // size
        self.facts["settings"] |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": passes}
        self.path.write_text(json.dumps(self.facts))

    def repeating(self, phase: str, run: Path, without: Sequence[str]) -> Watched:
        """A process that repeats one phase on the batch of that run."""
        self.count += 1
        folder, tunables = self.folder / f"run-{self.count}", "" if "allocator" in without else MALLOC_TUNABLES
        command = [sys.executable, "-P", "-m", "benchmarks.speed.without", phase, str(self.path), str(run), str(folder)]
        return Watched([*command, *without], folder, {"GLIBC_TUNABLES": tunables})

    def start(self, trainer: str, *overrides: str, steps: int | None = None, takes_turns: bool = False) -> Watched:
        """`trainer` is grpo, TRL, or the folder of another checkout of this project."""
        steps = steps or self.facts["settings"]["max_steps"]
        on_cpu = self.facts["settings"]["use_cpu"]
        self.count += 1
        print(f"Running {trainer}: {' '.join([*self.work, *overrides])}", file=sys.stderr)
        folder = self.folder / f"run-{self.count}"
        if trainer != "TRL":
            arguments = [*self.work, f"train.steps={steps}", *overrides]
            return train(arguments, folder, takes_turns, None if trainer == "grpo" else Path(trainer))
        command = [sys.executable, "-P", "-m", "benchmarks.speed.trl_run", str(self.path), str(folder), str(steps)]
        return Watched(command + ["turns"] * takes_turns, folder, TRL_ENVIRONMENT | (TRL_ON_A_CPU if on_cpu else {}))
