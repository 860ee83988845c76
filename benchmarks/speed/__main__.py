"""The benchmarks. Each prints a Markdown table."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.speed.curves import Curve, arrival
from benchmarks.speed.jobs import LEARNING, SHORT, STILL, TRL_MICRO_BATCH, WHOLE, Job, ask, long_work, supervised_run
from benchmarks.speed.turns import in_turns, ratio
from benchmarks.speed.watch import Goal, Run, Watched, gpu_readings, later_mean, rows_of, train
from grpo.cluster.actors import MALLOC_TUNABLES
from grpo.preflight.toolchain import has_visible_gpu

app = typer.Typer(help="Speed and memory beside TRL, on the CPU except for `gpu`. Without a command, `steps`.")
TRAINERS = ("grpo", "TRL")
MOST_AHEAD = 12  # how many steps one trainer may need in order to outlast a step of the other
AGENT = f"{Path(__file__).parents[2]}/examples/agents/calculator.py:solve"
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


def compare(
    title: str, work: tuple[str, ...], other: str, steps: int, rounds: int, micro_batch: int = TRL_MICRO_BATCH
) -> None:
    header(title, "grpo", other, f"{other} over grpo, with a 95% interval")
    with prepared(*work, f"train.steps={MOST_AHEAD * (steps + 1)}") as job:
        job.set_micro_batch(micro_batch)
        alone = {name: list[Run]() for name in ("grpo", other)}  # as two at once would share their libraries' pages
        for name in (name for number in range(rounds) for name in list(alone)[:: (-1) ** number]):
            alone[name].append(job.start(name, steps=2).run())
        if rounds:
            for key in ("time/sample", "time/learn", "length/mean"):
                compared(f"alone, {key}", *([later_mean([run], key) for run in side] for side in alone.values()))
            compared("a step alone, s", *([later_mean([run], "time/step") for run in side] for side in alone.values()))
            compared("start-up, s", *([run.start_up for run in side] for side in alone.values()))
            compared("peak memory, GiB", *([run.peak for run in side] for side in alone.values()))
        if steps:
            compare_steps(job, other, steps)


def compared(title: str, ours: list[float], theirs: list[float]) -> None:
    row(title, fmean(ours), fmean(theirs), ratio(theirs, ours) if all(ours + theirs) else "")


def compare_steps(job: Job, other: str, steps: int) -> None:
    with contextlib.ExitStack() as stack:
        trainers = [stopped(stack, job.start(name, takes_turns=True)) for name in ("grpo", other)]
        before = ask("limit", job.path, trainers[0].folder)
        run, _, *sides = in_turns(trainers[0], trainers[1], steps)
    limit = ask("limit", job.path, run.folder, before["rates"])
    if not any(step["kl/mean"] for step in run.steps):
        raise SystemExit("The weights did not move, so the reference made no pass. A real run's step takes longer.")
    for phase in PHASES:
        compared(f"{phase}, s", *([step.get(f"time/{phase}", 0.0) for step in side] for side in sides))
    rates = ([job.facts["samples"] * step["length/mean"] / step["time/step"] for step in side] for side in sides)
    compared("completion tokens a second", *rates)
    for phase in ("sample", "learn"):
        shares = (f"{limit[phase] / fmean(step[f'time/{phase}'] for step in side):.0%}" for side in sides)
        row(f"{phase}: share of its roofline of {limit[phase]:.3g} s", *shares, "")
    print("\nAt best the machine has {:.0f} GFLOP/s, and reads {:.1f} GB/s.".format(*(r / 1e9 for r in limit["rates"])))


def stopped(stack: contextlib.ExitStack, trainer: Watched) -> Watched:
    stack.callback(trainer.end)
    return trainer.until_it_stops()


@app.command()
def steps(
    overrides: Annotated[list[str] | None, typer.Argument(help="For the work, as in model.dtype=bfloat16.")] = None,
    work: Annotated[str, typer.Option(help="short, long or both.")] = "both",
    gsm8k: Annotated[str, typer.Option(help="GSM8K for the long work: a hub id or a file.")] = "openai/gsm8k",
    steps: Annotated[int, typer.Option(min=0, help="Of the other trainer, after a first that is left out.")] = 6,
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
def images(
    pictures: Annotated[Path, typer.Option(exists=True, help="The training file of `fashion`: see docs/recipes.md.")],
    rounds: Annotated[int, typer.Option(min=1, help="Pairs of runs of two steps, of which the second is timed.")] = 2,
    prompts: Annotated[int, typer.Option(min=1, help="In a step, each with 8 samples.")] = 4,
    micro_batch: Annotated[int, typer.Option(help="TRL's. 2 is faster than 8 here.")] = 2,
) -> None:
    """A step of `fashion`, on pictures that neither trainer has seen, so that nothing is in a cache."""
    work = ("fashion", f"data.train={pictures}", "data.eval=null", f"train.prompts_per_step={prompts}", WHOLE)
    # Its rate is the recipe's. With a smaller one the policy might stay the reference, whose pass we would skip.
    compare("images", work, "TRL", 0, rounds, micro_batch)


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
        work = [config, "model.dtype=bfloat16", WHOLE, f"train.steps={steps}", *(overrides or [])]
        job = Job(work, Path(folder, "job"))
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
def sft(
    steps: Annotated[int, typer.Option(min=2, help="In each run. The first is left out.")] = 4,
    rounds: Annotated[int, typer.Option(min=1, help="Pairs of runs, in alternating order.")] = 3,
    micro_batch: Annotated[int, typer.Option(help="TRL's: 4, 8 or 16.")] = 8,
) -> None:
    """A supervised step of 16 examples beside TRL's SFTTrainer, with a shared system prompt and with no shared text."""
    for work in ("shared", "apart"):
        with tempfile.TemporaryDirectory(prefix="grpo-bench-") as folder:
            ask("supervised", folder, work, steps)
            sides = {name: list[Run]() for name in TRAINERS}
            for number, name in ((each, name) for each in range(rounds) for name in TRAINERS[:: (-1) ** each]):
                sides[name].append(supervised_run(name, Path(folder), f"{name}-{number}", steps, micro_batch).run())
        header(work, *TRAINERS, "TRL over grpo, with a 95% interval")
        compared("a step, s", *([later_mean([run], "time/step") for run in side] for side in sides.values()))
        compared("start-up, s", *([run.start_up for run in side] for side in sides.values()))
        compared("peak memory, GiB", *([run.peak for run in side] for side in sides.values()))
        row("each step's loss", *(", ".join(f"{s['loss']:.5f}" for s in side[0].steps) for side in sides.values()), "")
        tokens = (round(later_mean(sides["grpo"], f"tokens/{kind}")) for kind in ("packed", "unpacked"))
        row("tokens computed, without padding", *tokens, "")


@app.command()
def agent(
    mawps: Annotated[Path, typer.Option(exists=True, help="The data of `calculator`: see docs/recipes.md.")],
    steps: Annotated[int, typer.Option(min=2, help="Of the agent's run, after a first that is left out.")] = 5,
) -> None:
    """The recipe `calculator` with the built-in loop, and as an agent behind the endpoint."""
    data = [f"data.train={mawps}", "data.eval_fraction=null"]
    work = ["calculator", *data, STILL, WHOLE, f"train.steps={MOST_AHEAD * steps}"]
    as_agent = ["environment.tools=null", f"environment.agent={AGENT}", "environment.max_observation_tokens=128"]
    with tempfile.TemporaryDirectory(prefix="grpo-bench-") as folder, contextlib.ExitStack() as stack:
        runs = (train([*work, *more], Path(folder, name), True) for name, more in (("own", []), ("agent", as_agent)))
        own, other = (stopped(stack, run) for run in runs)
        _, _, *sides = in_turns(own, other, steps)
    header("calculator", "built in", "agent", "the agent over the built-in loop, with a 95% interval")
    for key in ("time/sample", "time/step", "tokens/packed", "length/mean", "turns/mean"):
        compared(key, *([step[key] for step in side] for side in sides))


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
                row(trainer, seed, goal.is_reached(run.folder), round(run.seconds), curve_of(run))
                goal = Goal(accuracy, patience * run.seconds)


def curve_of(run: Run) -> str:
    return ", ".join(f"{each['step']}: {each['pass@1']:.1%}" for each in rows_of(run.folder / "eval.jsonl"))


@app.command()
def curves(
    mawps: Annotated[Path, typer.Option(exists=True, help="The data of `word-problems`: see docs/recipes.md.")],
    against: Annotated[Path, typer.Option(exists=True, help="The folder of another checkout of this project.")],
    accuracy: Annotated[list[float] | None, typer.Option(help="By default, 0.35 and 0.38.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Whole runs of `word-problems` here and in another checkout, and their times to a held-out accuracy."""
    header("checkout", "seed", "a step, s", "the whole run, s", "accuracies")
    sides = {name: list[Curve]() for name in ("grpo", str(against))}
    for seed in range(seeds):
        with prepared("word-problems", f"data.train={mawps}", "eval.every=5", f"train.seed={seed}") as job:
            for name in list(sides)[:: (-1) ** seed]:
                run = job.start(name).run()
                row(name, seed, later_mean([run], "time/step"), round(run.seconds), curve_of(run))
                sides[name].append(Curve.read(run.folder))
    header("the mean curve reaches", "here, at step", "after seconds", "there, at step", "after seconds")
    for mark in accuracy or (0.35, 0.38):
        row(mark, *(value for side in sides.values() for value in arrival(side, mark)))


@app.command()
def noise(
    work: Annotated[list[str] | None, typer.Argument(help="A config and overrides. By default the quickstart.")] = None,
    saving: Annotated[list[str] | None, typer.Option(help="A setting of `algorithm`. By default, thinning.")] = None,
    steps: Annotated[int, typer.Option(min=2, help="The first is left out.")] = 13,
) -> None:
    """What a saving does to a step's time and to its gradient's mean square, which is nearly all noise."""
    with prepared(*(work or LEARNING)) as job:
        run = job.start("grpo", WHOLE, steps=steps).run()
        savings = saving or ["algorithm.thinning=true"]
        found = ask("noise", run.folder, steps, *savings, environment={"GLIBC_TUNABLES": MALLOC_TUNABLES})
    header("saving", "a step, s", "times the time", "times the noise", "signal to noise for a second")
    for name, (seconds, square) in found.items():
        longer, noisier = seconds / found["none"][0], square / found["none"][1]
        row(name, seconds, longer, noisier, 1 / (longer * noisier))


@app.command()
def switches(
    work: Annotated[list[str] | None, typer.Argument(help="A config and overrides. By default the short work.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="One to switch off, or several joined by +.")] = None,
    pairs: Annotated[int, typer.Option(min=2, help="The passes over a batch without it.")] = 6,
) -> None:
    """What each optimisation gives, against its absence."""
    with prepared(*(work or SHORT), "train.steps=1") as job:
        run = job.start("grpo").run().folder
        header("phase", "without", "seconds with it", "without", "times as long", "peak GiB with it", "without")
        for phase, known in SWITCHES.items():
            for names in (each.split("+") for each in only or known if set(each.split("+")) <= set(known)):
                with contextlib.ExitStack() as stack:
                    whole, without = (stopped(stack, job.repeating(phase, run, off)) for off in ([], names))
                    _, _, *sides = in_turns(whole, without, pairs)
                on, off = ([step["time/step"] for step in side] for side in sides)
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
