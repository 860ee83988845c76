"""Decodes a group's samples into what rewards are shown. `grpo score` uses it too, so it imports nothing slow."""

from collections.abc import Collection, Sequence
from typing import Any

from grpo.data.prompts import Prompt
from rewards.reasoning import described_markers
from rewards.records import COSTLY_FIELDS, RewardInput, as_list


def reward_inputs(
    prompt: Prompt,
    completions: Sequence[tuple[Any, bool]],
    tokenizer: Any,
    stops: Collection[int],
    seed: int,
    wanted: Collection[str] = COSTLY_FIELDS,
) -> list[RewardInput]:
    """Each completion is its token ids, and whether it ended before the limit. `stops` are the stop tokens.

    A completion is decoded again only for a text in `wanted`.
    """

    def decode(ids: list[int], special: bool = True) -> str:
        return tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    problem, prompt_ids = prompt.problem, list(prompt.token_ids)
    rendered, columns, inputs = decode(prompt_ids), problem.columns, []
    markers = described_markers(getattr(tokenizer, "response_template", None))
    for index, (token_ids, finished) in enumerate(completions):
        ids = as_list(token_ids)
        # Only a stop token is left out. A stop string stays, and so do special tokens such as <think>.
        shown = ids[:-1] if finished and ids and ids[-1] in stops else ids
        inputs.append(
            RewardInput(
                completion=decode(shown),
                completion_ids=token_ids,
                finished=finished,
                prompt=problem.content,
                answer=problem.answer,
                columns=columns,
                plain_completion=decode(shown, special=False) if "plain_completion" in wanted else "",
                rendered_prompt=rendered,
                transcript=decode(prompt_ids + ids) if "transcript" in wanted else "",
                origin=problem.origin,
                rewards=problem.layout.rewards,
                seed=seed + index,
                reasoning_markers=markers,
                images=problem.shown,
            )
        )
    return inputs
