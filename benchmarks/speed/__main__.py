"""The benchmarks. Each prints a Markdown table."""

import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.speed.jobs import LEARNING, SHORT, Job, ask, long_work
from benchmarks.speed.turns import in_turns, ratio, serving
from benchmarks.speed.watch import Goal, Run, gpu_readings, later_mean, rows_of
from grpo.cluster.actors import MALLOC_TUNABLES
from grpo.preflight.toolchain import has_visible_gpu

app = typer.Typer(help="Speed and memory beside TRL, on the CPU except for `gpu`. Without a command, `steps`.")
TRAINERS = ("grpo", "TRL")
PHASES = ("step", "sample", "reward", "learn", "sync")
# A phase, and what is switched off in it.
SWITCHES = {
    "learn k3-as-loss": [
        *("prefix tree", "shared prefix", "long passes", "the faster library", "tiled head"),
        *("fused layers", "sparse attention", "allocator"),
    ],
    "learn none": ["skipping equal groups"],
    "sample": ["small cache blocks", "distinct prefixes", "allocator"],
}


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


@contextlib.contextmanager
def prepared(*work: str) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="grpo-bench-") as folder:
        yield Job(work, Path(folder, "job"))


def later_spans(run: Run, name: str) -> float:
    """The mean seconds of that span after the first step."""
    events = json.loads((run.folder / "timeline.json").read_bytes())["traceEvents"]
    second = next(event["ts"] for event in events if event["name"] == "step 2")
    # The learner's span is "step", and the driver's are "step 1", "step 2" and so on.
    named = [e for e in events if (e["name"] == name if name == "step" else e["name"].startswith(name))]
    return sum(e["dur"] / 1e6 for e in named if e.get("ts", 0) >= second) / (len(run.steps) - 1)


def compare(title: str, work: tuple[str, ...], other: str, steps: int, rounds: int) -> None:
    header(title, "grpo", other, f"{other} over grpo, with a 95% interval")
    with prepared(*work, f"train.steps={max(steps + 1, 2)}") as job:
        if rounds:  # Each trainer runs alone, as they would share the pages of their libraries.
            runs = in_turns(lambda: job.start("grpo", steps=2).run(), lambda: job.start(other, steps=2).run(), rounds)
            compared("start-up, s", *([run.start_up for run in side] for side in runs))
            compared("peak memory, GiB", *([run.peak for run in side] for side in runs))
        if steps:
            compare_steps(job, other, steps)


def compared(title: str, ours: list[float], theirs: list[float]) -> None:
    row(title, fmean(ours), fmean(theirs), ratio(theirs, ours) if all(ours + theirs) else "")


def compare_steps(job: Job, other: str, steps: int) -> None:
    """Both trainers stay loaded, and take steps in turn. The machine's rates are measured after each of ours."""
    with contextlib.ExitStack() as stack:
        trainers, sides = [], list[Run]()
        for name in ("grpo", other):
            trainers.append(job.start(name, takes_turns=True))
            stack.callback(lambda trainer: sides.insert(0, trainer.end()), trainers[-1])
            trainers[-1].take_turn()
        measure = stack.enter_context(serving("limit", job.path, trainers[0].folder))
        limit: dict[str, float] = {}

        def our_turn() -> None:
            trainers[0].take_turn()
            limit.update(measure())

        in_turns(our_turn, trainers[1].take_turn, steps)
    names = ("step ", "advance", "step", "reference", "forward", "backward", "optimiser")
    spans = {name: later_spans(sides[0], name) for name in names}
    if spans["reference"] < spans["forward"] / 2:
        raise SystemExit("The weights did not move, so the reference made no pass. A real run's step takes longer.")
    for phase in PHASES:
        compared(f"{phase}, s", *([step.get(f"time/{phase}", 0.0) for step in run.steps[1:]] for run in sides))
    rates = ([job.facts["samples"] * s["length/mean"] / s["time/step"] for s in run.steps[1:]] for run in sides)
    compared("completion tokens a second", *rates)
    for phase in ("sample", "learn"):
        shares = (f"{limit[phase] / later_mean([run], f'time/{phase}'):.0%}" for run in sides)
        row(f"{phase}: share of its roofline of {limit[phase]:.3g} s", *shares, "")
    print(
        f"\nAt best the machine has {limit['flops'] / 1e9:.0f} GFLOP/s, and reads {limit['bandwidth'] / 1e9:.1f} GB/s."
    )
    outside = 1 - (spans["advance"] + spans["step"]) / spans["step "]
    print(
        f"With its logging our step takes {spans['step ']:.3g} s. {outside:.1%} is outside the engine and the learner."
    )
    print("The learner's seconds:", ", ".join(f"{name} {spans[name]:.2f}" for name in names[3:]))


@app.command()
def steps(
    overrides: Annotated[list[str] | None, typer.Argument(help="For the work, as in model.dtype=bfloat16.")] = None,
    work: Annotated[str, typer.Option(help="short, long or both.")] = "both",
    gsm8k: Annotated[str, typer.Option(help="GSM8K for the long work: a hub id or a file.")] = "openai/gsm8k",
    steps: Annotated[int, typer.Option(min=0, help="Pairs of steps, after a first that is left out.")] = 6,
    rounds: Annotated[int, typer.Option(min=0, help="Pairs of runs of two steps, for start-up and memory.")] = 2,
    dtype: Annotated[str, typer.Option(help="Of both trainers' products: float32 or bfloat16.")] = "float32",
    against: Annotated[str, typer.Option(help="TRL, or the folder of another checkout of this project.")] = "TRL",
) -> None:
    """A step of each trainer, on the same work."""
    works = {"short": SHORT, "long": long_work(gsm8k)}
    if work not in (*works, "both"):
        raise typer.BadParameter("Choose short, long or both.", param_hint="--work")
    if against != "TRL" and not Path(against, "grpo", "trainer.py").is_file():
        raise typer.BadParameter(f"{against} is neither TRL nor a checkout of this project.", param_hint="--against")
    for title in works if work == "both" else [work]:
        compare(title, (*works[title], f"model.dtype={dtype}", *(overrides or [])), against, steps, rounds)


@app.command()
def gpu(
    overrides: Annotated[list[str] | None, typer.Argument(help="For this trainer, as in learner.compile=true.")] = None,
    steps: Annotated[int, typer.Option(min=2, help="In each run. The first is left out.")] = 4,
    micro_batch: Annotated[list[int] | None, typer.Option(help="TRL's. By default, 8, 16 and 4 are tried.")] = None,
    tiny: Annotated[bool, typer.Option("--tiny", help="A tiny model and short samples, to rehearse on a CPU.")] = False,
) -> None:
    """A whole step on one GPU: a random model in Qwen3-0.6B's shape, bfloat16, 16 × 8 samples of up to 1,024 tokens."""
    if not (tiny or has_visible_gpu()):
        raise typer.BadParameter("This machine has no GPU. Add --tiny to rehearse on its CPU.")
    # TRL refuses to see several. In this order, the numbers are nvidia-smi's too.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=first, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    with tempfile.TemporaryDirectory(prefix="grpo-bench-") as folder:
        config = ask("gpu", folder, *["tiny"] * tiny)
        job = Job([config, "model.dtype=bfloat16", f"train.steps={steps}", *(overrides or [])], Path(folder, "job"))
        print(f"On {job.facts['hardware']}")
        header("trainer", *(f"{phase}, s" for phase in PHASES), "tokens a sample", "peak GiB", "start-up, s")
        ours, theirs = whole_steps(job, "grpo", "grpo"), []
        for size in micro_batch or (8, 16, 4):
            job.set_micro_batch(size)
            try:
                theirs.append(whole_steps(job, "TRL", f"TRL, micro-batches of {size}"))
            except SystemExit as failure:  # which is likely a lack of memory
                print(f"With micro-batches of {size}, {failure}", file=sys.stderr)
    if not theirs:
        raise SystemExit("No run of TRL has ended.")
    print(f"\nA step is {min(theirs) / ours:.2f} times as fast as TRL's fastest, whose sampling includes its sync.")
    print(f"The estimate of this trainer's peak is {job.facts['estimate']:.3g} GiB.")


def whole_steps(job: Job, trainer: str, title: str) -> float:
    """Prints a run's row, and returns a step's seconds. The peak is the GPU's, if there is one."""
    with gpu_readings() as readings:
        run = job.start(trainer).run()
    seconds = [later_mean([run], f"time/{phase}") for phase in PHASES]
    row(title, *seconds, round(later_mean([run], "length/mean")), max(readings, default=run.peak), round(run.start_up))
    return seconds[0]


@app.command()
def learning(seeds: Annotated[int, typer.Option(min=1)] = 2) -> None:
    """The quickstart's twenty steps with each trainer, from the command to the saved model."""
    header("trainer", "seed", "seconds", "peak GiB", "mean reward", "of the last five steps")
    for seed in range(seeds):
        with prepared(*LEARNING, f"train.seed={seed}") as job:
            for trainer in TRAINERS[:: (-1) ** seed]:
                run = job.start(trainer).run()
                rewards = [step["reward/mean"] for step in run.steps]
                row(trainer, seed, round(run.seconds), run.peak, fmean(rewards), fmean(rewards[-5:]))


@app.command()
def result(
    mawps: Annotated[Path, typer.Option(exists=True, help="The data of `word-problems`: see docs/recipes.md.")],
    accuracy: Annotated[float, typer.Option(min=0.01, max=1)] = 0.35,
    every: Annotated[int, typer.Option(min=1, help="The steps between evaluations.")] = 5,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="It may be repeated. By default, 0 and 1.")] = None,
    patience: Annotated[float, typer.Option(min=1, help="TRL is ended after this many times as long.")] = math.inf,
) -> None:
    """The time from the command to a held-out accuracy on `word-problems`, with the evaluations."""
    header("trainer", "seed", "reached", "seconds", "the accuracy at each step that was evaluated")
    for seed in seeds or (0, 1):
        with prepared("word-problems", f"data.train={mawps}", f"eval.every={every}", f"train.seed={seed}") as job:
            goal = Goal(accuracy)
            for trainer in TRAINERS:
                run = job.start(trainer).run(goal)
                curve = ", ".join(
                    f"{each['step']}: {each['pass@1']:.1%}" for each in rows_of(run.folder / "eval.jsonl")
                )
                row(trainer, seed, goal.is_reached(run.folder), round(run.seconds), curve)
                goal = Goal(accuracy, patience * run.seconds)


@app.command()
def switches(
    work: Annotated[list[str] | None, typer.Argument(help="A config and overrides. By default the short work.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="One to switch off, or several joined by +.")] = None,
    pairs: Annotated[int, typer.Option(min=2, help="Of passes over a batch, with it and without it.")] = 6,
) -> None:
    """What each optimisation gives, against its absence."""
    with prepared(*(work or SHORT), "train.steps=1") as job:
        run = job.start("grpo").run().folder
        header("phase", "without", "seconds with it", "without", "times as long", "peak GiB with it", "without")
        for phase, known in SWITCHES.items():
            if not (chosen := [each for each in only or known if set(each.split("+")) <= set(known)]):
                continue
            with serving("without", phase, job.path, run, environment={"GLIBC_TUNABLES": MALLOC_TUNABLES}) as whole:
                whole()
                for names in (each.split("+") for each in chosen):
                    environment = {"GLIBC_TUNABLES": "" if "allocator" in names else MALLOC_TUNABLES}
                    with serving("without", phase, job.path, run, *names, environment=environment) as without:
                        without()
                        sides = in_turns(whole, without, pairs)
                    on, off = ([each["seconds"] for each in side] for side in sides)
                    row(phase, "+".join(names), fmean(on), fmean(off), ratio(off, on), *(s[-1]["peak"] for s in sides))


@app.command()
def growth() -> None:
    """Ten times the prompts, and ten times the completion length."""
    header("prompts", "step, s", "the learner's peak, GiB")
    with prepared(*SHORT) as job:
        for prompts, count in ((8, 4), (80, 2)):
            run = job.start("grpo", f"train.prompts_per_step={prompts}", steps=count).run()
            row(prompts, later_mean([run], "time/step"), run.peak_of("learner"))
    header("completion length", "MiB that a step adds")
    for length in (100, 1000):  # without glibc's own store of freed memory
        row(length, ask("lengths", length, environment={"MALLOC_MMAP_THRESHOLD_": "65536"}))


@app.callback(invoke_without_command=True)
def default(context: typer.Context) -> None:
    if context.invoked_subcommand != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not context.invoked_subcommand:
        steps()


app(prog_name="bin/bench")
