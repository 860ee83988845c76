"""Evaluates a trained model on the tutorial's held-out questions, and exports it as a Hugging Face folder.

python examples/evaluate_and_export.py runs/largest/model largest-model eval.samples=8
"""

import argparse
from pathlib import Path

import grpo

CONFIG = Path(__file__).parent / "tutorial" / "config.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="The model/ folder of a run.")
    parser.add_argument("out", type=Path, help="A new folder for the exported model.")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Any config key.")
    arguments = parser.parse_args()

    metrics = grpo.evaluate(CONFIG, [f"model.name={arguments.model}", *arguments.overrides])
    print(f"pass@1 is {metrics['pass@1']:.0%} on {metrics['prompts']} held-out prompts.")

    # An export starts from the run's folder. If the run trained a LoRA adapter, that is merged into its base model.
    folder = grpo.export(arguments.model.parent, arguments.out, dtype="bfloat16")
    print(f"The exported model is in {folder}")


if __name__ == "__main__":
    main()
