"""The same supervised work for both trainers: `python -m benchmarks.speed.supervised FOLDER shared|apart STEPS`.

It writes our config, and the very token ids that we train on, in their order, for TRL.
"""

import json
import sys
from pathlib import Path

from grpo.config.data import ChainSettings
from grpo.config.loading import load_config
from grpo.data.chains import chain_rows
from grpo.preflight.plan import make_plan
from grpo.rollout.worked import WorkedBatches
from grpo.runs.secrets import start_user_code

BATCH = 16
SYSTEM = (
    "You are a careful tutor who helps children with their sums. Work from left to right, and do one operation on "
    "each line. Write the two numbers, the sign between them, an equals sign and the result. Use the result of each "
    "line as the first number of the next. Never skip a step, never round, and add no words before or after the "
    "lines. If a result seems wrong, check it once before you go on. The last number that you write is your answer."
)


def main() -> None:
    folder, is_shared, steps = Path(sys.argv[1]), sys.argv[2] == "shared", int(sys.argv[3])
    rows = list(chain_rows(ChainSettings(steps=[3, 4], largest=99, size=BATCH * steps), "train"))
    if not is_shared:  # plain texts that differ from their first characters on
        rows = [row | {"prompt": row["prompt"].removeprefix("What is ") + "\n"} for row in rows]
    (folder / "worked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"system_prompt": SYSTEM} if is_shared else {"chat": False},
        "supervised": {"data": str(folder / "worked.jsonl"), "batch_size": BATCH},
    }
    (folder / "config.yaml").write_text(json.dumps(settings))
    with start_user_code(config := load_config(settings)) as code:
        plan = make_plan(config, code, training=False, only_warm_up=True)
    plan.model.fetch_weights()
    batches = WorkedBatches(plan.worked.all, BATCH, config.train.seed, shuffle=True)
    examples = [
        {"input_ids": each.token_ids.tolist(), "completion_mask": [0] * len(each.prefix) + [1] * each.length}
        for step in range(1, steps + 1)
        for each in batches.at(step)
    ]
    job = {"model": plan.engine_spec.model, "batch": BATCH, "rate": plan.config.train.learning_rate}
    (folder / "job.json").write_text(json.dumps(job | {"examples": examples}))
    print(json.dumps(job))


if __name__ == "__main__":
    main()
