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
from grpo.config.schema import Config
from grpo.errors import InputError, logger, public_errors
from grpo.preflight.preload import preloading
from grpo.runs.checkpoints import is_checkpoint
from grpo.runs.folder import RunFolder, read_facts
from grpo.runs.interrupts import Interrupts
from grpo.runs.outcome import best_kept
from grpo.runs.progress import Display
from grpo.runs.resume import Resume, concerns_warm_up, how_to_resume, with_saved_defaults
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
    from_checkpoint: str | os.PathLike[str] | None = None,
) -> RunResult:
    """Trains a model, as `grpo train` does.

    `config` is a YAML file, a shipped recipe's name, or a mapping with a file's content. `overrides` are texts such
    as "train.steps=50", or a mapping such as {"train.steps": 50}. `rewards` replaces the config's list, and may hold
    functions and classes themselves. So may `environment.tools` and `environment.factory`, in a mapping.

    `data` and `eval_data` replace the config's sources with a `datasets.Dataset` or a list of rows. `eval_data` may
    also map names to several of those. Each of `callbacks` is called after every step with that step's row of
    metrics.jsonl. If one returns True, the run is saved, evaluated and ended.

    `resume` goes on from the newest whole checkpoint in `output_dir`, if there is one, and `allow_changes` does so
    even with settings that alter the experiment. `from_checkpoint` starts a new run from another's checkpoint.

    Raises InputError before training starts, and RunError after. SIGINT and SIGTERM raise KeyboardInterrupt
    once a checkpoint is saved.
    """
    logger.disabled = False  # `logging.config.dictConfig` disables existing loggers, which would hide our warnings
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)
    (settings := load_config(config, overrides, rewards, data, eval_data)).check_rl()
    source = config if rewards is None else None
    return _run(settings, source, overrides, callbacks or (), resume, allow_changes, from_checkpoint)


def sft(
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
    """Does only the config's supervised warm-up, as `grpo sft` does.

    The arguments are those of `train`, except that `data` holds the worked examples.
    """
    logger.disabled = False
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)
    settings = load_config(config, overrides, rewards, data, eval_data, data_key="supervised.data")
    if not settings.supervised:
        raise InputError("supervised.data: required for `grpo sft`, and not given. Name a file of worked examples.")
    if not settings.supervised.steps:
        raise InputError("supervised.steps is 0, so `grpo sft` has nothing to do. Raise it.")
    changed = [f"train.{key}" for key in settings.train.model_dump(exclude_defaults=True) if not settings.data.train]
    if idle := [
        key for key in (*_given(overrides), *changed) if key.startswith("train.") and not concerns_warm_up(key)
    ]:
        raise InputError(
            f"{idle[0]} is for RL, and has no effect on `grpo sft`. The warm-up has supervised.steps, "
            "supervised.batch_size, supervised.learning_rate and supervised.schedule."
        )
    source = config if rewards is None else None
    return _run(settings, source, overrides, callbacks or (), resume, allow_changes, is_supervised=True)


def _given(overrides: ConfigOverrides) -> dict[str, Any]:
    return dict(dotted(overrides)) if isinstance(overrides, Mapping) else parse_overrides(overrides)


def _run(
    settings: Config,
    source: ConfigSource | None,
    overrides: ConfigOverrides,
    callbacks: Sequence[Callback],
    resume: bool,
    allow_changes: bool,
    from_checkpoint: str | os.PathLike[str] | None = None,
    is_supervised: bool = False,
) -> RunResult:
    """`source` and `overrides` are what made the settings, if a command could do that again."""
    _check_callbacks(callbacks)
    if allow_changes and not resume:
        raise InputError("--allow-changes is for a run that is resumed. Add --resume, or remove it.")
    overridden = {key.removeprefix("checkpoint.") for key in _given(overrides) if key.startswith("checkpoint.")}
    if resume and settings.output_dir and (facts := Path(settings.output_dir, "run.json")).is_file():
        earlier = set(read_facts(facts).get("checkpoint_overrides", []))
        settings, overridden = with_saved_defaults(settings, facts.parent, earlier - overridden), earlier | overridden
    elif from_checkpoint is not None:  # a default may have changed since that run began
        origin = Path(from_checkpoint).resolve()
        saved = with_saved_defaults(settings, origin.parent.parent if is_checkpoint(origin) else origin)
        settings = saved.model_copy(update={"checkpoint": settings.checkpoint})
    with Interrupts() as interrupts, public_errors(), RunFolder(settings, resume, is_supervised) as folder:
        past = Resume(folder, allow_changes)
        if from_checkpoint is not None:
            _check_origin(folder, Path(from_checkpoint))
        folder.facts |= {"checkpoint_overrides": sorted(overridden)} if overridden else {}
        if past.is_finished:
            say(f"{folder.path} has finished its {past.step} steps. To go on, raise {past.length_key}.")
        else:
            advice = partial(how_to_resume, folder, None if isinstance(overrides, Mapping) else source, list(overrides))
            with (
                preloading(settings, with_engines=settings.data.has_held_out or not is_supervised),
                Display(done=past.step) as display,
                start_user_code(settings) as code,
                joined_cluster(settings.cluster),
            ):
                display.phase("reading the data", announce=True)
                with gc_paused():  # torch takes seconds to import, and the rewards load meanwhile
                    from grpo.fork import Fork
                    from grpo.launch import launch
                past = past if from_checkpoint is None or folder.existed else Fork(folder, Path(from_checkpoint))
                launch(settings, code, folder, past, display, interrupts, how_to_resume=advice, callbacks=callbacks)
        logs, best = folder.logs, best_kept(folder, settings.checkpoint.keep_best)
        kept = folder.checkpoints.path(best.step) if best else None
        return RunResult(folder.path, folder.path / "model", logs.metrics, logs.evaluations, kept)


def _check_origin(folder: RunFolder, source: Path) -> None:
    """The same command may be repeated with --resume, and then goes on from the new run's own checkpoint."""
    origin = Path(folder.facts.get("fork", {}).get("checkpoint") or folder.path / "none")
    if folder.existed and source.resolve() not in (origin, origin.parent.parent):
        raise InputError(f"--from starts a new run, and {folder.path} holds another. Choose a new output_dir.")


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
    if not settings.data.has_held_out:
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
    best: bool = False,
) -> Path:
    """Saves a checkpoint's model, or a run's newest, as a Hugging Face folder, as `grpo export` does. Returns `out`.

    An adapter is merged into its base, which `base` names if it has moved. `best` takes a run's best checkpoint.
    """
    logger.disabled = False
    run_export(Path(checkpoint), Path(out), dtype, None if base is None else os.fspath(base), trust_remote_code, best)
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
