"""What rewards are shown of a sample."""

from collections.abc import Sequence
from typing import Any

from grpo.data.prompts import Prompt
from rewards.records import Attempt


def attempts_at(
    prompt: Prompt, completions: Sequence[tuple[Sequence[int], bool]], tokenizer: Any, seed: int
) -> list[Attempt]:
    """Each completion is its token ids, and whether the last of them is a stop token."""

    def decode(ids: Sequence[int], special: bool = True) -> str:
        return tokenizer.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    problem, rendered = prompt.problem, decode(prompt.token_ids)
    columns = problem.columns
    return [
        Attempt(
            # Only the stop token is left out: other special tokens, such as <think>, are part of the answer.
            completion=decode(ids[:-1] if finished else ids),
            completion_ids=tuple(ids),
            finished=finished,
            prompt=problem.content,
            answer=problem.answer,
            columns=columns,
            plain_completion=decode(ids[:-1] if finished else ids, special=False),
            rendered_prompt=rendered,
            transcript=decode([*prompt.token_ids, *ids]),
            origin=problem.origin,
            rewards=problem.layout.rewards,
            seed=seed + place,
        )
        for place, (ids, finished) in enumerate(completions)
    ]
