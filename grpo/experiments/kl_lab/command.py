"""`grpo kl-lab`: checking its arguments, running it, and showing the result."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.progress import track

from grpo.config.loading import load_config, read_settings
from grpo.errors import InputError
from grpo.experiments.figure_files import check_figure, title_of
from grpo.runs.terminal import console, printable, say

if TYPE_CHECKING:  # torch is imported only once the arguments have been accepted
    from grpo.experiments.kl_lab.convergence import Language

DEFAULT_BETA = 0.5
# The language takes the place of these sections, so a config for the lab may leave them out.
UNUSED = {"model": {"name": "unused"}, "data": {"train": "unused"}, "rewards": ["exact_match"]}


def run_lab(language_file: Path | None, beta: float, figure: Path | None) -> list[dict[str, Any]]:
    if not 0 < beta < math.inf:
        raise InputError(f"--beta is {beta}, and must be above 0.")
    if figure:
        check_figure(figure, "lab")
    from grpo.experiments.kl_lab.convergence import arms, converge

    language = _language(language_file)
    todo = track(arms(beta), "converging", console=console, transient=True, disable=not console.is_interactive)
    outcomes = [converge(language, kl) for kl in todo]
    if figure:
        from grpo.experiments.kl_lab.figure import draw

        draw(language, outcomes, beta, figure, title_of("lab"))
        say(f"The picture is in {figure}")
    return [outcome.row() for outcome in outcomes]


def run_lab_on_config(
    source: str, overrides: Sequence[str], language_file: Path | None, beta: float | None
) -> dict[str, Any]:
    settings = UNUSED | read_settings(source)
    config = load_config(settings, overrides)
    if beta is not None:  # the lab takes the last β of a schedule
        key = "beta" if config.algorithm.kl.final_beta is None else "final_beta"
        config = load_config(settings, [*overrides, f"algorithm.kl.{key}={beta}"])
    if config.teacher:
        raise InputError("The lab cannot model distillation, as its language has no teacher. Set teacher=null.")
    from grpo.experiments.kl_lab.for_config import study

    return study(config, _language(language_file)) | {"language": language_file and str(language_file)}


def _language(file: Path | None) -> "Language":
    import torch

    from grpo.experiments.kl_lab.convergence import Language

    torch.set_num_threads(1)  # on tensors this small, threads only get in each other's way
    return Language.read(file) if file else Language.built_in()


def as_table(rows: list[dict[str, Any]]) -> str:
    lines = [f"{'term':<15}{'level':<10}{'weighted':<10}{'reward':>6}{'KL to reference':>17}{'KL to optimum':>15}"]
    for row in rows:
        names = f"{row['term']:<15}{row['level'] or '':<10}{'yes' if row['importance_weighted'] else '':<10}"
        lines.append(f"{names}{row['reward']:6.3f}{row['kl_to_reference']:17.3f}{row['kl_to_optimum']:15.3f}")
    return "\n".join(lines)


def as_report(result: dict[str, Any]) -> Iterator[str]:
    size, nearest, converged = result["group_size"], result["nearest_optimum"], result["converged"]
    yield printable(f"Objective: {result['objective']}")
    yield printable(f"Language: {result['language'] or 'the built-in one. For another, give --language FILE.'}")
    if result["exact"]:
        yield f"The expected update is exact, over every group of {size}."
    else:
        yield f"The expected update for groups of {size} is not exact: {result['inexact_because']}."
    policies = {
        "the reference": result["reference"],
        f"π* at beta {result['beta']:g}": result["optimum"],
        "this objective": result,
        "  from a uniform start": None if converged and result["exact"] else result["from_uniform"],
    }
    yield f"\n{'':<24}{'reward':>6}{'KL to reference':>17}{'KL to π*':>10}"
    for name, row in policies.items():
        if row:
            distance = "" if row["kl_to_optimum"] is None else f"{row['kl_to_optimum']:10.3f}"
            yield f"{name:<24}{row['reward']:6.3f}{row['kl_to_reference']:17.3f}{distance}"
    yield ""
    if not converged:
        yield (
            f"It did not converge: the two starts end {result['from_uniform']['distance']:.3f} apart in total "
            "variation, so the figures are only where the search stopped. Without a KL term there is seldom one end. "
            "With a very small beta, the search may be too short to find it."
        )
        return
    if not result["exact"]:
        yield f"Sampling noise adds about {result['noise']:.3f} to each KL."
    if result["kl_to_optimum"] is not None and result["kl_to_optimum"] < 5e-4 + 2 * result["noise"]:
        yield "It converges to π*." if result["exact"] else "It converges to π*, within that noise."
    else:
        yield f"It converges. The nearest π* of any beta is at beta {nearest['beta']:g}, {nearest['kl']:.3f} away."
