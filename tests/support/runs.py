"""Whole runs on a tiny model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grpo.config.loading import load_config
from grpo.preflight.plan import make_plan
from grpo.runs.secrets import start_user_code
from rollout_workers.engine import vllm_device, vllm_installed

GRPO = str(Path(sys.executable).with_name("grpo"))
ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
# As it was before any test started Ray, whose settings a command would otherwise inherit and not have to make itself.
USERS_ENVIRONMENT = dict(os.environ)
needs_vllm = pytest.mark.skipif(not vllm_installed() or vllm_device() != "cpu", reason="needs vLLM for a CPU")

REWARD_FILE = """
def digits(completion):
    return sum(c.isdigit() for c in completion) / 6


def tagged(tag, finished):
    print("a reward may print")
    return tag if finished else None
"""


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def plan_for(source, overrides=()):
    config = load_config(source, overrides)
    with start_user_code(config) as code:
        return make_plan(config, code, training=True)


def command(*arguments, cwd):
    return subprocess.run([GRPO, *map(str, arguments)], cwd=cwd, env=USERS_ENVIRONMENT, capture_output=True, text=True)


def _general(key):
    key = re.sub(r"^source/[^/]+/(?!reward$)", "", key)  # a source has each of the pooled figures
    key = re.sub(r"^(reward|failed)/(?!mean$|std$)[^/]+", r"\1/LABEL", re.sub(r"@[2-9]", "@k", key))
    return re.sub(r"^source/[^/]+", "source/SOURCE", re.sub(r"LABEL/.+", "LABEL/NAME", key))


def unexplained(metrics):
    text = (ROOT / "docs" / "runs.md").read_text().partition("\n## Metrics\n")[2].partition("\n## ")[0]
    names = {_general(key) for key in metrics}
    return [name for name in names if f"`{name}`" not in text]


def tiny_config(model, folder):
    """Rewards digits. Each prompt is longer than two cache blocks, and all share the first."""
    # Called rewards.py on purpose: it must not hide the package of that name.
    (folder / "rewards.py").write_text(REWARD_FILE)
    opening = "write as many digits as you can, and nothing else. this is problem"
    rows = [{"prompt": f"{opening} {i}.", "tag": i} for i in range(23)]
    return {
        "model": {"name": str(model), "dtype": "float32"},
        "data": {
            "train": str(write_jsonl(folder / "train.jsonl", rows[:10])),
            "eval": str(write_jsonl(folder / "eval.jsonl", rows[10:])),
        },
        "rewards": [{"function": f"{folder}/rewards.py:digits"}],
        "rollout": {"group_size": 7, "max_new_tokens": 6},
        "train": {"steps": 3, "prompts_per_step": 3, "learning_rate": 3e-3},
        "eval": {"samples": 4, "pass_threshold": 0.5},
        "output_dir": str(folder / "run"),
    }
