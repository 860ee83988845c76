"""Loads a run's worked examples as token ids, without those that cannot be trained on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from grpo.config.schema import Config
from grpo.data.loading import EVALUATED, LONGEST_TOKEN, MEDIA, locations, show_tools
from grpo.data.openings import Openings
from grpo.data.problems import Problem, texts
from grpo.data.unseen import rows_with_media
from grpo.data.worked import KEY, Worked, evaluated
from grpo.episodes.conversation import Conversations
from grpo.episodes.replay import Replay
from grpo.errors import InputError, logger
from grpo.types import Trajectory
from rewards.image_marks import FILES, MARK
from rewards.user_code import UserCode
from rollout_workers.gc_pause import gc_paused

BLANK = "a blank completion"
FIXES = {
    EVALUATED: " To draw samples for other prompts, give those to `grpo eval` as data.eval.",
    BLANK: " Check supervised.completion_field.",
}


class WorkedTable(NamedTuple):
    name: str
    examples: list[Trajectory]
    dropped: dict[str, int]  # by the reason


@dataclass(frozen=True)
class WorkedExamples:
    tables: Sequence[WorkedTable] = ()

    @property
    def all(self) -> list[Trajectory]:
        return [example for table in self.tables for example in table.examples]

    @property
    def longest(self) -> int:
        return max(map(_length, self.all), default=0)


@gc_paused()
def load_worked(
    config: Config,
    read: Sequence[Sequence[Worked]],
    code: UserCode,
    conversations: Conversations,
    train: Sequence[Sequence[Problem]],
    held_out: Sequence[Sequence[Problem]],
    stops: Collection[int],
    context: int | None,
) -> WorkedExamples:
    """`read` has each table's examples, and `held_out` each evaluation source's problems, even past `max_prompts`."""
    replay, tables, too_long = Replay(conversations, stops), [], f"more tokens than the model's context of {context}"
    are_chats = any(isinstance(problems[0].content, list) for problems in train or held_out if problems)
    openings = Openings(conversations.encoder, config.data, are_chats)
    for given in read:
        show_tools(given[0].problem.layout, conversations.encoder)
        examples = openings.added_to(given)
        problems = [example.problem for example in examples]
        with_media = set(rows_with_media(problems, code.scorer))
        faults = {example: MEDIA for example in examples if example.problem in with_media}
        faults |= {example: MEDIA for example in examples if _lacks_an_image(example)}
        faults |= {example: BLANK for example in examples if not example.rest}
        faults |= dict.fromkeys(evaluated(examples, held_out, config.data.hold_out_by), EVALUATED)
        kept = []
        for example in (example for example in examples if example not in faults):
            is_plausible = not context or _characters(example) <= LONGEST_TOKEN * context
            trajectory = replay.trajectory(example) if is_plausible else None
            if trajectory is None or _length(trajectory) > (context or _length(trajectory)):
                faults[example] = too_long
            elif trajectory.length:
                kept.append(trajectory)
        for note in conversations.encoder.unused_tools([each.problem for each in examples if each not in faults]):
            logger.warning(note)
        tables.append(WorkedTable(problems[0].layout.name, kept, _note_dropped(examples, faults)))
    if not any(table.examples for table in tables):
        reasons = dict.fromkeys(reason for table in tables for reason in table.dropped)
        fixes = "".join(FIXES.get(reason, "") for reason in reasons)
        raise InputError(f"{KEY}: no worked example is left, as each has {' or '.join(reasons)}.{fixes}")
    return WorkedExamples(tables)


def _note_dropped(examples: Sequence[Worked], faults: dict[Worked, str]) -> dict[str, int]:
    counts = {}
    for fault in dict.fromkeys(faults.values()):
        problems = [example.problem for example in examples if faults.get(example) == fault]
        counts[fault], where = len(problems), locations(list(dict.fromkeys(problems)))
        logger.warning(f"Dropped {len(problems):,} of {len(examples):,} worked examples, for {fault}: {where}.")
    return counts


def _lacks_an_image(example: Worked) -> bool:
    """An environment's images are not in an evaluation's file."""
    said = [
        message["content"] for message in [*(example.opening or []), *example.rest] if message["role"] != "assistant"
    ]
    marks = {digest for text in said for digest in MARK.findall(text)}
    return bool(marks - example.problem.pictures.keys()) or any(FILES in each for each in example.opening or [])


def _characters(example: Worked) -> int:
    return sum(map(len, [*texts(example.problem.content), *texts(example.rest)]))


def _length(trajectory: Trajectory) -> int:
    return max((branch.input_length + 1 for branch in trajectory.branches), default=0)
