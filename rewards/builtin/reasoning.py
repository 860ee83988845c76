"""Which part of a completion is reasoning, in which nothing counts as an answer."""

OPEN, CLOSE = "<think>", "</think>"


def answer_part(completion: str, rendered_prompt: str = "") -> str | None:
    """The text outside the reasoning, or None if the reasoning is never closed.

    The reasoning ends at the last `</think>`, and the answer follows it. Text before `<think>` counts only if nothing
    follows. A prompt that ends in `<think>` has opened the reasoning already.
    """
    # A data column of this name takes the place of the prompt, and its cells may hold anything.
    opened = isinstance(rendered_prompt, str) and rendered_prompt.rstrip().endswith(OPEN)
    reasoning, closed, after = completion.rpartition(CLOSE)
    if OPEN in after or (opened and not closed):
        return None
    before, tag, _ = reasoning.partition(OPEN)
    return before if tag and not opened and CLOSE not in before and not after.strip() else after
