"""Which of a table's rewards say whether a sample is right, as opposed to paying for its form or its length."""

from collections.abc import Sequence
from typing import NamedTuple

from grpo.data.columns import GOLD_COLUMNS, FieldPath
from rewards.records import find_column
from rewards.scorer import Scorer
from rewards.settings import Judge


class Verifiers(NamedTuple):
    labels: tuple[str, ...] = ()  # a sample passes if it satisfies all that give it a score
    required: tuple[str, ...] = ()  # those of them that must give it one


def asks_for_answer(scorer: Scorer, label: str, answer_field: FieldPath | None) -> bool:
    reward, signature = scorer.settings[label], scorer.signatures()[label]
    # A built-in that compares with the answer also checks golds, except for the judge, which can read any.
    if reward.implementation and not isinstance(reward, Judge):
        return bool(signature.gold) and "answer" in signature.wants
    return "answer" in signature.wants or bool(answer_field and find_column(answer_field[0], signature.wants))


def find_verifiers(
    scorer: Scorer, labels: Sequence[str], columns: Sequence[str], answer_field: FieldPath | None
) -> Verifiers:
    """There are none if the rewards only shape a sample's length or form."""
    if len(labels) < 2:
        return Verifiers(tuple(labels))
    signatures = scorer.signatures(labels)
    own = [label for label in signatures if scorer.settings[label].weight >= 0]  # a penalty's high value is no pass
    golds = [name for name in GOLD_COLUMNS if find_column(name, columns)]

    def reads_gold(label: str) -> bool:
        wants = signatures[label].wants
        by_name = not scorer.settings[label].implementation and any(find_column(name, wants) for name in golds)
        return bool(
            signatures[label].gold or by_name or (answer_field and asks_for_answer(scorer, label, answer_field))
        )

    if readers := list(filter(reads_gold, own)):
        # A judge also grades the working, so it decides only where nothing else compares with the gold.
        return Verifiers(
            tuple([label for label in readers if not isinstance(scorer.settings[label], Judge)] or readers)
        )
    # Any of the others may be the one that checks the task, so only all of them together cannot flatter.
    others = [label for label in own if scorer.settings[label].name not in ("length", "repetition")]
    environment = [label for label in labels if label not in signatures]
    if not environment and all(scorer.settings[label].name in ("format", "regex") for label in others):
        return Verifiers()
    return Verifiers((*others, *environment), (*(n for n in others if scorer.settings[n].weight), *environment))
