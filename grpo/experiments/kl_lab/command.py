"""`grpo kl-lab`: checking its arguments, running it, and showing the result."""

import math
from pathlib import Path
from typing import Any

from rich.progress import track

from grpo.errors import InputError
from grpo.runs.terminal import console, say

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def run_lab(language_file: Path | None, beta: float, figure: Path | None) -> list[dict[str, Any]]:
    if not 0 < beta < math.inf:
        raise InputError(f"--beta is {beta}, and must be above 0.")
    if figure and (figure.suffix.lower() not in FIGURE_SUFFIXES or not figure.parent.is_dir() or figure.is_dir()):
        raise InputError(f"--out must name a {' or '.join(FIGURE_SUFFIXES)} file in a folder that exists: {figure}")
    import torch

    from grpo.experiments.kl_lab.convergence import Language, arms, converge

    torch.set_num_threads(1)  # on tensors this small, threads only get in each other's way
    language = Language.read(language_file) if language_file else Language.built_in()
    todo = track(arms(beta), "converging", console=console, transient=True, disable=not console.is_interactive)
    outcomes = [converge(language, kl) for kl in todo]
    if figure:
        from grpo.experiments.kl_lab.figure import draw

        draw(language, outcomes, beta, figure)
        say(f"The picture is in {figure}")
    return [outcome.row() for outcome in outcomes]


def as_table(rows: list[dict[str, Any]]) -> str:
    lines = [f"{'term':<15}{'level':<10}{'weighted':<10}{'reward':>6}{'KL to reference':>17}{'KL to optimum':>15}"]
    for row in rows:
        names = f"{row['term']:<15}{row['level'] or '':<10}{'yes' if row['importance_weighted'] else '':<10}"
        lines.append(f"{names}{row['reward']:6.3f}{row['kl_to_reference']:17.3f}{row['kl_to_optimum']:15.3f}")
    return "\n".join(lines)
