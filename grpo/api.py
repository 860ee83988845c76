"""What the commands do. The slow imports wait until the config has been accepted."""

import inspect
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from grpo.cluster.runtime import joined_cluster
from grpo.commands.export import run_export
from grpo.config.loading import ConfigOverrides, ConfigSource, dotted, load_config, parse_overrides
from grpo.errors import InputError, logger, public_errors
from grpo.preflight.preload import preloading
from grpo.runs.folder import RunFolder, read_facts
from grpo.runs.interrupts import Interrupts
from grpo.runs.progress import Display
from grpo.runs.resume import Resume, how_to_resume, with_saved_defaults
from grpo.runs.secrets import start_user_code
from grpo.runs.terminal import say
from grpo.types import Callback, RunResult
from rollout_workers.gc_pause import gc_paused


def train(
    config: ConfigSource,
    overrides: ConfigOverrides = (),
    *,
    rewards: Sequence[Any] | None = None,
    data: Any = None,
    eval_data: Any = None,
    callbacks: Sequence[Callback] | None = None,
    resume: bool = False,
    allow_changes: bool = False,
) -> RunResult:
    """Trains a model, as `grpo train` does.

    `config` is a YAML file, a shipped recipe's name, or a mapping with a file's content. `overrides` are texts such
    as "train.steps=50", or a mapping such as {"train.steps": 50}. `rewards` replaces the config's list, and may hold
    functions and classes themselves. So may `environment.tools` and `environment.factory`, in a mapping.

    `data` and `eval_data` replace the config's sources with a `datasets.Dataset` or a list of rows. `eval_data` may
    also map names to several of those. Each of `callbacks` is called after every step with that step's row of
    metrics.jsonl. If one returns True, the run is saved, evaluated and ended.

    `resume` goes on from the newest whole checkpoint in `output_dir`, if there is one, and `allow_changes` does so
    even with settings that alter the experiment.

    Raises InputError before training starts, and RunError after. SIGINT and SIGTERM raise KeyboardInterrupt
    once a checkpoint is saved.
    """
    logger.disabled = False  # `logging.config.dictConfig` disables existing loggers, which would hide our warnings
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)
    settings, callbacks = load_config(config, overrides, rewards, data, eval_data), callbacks or ()
    _check_callbacks(callbacks)
    if allow_changes and not resume:
        raise InputError("--allow-changes is for a run that is resumed. Add --resume, or remove it.")
    given = dict(dotted(overrides)) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    overridden = {key.removeprefix("checkpoint.") for key in given if key.startswith("checkpoint.")}
    if resume and settings.output_dir and (facts := Path(settings.output_dir, "run.json")).is_file():
        earlier = set(read_facts(facts).get("checkpoint_overrides", []))
        settings, overridden = with_saved_defaults(settings, facts.parent, earlier - overridden), earlier | overridden
    with Interrupts() as interrupts, public_errors(), RunFolder(settings, resume) as folder:
        past = Resume(folder, allow_changes)
        folder.facts |= {"checkpoint_overrides": sorted(overridden)} if overridden else {}
        if past.is_finished:
            length = "train.passes" if settings.train.passes else "train.steps"
            say(f"{folder.path} has finished its {past.step} steps. To go on, raise {length}.")
        else:
            source = config if rewards is None and not isinstance(overrides, Mapping) else None
            advice = partial(how_to_resume, folder, source, list(overrides))
            with (
                preloading(settings),
                Display(done=past.step) as display,
                start_user_code(settings) as code,
                joined_cluster(settings.cluster),
            ):
                display.phase("reading the data", announce=True)
                with gc_paused():  # torch takes seconds to import, and the rewards load meanwhile
                    from grpo.launch import launch
                launch(settings, code, folder, past, display, interrupts, how_to_resume=advice, callbacks=callbacks)
        return RunResult(folder.path, folder.path / "model", folder.logs.metrics, folder.logs.evaluations)


def evaluate(
    config: ConfigSource,
    overrides: ConfigOverrides = (),
    *,
    rewards: Sequence[Any] | None = None,
    data: Any = None,
    eval_data: Any = None,
    out: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Evaluates `model.name` on the held-out prompts, as `grpo eval` does, and returns the metrics.

    The arguments are those of `train`. `out` is a JSONL file for each prompt's columns, pass rate and samples.
    """
    logger.disabled = False
    if data is None and eval_data is not None:
        data = []  # a config needs training data, which is then not read
    settings = load_config(config, overrides, rewards, data, eval_data)
    if not (settings.data.eval or settings.data.eval_fraction):
        raise InputError("data.eval: required for an evaluation, and not given. Set it, or data.eval_fraction.")
    with (
        Interrupts(),
        public_errors(),
        preloading(settings, with_learner=bool(settings.teacher)),
        Display() as display,
        start_user_code(settings) as code,
    ):
        display.phase("reading the data", announce=True)
        with gc_paused():
            from grpo.launch import launch_evaluation
        return launch_evaluation(settings, code, display, None if out is None else Path(out).absolute())


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    base: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Saves a checkpoint's model, or a run's newest, as a Hugging Face folder, as `grpo export` does. Returns `out`.

    An adapter is merged into its base, which `base` names if it has moved.
    """
    logger.disabled = False
    run_export(Path(checkpoint), Path(out), dtype, None if base is None else os.fspath(base), trust_remote_code)
    return Path(out).absolute()


def _check_callbacks(callbacks: Any) -> None:
    if not isinstance(callbacks, Sequence):
        raise InputError("callbacks must be a list of functions. Write callbacks=[f].")
    for callback in callbacks:
        try:
            inspect.signature(callback).bind({})
        except TypeError:
            raise InputError(
                f"callbacks: {callback!r} cannot be called as f(metrics). Give a function of one argument, the "
                "step's metrics, which returns True to end the run."
            ) from None
        except ValueError:  # a built-in that does not tell its signature
            continue
