"""The work of `bin/bench gpu`. Prints its config's path: `python -m benchmarks.speed.gpu FOLDER [tiny]`."""

import json
import sys
from pathlib import Path

from benchmarks.gpu_learner import MODEL, PROMPT_TOKENS
from grpo.commands.random_model import TINY, write_task

PROMPTS, GROUP_SIZE, NEW_TOKENS = 16, 8, 1024


def main() -> None:
    folder, *is_tiny = sys.argv[1:]
    shape, new_tokens = (TINY, 16) if is_tiny else (MODEL, NEW_TOKENS)
    sections = {
        "rollout": {"engine": "vllm", "workers": 1, "group_size": GROUP_SIZE, "max_new_tokens": new_tokens},
        "learner": {"workers": 1},
        "cluster": {"share_gpus": True},
        "train": {"prompts_per_step": PROMPTS},
    }
    print(json.dumps(str(write_task(Path(folder), shape, 16 * PROMPTS, PROMPT_TOKENS, **sections))))


if __name__ == "__main__":
    main()
