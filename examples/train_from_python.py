"""Trains on rows, a reward and a callback that are all defined in this file.

python examples/train_from_python.py HuggingFaceTB/SmolLM2-135M-Instruct train.steps=10 output_dir=runs/doubling
"""

import argparse
import re
from typing import Any

import grpo


def last_number(completion: str, answer: int) -> bool:
    """A reward names the values that it needs. Any column of the rows can be one."""
    numbers = re.findall(r"\d+", completion)
    return bool(numbers) and int(numbers[-1]) == answer


def stop_when_solved(metrics: dict[str, Any]) -> bool:
    """A callback gets each step's metrics. If it returns True, the run is saved, evaluated and ended."""
    print(f"step {metrics['step']}: mean reward {metrics['reward/mean']:.2f}")
    return metrics["reward/mean"] >= 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A hub id or a folder.")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Any config key.")
    arguments = parser.parse_args()

    rows = [{"prompt": f"What is {number} + {number}?", "answer": 2 * number} for number in range(2, 82)]
    held_out = rows[::5]
    config = {
        "model": {"name": arguments.model},
        "rollout": {"group_size": 8, "max_new_tokens": 20},
        "train": {"steps": 20, "prompts_per_step": 8, "learning_rate": 1e-5},
    }
    result = grpo.train(
        config,
        arguments.overrides,
        data=[row for row in rows if row not in held_out],
        eval_data=held_out,
        rewards=[last_number],
        callbacks=[stop_when_solved],
    )

    before, after = result.evaluations[0], result.evaluations[-1]
    print(f"pass@1 went from {before['pass@1']:.0%} to {after['pass@1']:.0%}. The model is in {result.model_dir}")


if __name__ == "__main__":
    main()
