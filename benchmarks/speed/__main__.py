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
from benchmarks.speed.watch import Goal, Run, gpu_readings, later_mean, rows_of
from grpo.cluster.actors import MALLOC_TUNABLES
from grpo.preflight.toolchain import has_visible_gpu

app = typer.Typer(help="Speed and memory beside TRL, on the CPU except for `gpu`. Without a command, `steps`.")
TRAINERS = ("grpo", "TRL")
PHASES = ("step", "sample", "reward", "learn", "sync")
# A phase, and what is switched off in it. Each phase's first row has everything on.
SWITCHES = {
    "learn k3-as-loss": [
        *("nothing", "prefix tree", "long passes", "the faster library", "tiled head"),
        *("fused layers", "sparse attention", "allocator"),
    ],
    "learn none": ["nothing", "skipping equal groups"],
    "sample": ["nothing", "small cache blocks", "distinct prefixes", "fused norms"],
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


def later_spans(runs: list[Run], name: str) -> float:
    """The mean seconds of that span after each run's first step."""
    seconds = []
    for run in runs:
        events = json.loads((run.folder / "timeline.json").read_bytes())["traceEvents"]
        second = next(event["ts"] for event in events if event["name"] == "step 2")
        # The learner's span is "step", and the driver's are "step 1", "step 2" and so on.
        named = [e for e in events if (e["name"] == name if name == "step" else e["name"].startswith(name))]
        seconds += [e["dur"] / 1e6 for e in named if e.get("ts", 0) >= second]
    return sum(seconds) / sum(len(run.steps) - 1 for run in runs)


def compare(title: str, work: tuple[str, ...], steps: int, rounds: int) -> None:
    with prepared(*work, f"train.steps={steps}") as job:
        runs, limits = {trainer: list[Run]() for trainer in TRAINERS}, []
        for trainer in (name for number in range(rounds) for name in TRAINERS[:: (-1) ** number]):
            runs[trainer].append(job.run(trainer))
            if trainer == "grpo":
                limits.append(ask("limit", job.path, runs[trainer][-1].folder))
        names = ("step ", "generate", "step", "reference", "forward", "backward", "optimiser")
        spans = {name: later_spans(runs["grpo"], name) for name in names}
        samples = json.loads(job.path.read_bytes())["samples"]
    if spans["reference"] < spans["forward"] / 2:
        raise SystemExit("The weights did not move, so the reference made no pass. A real run's step takes longer.")
    sides = list(runs.values())
    seconds = [spans["step "], later_mean(runs["TRL"], "time/step")]  # ours with its logging
    header(title, *TRAINERS)
    row("step, s", *seconds)
    row("each step, s", *(" ".join(f"{s['time/step']:.1f}" for run in side for s in run.steps[1:]) for side in sides))
    for phase in PHASES[1:]:
        row(f"{phase}, s", *(later_mean(side, f"time/{phase}") for side in sides))
    tokens = [samples * later_mean(side, "length/mean") for side in sides]
    row("completion tokens a second", *(count / taken for count, taken in zip(tokens, seconds, strict=True)))
    row("peak memory, GiB", *(max(run.peak for run in side) for side in sides))
    row("start-up, s", *(fmean(run.start_up for run in side) for side in sides))
    machine = [max(limit[name] for limit in limits) / 1e9 for name in ("flops", "bandwidth")]
    for phase in ("sample", "learn"):
        least = min(limit[phase] for limit in limits)
        shares = (f"{least / later_mean(side, f'time/{phase}'):.0%}" for side in sides)
        row(f"{phase}: share of its roofline of {least:.3g} s", *shares)
    print("\nThe machine multiplies at {:.0f} GFLOP/s, and reads {:.1f} GB/s.".format(*machine))
    outside = 1 - (spans["generate"] + spans["step"]) / spans["step "]
    print(
        f"A step is {seconds[1] / seconds[0]:.2f} times as fast. {outside:.1%} is outside the engine and the learner."
    )
    print("The learner's seconds:", ", ".join(f"{name} {spans[name]:.2f}" for name in names[3:]))


@app.command()
def steps(
    work: Annotated[str, typer.Option(help="short, long or both.")] = "both",
    gsm8k: Annotated[str, typer.Option(help="GSM8K for the long work: a hub id or a file.")] = "openai/gsm8k",
    steps: Annotated[int, typer.Option(min=2, help="In each run. The first is left out.")] = 4,
    rounds: Annotated[int, typer.Option(min=1, help="Runs of each trainer, in alternating order.")] = 2,
    dtype: Annotated[str, typer.Option(help="Of both trainers' products: float32 or bfloat16.")] = "float32",
) -> None:
    """A step of each trainer, on the same work."""
    works = {"short": SHORT, "long": long_work(gsm8k)}
    if work not in (*works, "both"):
        raise typer.BadParameter("Choose short, long or both.", param_hint="--work")
    for title in works if work == "both" else [work]:
        compare(title, (*works[title], f"model.dtype={dtype}"), steps, rounds)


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
        run = job.run(trainer)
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
                run = job.run(trainer)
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
                run = job.run(trainer, goal=goal)
                curve = ", ".join(
                    f"{each['step']}: {each['pass@1']:.1%}" for each in rows_of(run.folder / "eval.jsonl")
                )
                row(trainer, seed, goal.is_reached(run.folder), round(run.seconds), curve)
                goal = Goal(accuracy, patience * run.seconds)


@app.command()
def switches() -> None:
    """What each optimisation gives on the short work, by switching it off. The best of three passes over a batch."""
    with prepared(*SHORT, "train.steps=1") as job:
        run = job.run("grpo").folder
        header("phase", "without", "seconds", "times as long")
        for phase, names in SWITCHES.items():
            seconds = []
            for name in names:
                environment = {"GLIBC_TUNABLES": "" if name == "allocator" else MALLOC_TUNABLES}
                seconds.append(ask("without", phase, name, job.path, run, environment=environment))
                row(phase, name, seconds[-1], seconds[-1] / seconds[0])


@app.command()
def growth() -> None:
    """Ten times the prompts, and ten times the completion length."""
    header("prompts", "step, s", "the learner's peak, GiB")
    with prepared(*SHORT) as job:
        for prompts, count in ((8, 4), (80, 2)):
            run = job.run("grpo", f"train.prompts_per_step={prompts}", f"train.steps={count}")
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
