"""`grpo doctor`'s tiny runs: one for each transport that the hardware allows, each as a command of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from grpo.commands.random_model import TINY, write_task
from grpo.preflight.toolchain import Finding
from grpo.runs.logs import read_rows
from grpo.runs.terminal import say

STEPS, SECONDS, LOG_LINES = 2, 600, 30
OFFLINE = {"HF_HUB_OFFLINE": "1", "FLASHINFER_NO_DOWNLOAD": "1", "FLASHINFER_CUBINS_REPOSITORY": ""}
FIXES = {
    "cuda-ipc": "If the run over object-store passed, set sync.transport=object-store. Without CUDA IPC, as under WSL, "
    "that is the only transport for a shared GPU.",
    "nccl": "Run it again with NCCL_DEBUG=INFO. In a container, raise --shm-size, or try NCCL_P2P_DISABLE=1. If the "
    "run over object-store passed, sync.transport=object-store does without NCCL for the sync.",
    "object-store": "Look up the message in docs/install.md. rollout.engine=transformers does without vLLM.",
}


def trial_settings(gpus: int, engine: str) -> dict[str, list[str]]:
    """By transport. On GPUs, only the first run compiles the model and puts vLLM to sleep."""
    alone = ["learner.workers=1", "rollout.workers=1"]
    if not gpus:
        return {"object-store": alone}
    pairs = [f"{side}.workers={min(gpus, 2)}" for side in ("learner", "rollout")]
    quick = [*alone, "learner.sparse_attention=false", *["rollout.engine_args.enforce_eager=true"] * (engine == "vllm")]
    return {
        "cuda-ipc": [*pairs, "cluster.share_gpus=true", "cluster.always_offload=true"],
        "object-store": [*quick, "cluster.share_gpus=true"],
        **({"nccl": [*quick, "cluster.share_gpus=false"]} if gpus > 1 and engine == "vllm" else {}),
    }


def run_trials(gpus: int, engine: str) -> tuple[list[Finding], dict[str, str]]:
    """Also returns the ends of the failed runs' logs. Their folder is kept, as the messages name it."""
    disable_progress_bar()
    folder, settings = Path(tempfile.mkdtemp(prefix="grpo-doctor-")), trial_settings(gpus, engine)
    rollout = {"engine": engine, "group_size": 4, "max_new_tokens": 8}
    train = {"steps": STEPS, "prompts_per_step": 2, "learning_rate": 1e-3}
    is_kept = False
    try:
        config = write_task(folder, TINY, 2 * STEPS, 70, rollout=rollout, train=train)
        first, *others = settings
        findings = [_try(config, first, settings[first])]  # alone, as vLLM's sleep fails if others allocate meanwhile
        with ThreadPoolExecutor() as threads:
            findings += threads.map(lambda transport: _try(config, transport, settings[transport]), others)
        failed = [transport for transport, finding in zip(settings, findings, strict=True) if finding.fix]
        logs = [log for transport in failed for log in sorted(folder.glob(f"{transport}/logs/*.log"))]
        is_kept = bool(failed)
        return findings, {str(log): _last_lines(log.read_text(errors="replace")) for log in logs}
    finally:
        if not is_kept:
            shutil.rmtree(folder)


def _try(config: Path, transport: str, overrides: list[str]) -> Finding:
    name, run, start = f"run over {transport}", config.with_name(transport), time.monotonic()
    say(f"Trying a tiny {name}.")
    command = [sys.executable, "-P", "-m", "grpo", "train", str(config), f"output_dir={run}"]
    command += [f"sync.transport={transport}", *overrides]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=os.environ | OFFLINE, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding(name, f"It had not ended after {SECONDS} s. Its logs are in {run}.", FIXES[transport])
    if done.returncode:
        error = re.search(r"^error: (.*?)(?=^To resume: |\Z)", done.stderr, re.MULTILINE | re.DOTALL)
        return Finding(name, _last_lines(error[1] if error else done.stderr), FIXES[transport])
    # The run itself has stopped at a failed self-test, or at a gap over the limit.
    rows, facts = read_rows(run / "metrics.jsonl", STEPS), json.loads((run / "run.json").read_bytes())
    if any(row["skipped"] for row in rows) or not any(row["grad_norm"] for row in rows):
        norms = ", ".join(str(row["grad_norm"]) for row in rows)
        return Finding(name, f"The gradient's norms were {norms}.", "Try model.dtype=float32, and report this.")
    gap, seconds = max(row["sync/logprob_gap"] for row in rows), time.monotonic() - start
    how = f"{facts['engine']} and {facts['dtype']}"
    return Finding(name, f"{len(rows)} steps in {how}, with a log-prob gap of {gap:.1g}, in {seconds:.0f} s")


def _last_lines(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-LOG_LINES:])
