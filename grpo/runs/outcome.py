"""What a run has come to: its gain on the held-out prompts, and its best checkpoint."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from grpo.config.keys import is_marked
from grpo.config.teacher import TEACHER_KL
from grpo.intervals import paired
from grpo.runs.checkpoints import Checkpoints
from grpo.runs.folder import RunFolder
from grpo.runs.logs import Rows
from grpo.runs.terminal import say
from grpo.types import UNSCORED
from rewards.marks import Mark

PICKED = "It was picked on the held-out prompts, so that score flatters it. Report one from other prompts."


class Best(NamedTuple):
    step: int
    metric: str
    value: float

    def __str__(self) -> str:
        return f"{self.metric} {self.value:{'.1%' if self.metric.startswith('pass@') else '.3f'}}"


def best_of(evaluations: Rows, facts: Mapping[str, Any], metric: str | None, steps: Collection[int]) -> list[Best]:
    """The best evaluation among those steps, and the earliest of equals. By default it goes by pass@1.

    Figures from either side of a resume that altered the run cannot be compared, and nor can one that leaves samples
    out with one that does not. So each such kind has a best of its own, and the latest whole kind comes last.
    """
    alterations = [entry["step"] for entry in facts.get("resumes", []) if entry.get("altered")]
    alterations += [fork["step"] for fork in _forks(facts) if _of_the_evaluation(fork.get("changes", []))]
    wanted = metric or "pass@1"
    keys = [wanted, "reward/mean", TEACHER_KL] if wanted.startswith("pass@") else [wanted]
    kinds: dict[tuple[int, bool], list[Best]] = defaultdict(list)
    for row in (row for row in evaluations if row["step"] > 0 and row["step"] in steps):
        key = next((key for key in keys if key in row), wanted)
        if row.get(key) is not None:
            is_whole = not (row.get(UNSCORED) or row.get("unscored/fraction"))
            kinds[sum(row["step"] > at for at in alterations), is_whole].append(Best(row["step"], key, row[key]))
    return [
        max(found, key=lambda each: -each.value if each.metric == TEACHER_KL else each.value)
        for _, found in sorted(kinds.items())
    ]


def best_kept(folder: RunFolder, metric: str | None) -> Best | None:
    return next(reversed(best_of(folder.logs.evaluations, folder.facts, metric, folder.checkpoints.steps())), None)


def name_best(evaluations: Rows, facts: Mapping[str, Any], metric: str | None, kept: Checkpoints) -> Best | None:
    if not (found := best_of(evaluations, facts, metric, kept.steps())):
        return None
    best, (*_, of_all) = found[-1], best_of(evaluations, facts, metric, [row["step"] for row in evaluations])
    say(f"The best checkpoint is {kept.path(best.step)}, with {best}. {PICKED}")
    if of_all.value != best.value:
        say(f"Step {of_all.step} had {of_all}, and was not kept. checkpoint.keep_best={best.metric} keeps the best.")
    start = next((row.get(best.metric) for row in evaluations if row["step"] == 0), None)
    if start is not None and (start < best.value if best.metric == TEACHER_KL else start > best.value):
        say(f"The model at step 0 was better still, with {Best(0, best.metric, start)}.")
    return best


def conclude(folder: RunFolder, keep_best: str | None) -> None:
    """Says both at the end of a run, and records them in run.json."""
    if evaluations := folder.logs.evaluations:
        gain, best = _gain(folder), name_best(evaluations, folder.facts, keep_best, folder.checkpoints)
        folder.update(gain=gain, best=best and best._asdict())


def _gain(folder: RunFolder) -> dict[str, float] | None:
    """Returns the gain over the first evaluation. After a warm-up, RL's own is said as well."""
    logs, resumes = folder.logs, [entry for entry in folder.facts.get("resumes", []) if entry.get("altered")]
    first, last = logs.evaluations[0]["step"], logs.evaluations[-1]["step"]
    changed = [text.partition(":")[0] for entry in resumes for text in entry["changes"]]
    if keys := _of_the_evaluation(
        [*changed, *(key for fork in _forks(folder.facts) for key in fork.get("changes", []))]
    ):
        say(f"No gain is given, as {keys[0]} changed between the first evaluation and the last.")
        return None
    starts = {0: "after the warm-up", first: "before the warm-up"} if first < 0 else {0: "at the start"}
    gain = None
    for step, when in starts.items():
        before, after = logs.rates_at(step), logs.rates_at(last)
        if gain := paired(before, after) if len(before) == len(after) and step < last else None:
            say(f"Gain in pass@1 over the model {when}, on {gain.prompts:,} held-out prompts: {gain.in_points()}.")
    return gain and gain.as_difference()


def _forks(facts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A run may have been forked from one that was forked itself."""
    return [facts["fork"], *_forks(facts["fork"])] if facts.get("fork") else []


def _of_the_evaluation(keys: list[str]) -> list[str]:
    """Another seed draws other samples, but measures the same."""
    found = (key for key in keys if is_marked(key, Mark.EXPERIMENT) or key.startswith("data.eval"))
    return [key for key in found if key != "train.seed"]
