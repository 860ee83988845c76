"""The two rewards of docs/tutorial.md. Each names the values that it needs as its parameters."""

import re


def last_number(completion: str, answer: int) -> bool:
    """Pays if the last number in the completion is the right one."""
    if "<think>" in completion and "</think>" not in completion:
        return False  # reasoning that never ends is not an answer
    numbers = re.findall(r"\d+", completion)
    return bool(numbers) and int(numbers[-1]) == answer


def mentions_answer(completion: str, answer: int) -> bool:
    """A flawed reward: a model that only repeats the question earns it too."""
    return str(answer) in completion
