"""The `grpo` command. Results go to stdout; progress and errors go to stderr."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import grpo
from grpo.config.loading import load_config, recipe_names
from grpo.experiments.ablation.spec import spec_names
from grpo.experiments.kl_lab.command import DEFAULT_BETA, as_report, as_table, run_lab, run_lab_on_config
from grpo.runs.terminal import printable, say, with_docs_located

app = typer.Typer(
    help="Train language models with GRPO or RLOO on verifiable rewards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# An unknown flag goes on to the config's loader, which knows what to write for one of TRL's.
FLAGS_AS_OVERRIDES = {"ignore_unknown_options": True}

ConfigArgument = Annotated[
    str,
    typer.Argument(metavar="CONFIG", help=f"A YAML file, or a shipped recipe: {', '.join(recipe_names())}."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Any config key, as in algorithm.kl.term=k1-in-reward."),
]
ResumeRun = Annotated[bool, typer.Option("--resume", help="Go on from output_dir's newest checkpoint, if it has one.")]
AllowChanges = Annotated[
    bool, typer.Option("--allow-changes", help="Resume even with settings that alter the experiment.")
]


def _print_result(work: Callable[[], Any], show: Callable[[Any], Iterable[str]] | None = None) -> Any:
    """Runs a command, and turns its errors into exit statuses. Without `show`, its result is printed as JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a library may print
            result = work()
    except (grpo.InputError, grpo.RunError) as error:
        say(f"error: {with_docs_located(str(error))}", style="red")
        _say_notes(error)
        raise typer.Exit(2 if isinstance(error, grpo.InputError) else 1) from error
    except KeyboardInterrupt as interrupt:
        say("Interrupted.")
        _say_notes(interrupt)
        raise typer.Exit(130) from None
    for line in show(result) if show else _json_lines([result]):
        print(line)
    return result


def _say_notes(error: BaseException) -> None:
    for note in getattr(error, "__notes__", []):
        say(note)


def _json_lines(rows: Iterable[Any]) -> Iterable[str]:
    for line in (json.dumps(row, default=str) for row in rows):
        has_constant = "NaN" in line or "Infinity" in line  # which JSON lacks
        yield json.dumps(json.loads(line, parse_constant=lambda _: None)) if has_constant else line


def _of_run(result: grpo.RunResult) -> dict[str, Any]:
    return {
        "output_dir": str(result.output_dir),
        "model_dir": str(result.model_dir),
        "steps": len(result.metrics),
        "eval": result.evaluations[-1] if result.evaluations else None,
        "best_checkpoint": result.best_checkpoint and str(result.best_checkpoint),
    }


@app.command(context_settings=FLAGS_AS_OVERRIDES)
def train(
    config: ConfigArgument,
    overrides: Overrides = None,
    resume: ResumeRun = False,
    allow_changes: AllowChanges = False,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="CHECKPOINT", help="Go on from another run's, in a new run.")
    ] = None,
) -> None:
    """Train a model. Prints the run's folder and its last evaluation as JSON."""
    flags: dict[str, Any] = {"resume": resume, "allow_changes": allow_changes, "from_checkpoint": source}
    _print_result(lambda: _of_run(grpo.train(config, overrides or [], **flags)))


@app.command(context_settings=FLAGS_AS_OVERRIDES)
def sft(
    config: ConfigArgument, overrides: Overrides = None, resume: ResumeRun = False, allow_changes: AllowChanges = False
) -> None:
    """Train on the worked examples of supervised.data alone. Prints what `train` prints."""
    _print_result(lambda: _of_run(grpo.sft(config, overrides or [], resume=resume, allow_changes=allow_changes)))


@app.command("eval", context_settings=FLAGS_AS_OVERRIDES)
def evaluate(
    config: ConfigArgument,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="A JSONL file for each prompt's columns, pass rate and samples.")
    ] = None,
) -> None:
    """Evaluate model.name on data.eval. Prints the metrics as JSON."""
    _print_result(lambda: grpo.evaluate(config, overrides or [], out=out))


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(help="A file of `grpo eval --out`.")],
    b: Annotated[Path, typer.Argument(help="Another, of the same prompts.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print only the difference and its interval.")] = False,
) -> None:
    """Give B's pass@1 minus A's, prompt by prompt, and show some prompts that were won and lost."""
    from grpo.commands.compare import Comparison

    if as_json:
        _print_result(lambda: Comparison(a, b).interval.as_difference())
    else:
        _print_result(lambda: Comparison(a, b).lines(), iter)


@app.command(context_settings=FLAGS_AS_OVERRIDES)
def check(
    config: ConfigArgument,
    overrides: Overrides = None,
    rows: Annotated[bool, typer.Option("--rows", help="Print each training row as read, as JSON.")] = False,
    gpus: Annotated[
        str | None, typer.Option(metavar="COUNTxGIB", help="Plan for GPUs that are not here, such as 8x80.")
    ] = None,
) -> None:
    """Try the config, the data and the rewards, and estimate the memory, without loading weights."""

    def work() -> Iterable[str]:
        settings = load_config(config, overrides or [])
        from grpo.commands.check import run_check

        report, read = run_check(settings, gpus)
        if rows:
            say("\n".join(report))
        return _json_lines(read) if rows else map(printable, report)

    _print_result(work, iter)


@app.command()
def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False) -> None:
    """Try this machine, from the driver to a tiny run, without a download. Exit status 0 means that training works."""
    from grpo.commands.doctor import as_lines, run_doctor

    raise typer.Exit(0 if _print_result(run_doctor, None if as_json else as_lines)["ok"] else 1)


@app.command()
def score(
    config: ConfigArgument,
    file: Annotated[
        Path, typer.Argument(help="Rows with a `completion` beside the data's columns, or a run's samples.")
    ],
    overrides: Overrides = None,
) -> None:
    """Try the rewards on saved completions. Prints one JSON object for each row."""
    from grpo.commands.score import run_score

    _print_result(lambda: run_score(load_config(config, overrides or []), file), _json_lines)


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a run, for its newest whole checkpoint.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    base: Annotated[str | None, typer.Option(help="A LoRA adapter's base model, if that has moved.")] = None,
    trusted: Annotated[bool, typer.Option("--trust-remote-code", help="Run the base model's Python files.")] = False,
    best: Annotated[bool, typer.Option("--best", help="Take the run's best checkpoint, not its newest.")] = False,
) -> None:
    """Check a checkpoint, and save its model as a Hugging Face folder, with an adapter merged in."""
    from grpo.commands.export import run_export

    _print_result(lambda: run_export(checkpoint, out, dtype, base, trusted, best))


@app.command()
def ablate(
    spec: Annotated[str, typer.Argument(help=f"A YAML file, or a shipped ablation: {', '.join(spec_names())}.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="A key of the spec, such as seeds, or a config key for all runs."
        ),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Run only what output_dir lacks.")] = False,
    allow_changes: AllowChanges = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs, and start none.")] = False,
) -> None:
    """Train each arm with each seed, and write a report. Prints its table."""
    from grpo.experiments.ablation.command import run_ablation

    _, succeeded = _print_result(
        lambda: run_ablation(spec, overrides or [], resume, allow_changes, dry_run), lambda result: result[0]
    )
    raise typer.Exit(0 if succeeded else 1)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs or of ablations.")],
    out: Annotated[
        Path | None, typer.Option(help="The HTML file. By default report.html, here or in an ablation's folder.")
    ] = None,
) -> None:
    """Compare runs, finished or not, in one HTML file. Prints its table."""
    from grpo.experiments.report.command import run_report

    _print_result(lambda: run_report(runs, out), iter)


@app.command("kl-lab")
def kl_lab(
    overrides: Overrides = None,
    config: Annotated[
        str | None, typer.Option(help="A YAML file or a shipped recipe, to try its whole objective instead.")
    ] = None,
    language: Annotated[Path | None, typer.Option(help="A language file. By default, a built-in one.")] = None,
    beta: Annotated[
        float | None, typer.Option(help=f"The KL coefficient. By default {DEFAULT_BETA}, or the config's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and draw only if --out is given.")] = False,
    out: Annotated[Path | None, typer.Option(help="Where to draw the picture. By default, kl-lab.png.")] = None,
) -> None:
    """Show exactly where each KL term, or a config's objective, converges on a language small enough to enumerate."""

    def every_term() -> list[dict[str, Any]]:
        if overrides:
            raise grpo.InputError(f"{overrides[0]!r} needs a config. Write grpo kl-lab --config CONFIG [KEY=VALUE]...")
        figure = out or (None if as_json else Path("kl-lab.png"))
        return run_lab(language, DEFAULT_BETA if beta is None else beta, figure)

    def one_config(source: str) -> dict[str, Any]:
        if out:
            raise grpo.InputError("With --config there is no picture. Remove --out.")
        return run_lab_on_config(source, overrides or [], language, beta)

    if config is None:
        _print_result(every_term, None if as_json else lambda rows: [as_table(rows)])
    else:
        _print_result(lambda: one_config(config), None if as_json else as_report)


@app.command("kl-audit")
def kl_audit(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN... [KEY=VALUE]...",
            help="A run, for its newest checkpoint, or checkpoints of one run. Overrides of its config may follow.",
        ),
    ],
    batches: Annotated[
        int | None, typer.Option(help="How many to draw from each checkpoint. By default, what fits in 9 minutes.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and draw only if --out is given.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Where to draw the picture. By default kl-audit.png, for several checkpoints.")
    ] = None,
) -> None:
    """Measure the bias and the noise of each KL term's gradient on a run's own model."""
    from grpo.experiments.kl_audit.command import run_audit

    _print_result(lambda: run_audit(arguments, batches, out, as_json), None if as_json else iter)
