"""What the commands do. The slow imports wait until the config has been accepted."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from grpo.config.loading import ConfigSource, load_config
from grpo.errors import InputError, public_errors
from grpo.objective.notices import notices
from grpo.results import RunResult
from grpo.runs.folder import RunFolder, check_output_dir
from rewards.scorer import Scorer


def train(config: ConfigSource, overrides: Iterable[str] = (), *, rewards: Sequence[Any] | None = None) -> RunResult:
    """Trains a model, as `grpo train` does.

    `config` is a YAML file, a shipped recipe's name, or a mapping with a file's content. `overrides`
    are texts such as "train.steps=50". `rewards` replaces the config's list, and may hold functions and
    classes themselves. Raises InputError before training starts, and RunError after.
    """
    settings = load_config(config, overrides, rewards)
    check_output_dir(settings.output_dir)
    from grpo.display import Display
    from grpo.terminal import say, warn

    with Display(settings.train.steps) as display, public_errors(), Scorer(settings.rewards, warn) as scorer:
        display.phase("reading the data")
        from grpo.plan import make_plan
        from grpo.processes import training_processes
        from grpo.runs.facts import run_facts
        from grpo.trainer import Trainer

        plan = make_plan(settings, scorer, warn, training=True)
        plan.model.fetch_weights()
        folder = RunFolder(settings, run_facts(plan))
        say(f"Training {plan.summary()}\nObjective: {settings.algorithm.summary()}\nRun folder: {folder.path}")
        for notice in notices(settings.algorithm, settings.train.epochs * settings.train.minibatches):
            warn(notice)
        display.phase("loading the model")
        with folder.recording_outcome(), training_processes(plan, folder.logs) as (pool, learner):
            return Trainer(plan, pool, learner, folder, display).run()


def evaluate(
    config: ConfigSource, overrides: Iterable[str] = (), *, rewards: Sequence[Any] | None = None
) -> dict[str, Any]:
    """Evaluates `model.name` on `data.eval`, as `grpo eval` does, and returns the metrics."""
    settings = load_config(config, overrides, rewards)
    if not (settings.data.eval or settings.data.eval_fraction):
        raise InputError("data.eval: required for an evaluation, and not given. Set it, or data.eval_fraction.")
    from grpo.evaluation import run_evaluation
    from grpo.plan import make_plan
    from grpo.processes import sampling_processes
    from grpo.terminal import say, warn

    with public_errors(), Scorer(settings.rewards, warn) as scorer:
        plan = make_plan(settings, scorer, warn, training=False)
        plan.model.fetch_weights()
        say(f"Evaluating {plan.summary()}")
        logs = Path(tempfile.mkdtemp(prefix="grpo-eval-"))  # kept after a failure, whose message names it
        with sampling_processes(plan, logs) as pool:
            metrics, _ = run_evaluation(plan, pool, steps_done=0)
    shutil.rmtree(logs)
    return metrics
