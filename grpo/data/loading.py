"""MERGED: A config's usable prompts: read, checked against the rewards, encoded, and within the length limit.

Keeping evaluation apart from training.
"""

import hashlib
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice, zip_longest

from grpo.config.data import DataSettings, Source
from grpo.data.columns import keep_rows
from grpo.data.problems import Problem, read_problems, texts
from grpo.data.prompts import Prompt, PromptEncoder
from grpo.data.sources import read_source
from grpo.errors import InputError
from rewards.scorer import Scorer
from rollout_workers.collector import collector_paused

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def fingerprint(problem: Problem, by: str) -> bytes:
    """Of what the user asks, whatever its case, spacing and system message, or `by` its numbers in any order."""
    content = problem.content
    asked = [m for m in content if m["role"] != "system"] if isinstance(content, list) else content
    text = " ".join(" ".join(texts(asked)).casefold().split())
    if by == "numbers" and (numbers := _NUMBER.findall(text)):
        text = repr(sorted(float(number.replace(",", "")) for number in numbers))
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def choose_held_out(problems: Sequence[Problem], fraction: float, by: str) -> set[bytes]:
    """Goes by the prompt alone, so neither the seed, nor the rows' order, nor a duplicate moves one across."""
    distinct = sorted({fingerprint(problem, by) for problem in problems})
    if len(distinct) < 2:
        raise InputError(f"data.eval_fraction: {problems[0].layout.name} has one prompt, so none can be held out.")
    return set(distinct[: min(max(round(len(distinct) * fraction), 1), len(distinct) - 1)])


def overlap(training: Iterable[Problem], held_out: Sequence[Problem], by: str) -> list[Problem]:
    seen = {fingerprint(p, by) for p in held_out}.intersection(fingerprint(p, by) for p in training)
    return [problem for problem in held_out if fingerprint(problem, by) in seen]


LONGEST_TOKEN = 200  # characters; a text of more than this for each allowed token is not even tokenized


@dataclass
class PromptSet:
    """What one source gives to training, or to evaluation."""

    source: Source
    problems: list[Problem]  # all that were read, and that `keep` has left
    prompts: list[Prompt] = field(default_factory=list)  # those that are used
    dropped: dict[Problem, str] = field(default_factory=dict)
    left_out: int = 0  # by `keep`


@collector_paused()
def read_prompt_sets(data: DataSettings, scorer: Scorer, training: bool) -> tuple[list[PromptSet], list[PromptSet]]:
    """For training and for evaluation, as yet without prompts."""

    def read(source: Source, held_out: bool) -> PromptSet:
        tables = read_source(source, data, held_out)
        rows = sum(len(table.rows) for table in tables)
        if source.keep:
            kept = (keep_rows(table, source.keep) for table in tables)
            if not (tables := [table for table in kept if table.rows]):
                raise InputError(
                    f"data.keep: no row of {source.path} meets {source.keep}. Change it, or set it to null."
                )
        problems = [problem for table in tables for problem in read_problems(table, source, scorer)]
        return PromptSet(source, problems, left_out=rows - len(problems))

    train = [read(source, False) for source in data.sources(False)] if training or data.eval_fraction else []
    held_out = [read(source, True) for source in data.sources(True)]
    by = data.hold_out_by
    if data.eval_fraction:
        chosen = set().union(*(choose_held_out(share.problems, data.eval_fraction, by) for share in train))
        for share in train:
            held_out.append(PromptSet(share.source, [p for p in share.problems if fingerprint(p, by) in chosen]))
            share.problems = [p for p in share.problems if fingerprint(p, by) not in chosen]
    elif train and held_out:
        evaluated = [problem for share in held_out for problem in share.problems]
        if leaked := overlap((problem for share in train for problem in share.problems), evaluated, by):
            logger.warning(
                f"{len(leaked):,} of {len(evaluated):,} evaluation prompts also occur in training, which flatters the "
                f"evaluation: {_named(leaked)}. Remove them from one, or use data.eval_fraction."
            )
    return train if training else [], held_out


def keep_first(shares: list[PromptSet], count: int | None) -> list[PromptSet]:
    """`count` problems in all, taken from the sources in turn."""
    in_turn = filter(None, chain.from_iterable(zip_longest(*(share.problems for share in shares))))
    kept = set(islice(in_turn, count))
    cut = (replace(share, problems=[problem for problem in share.problems if problem in kept]) for share in shares)
    return [share for share in cut if share.problems]


def prepare(share: PromptSet, encoder: PromptEncoder, scorer: Scorer, max_tokens: int | None) -> None:
    """Fills in the share's prompts, and what is dropped."""

    def drop(problems: Sequence[Problem], fault: str, fix: str) -> None:
        share.dropped |= dict.fromkeys(problems, fault)
        if len(share.dropped) == len(share.problems):
            which = "Every row" if len(problems) == len(share.problems) else "Every remaining row"
            raise InputError(f"{which} of {share.source.path} has {fault}. {fix}")
        if problems:
            logger.warning(
                f"Dropped {len(problems):,} of {len(share.problems):,} rows, for {fault}: {_named(problems)}. {fix}"
            )

    if not share.problems:
        raise InputError(f"data.eval_fraction leaves no row of {share.source.path} for training. Lower it.")
    golds = scorer.unreadable(share.problems[0].layout.rewards, [(p.answer, p.cells) for p in share.problems])
    for name in dict.fromkeys(golds.values()):
        fix = "Check data.answer_field." if name == "answer" else "docs/rewards.md says what it must hold."
        fix = f"{scorer.gold_advice(share.problems[0].layout.rewards)} {fix}".lstrip()
        fault = "a missing or unreadable answer" if name == "answer" else f"a missing or unreadable `{name}`"
        drop([share.problems[i] for i, gold in golds.items() if gold == name], fault, fix)

    limit = max_tokens or float("inf")
    usable = [problem for problem in share.problems if problem not in share.dropped]
    plausible = [problem for problem in usable if sum(map(len, texts(problem.content))) <= LONGEST_TOKEN * limit]
    for note in encoder.unused_variables(usable) + encoder.unused_tools(plausible):
        logger.warning(note)
    share.prompts = [prompt for prompt in encoder.encode(plausible) if len(prompt.token_ids) <= limit]
    fitting = {prompt.problem for prompt in share.prompts}
    drop(
        [problem for problem in usable if problem not in fitting],
        f"a prompt of over {max_tokens} tokens",
        "The limit is data.max_prompt_tokens, or the model's context less max_new_tokens.",
    )


def _named(problems: Sequence[Problem]) -> str:
    files = (
        f"{layout.name}, {layout.unit}{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        for layout, run in groupby(problems[:10], lambda problem: problem.layout)
        if (numbers := [str(problem.number) for problem in run])
    )
    return "; ".join(files) + (", …" if len(problems) > 10 else "")
