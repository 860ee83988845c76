"""Decodes a group's samples into what rewards are shown. `grpo score` uses it too, so it imports nothing slow."""

from collections.abc import Collection, Sequence
from typing import Any

from grpo.data.prompts import Prompt
from rewards.records import RewardInput


def reward_inputs(
    prompt: Prompt, completions: Sequence[tuple[Sequence[int], bool]], tokenizer: Any, stops: Collection[int], seed: int
) -> list[RewardInput]:
    """Each completion is its token ids, and whether it ended before the limit. `stops` are the stop tokens."""

    def decode(ids: Sequence[int], special: bool = True) -> str:
        return tokenizer.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def without_stop_token(ids: Sequence[int], finished: bool) -> Sequence[int]:
        """Only a stop token is left out. A stop string stays, and so do special tokens such as <think>."""
        return ids[:-1] if finished and ids and ids[-1] in stops else ids

    problem, rendered = prompt.problem, decode(prompt.token_ids)
    columns = problem.columns
    return [
        RewardInput(
            completion=decode(without_stop_token(ids, finished)),
            completion_ids=tuple(ids),
            finished=finished,
            prompt=problem.content,
            answer=problem.answer,
            columns=columns,
            plain_completion=decode(without_stop_token(ids, finished), special=False),
            rendered_prompt=rendered,
            transcript=decode([*prompt.token_ids, *ids]),
            origin=problem.origin,
            rewards=problem.layout.rewards,
            seed=seed + index,
        )
        for index, (ids, finished) in enumerate(completions)
    ]
