"""A run's peak memory beside `grpo check`'s estimate, on a CPU: `python -m benchmarks.memory CONFIG [k=v…]`."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.watch import GIB, train


def estimated(source: str, overrides: list[str]) -> dict[str, float]:
    # Only after the run, which would otherwise share torch's pages with this process.
    from grpo.config.loading import load_config
    from grpo.preflight.memory import estimate
    from grpo.preflight.plan import make_plan
    from grpo.runs.secrets import start_user_code

    config = load_config(source, overrides)
    with start_user_code(config) as code:
        need = estimate(make_plan(config, code, training=True))
    return {"learner": need.learning, "rollout": need.sampling, "all": need.everything}


def main() -> None:
    source, *overrides = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        run = train(sys.argv[1:], Path(folder, "run")).run()
        found = {"learner": run.peak_of("learner"), "rollout": run.peak_of("rollout"), "all": run.peak}
        for line in path.read_text().splitlines() if (path := run.folder / "eval.jsonl").exists() else []:
            print("step {step}: pass@1 {pass@1:.3f}".format_map(json.loads(line)))
    print(f"{run.seconds:.0f} s, and a largest gap of {max(step['sync/logprob_gap'] for step in run.steps):.2g}")
    for name, guess in estimated(source, overrides).items():
        print(f"{name}: {found[name]:.2f} GiB, estimated {guess / GIB:.2f} ({guess / GIB / found[name] - 1:+.0%})")


if __name__ == "__main__":
    main()
