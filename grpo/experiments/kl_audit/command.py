"""`grpo kl-audit`: checking its arguments, running it, and showing the result."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo.cluster.runtime import joined_cluster
from grpo.errors import InputError, public_errors
from grpo.experiments.figure_files import check_figure, title_of
from grpo.experiments.kl_audit.source import MAX_BATCHES, MIN_BATCHES, find_source
from grpo.preflight.preload import preloading
from grpo.runs.interrupts import Interrupts
from grpo.runs.progress import Display
from grpo.runs.secrets import start_user_code
from grpo.runs.terminal import say
from rollout_workers.gc_pause import gc_paused


def run_audit(arguments: Sequence[str], batches: int | None, figure: Path | None, as_json: bool) -> list[Any]:
    """Returns the rows of the JSON, or else lines of text."""
    if batches is not None and not MIN_BATCHES <= batches <= MAX_BATCHES:
        raise InputError(f"--batches is {batches}, and must be from {MIN_BATCHES} to {MAX_BATCHES}.")
    overrides = [each for each in arguments if "=" in each and not os.path.exists(each)]  # a run's name may too
    with Interrupts(), public_errors(), Display() as display:
        source = find_source([Path(each) for each in arguments if each not in overrides], overrides)
        if figure := figure or (Path("kl-audit.png") if len(source.checkpoints) > 1 and not as_json else None):
            check_figure(figure, "audit")
        config = source.config
        with preloading(config), start_user_code(config) as code, joined_cluster(config.cluster):
            display.phase("reading the data", announce=True)
            with gc_paused():  # torch takes seconds to import, and the rewards load meanwhile
                from grpo.experiments.kl_audit import findings, measure, text
            audits = list(map(findings.Audit, measure.measure(source, code, display, batches)))
    if figure:
        from grpo.experiments.kl_audit.figure import draw

        draw(audits, figure, title_of("audit"))
        say(f"The picture is in {figure}")
    if not as_json:
        return [line for audit in audits for line in ["", *text.report(audit)]][1:]
    for audit in audits:
        say(text.advice(audit))
    return [row for audit in audits for row in audit.rows()]
