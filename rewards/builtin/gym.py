"""The `reasoning_gym` reward: each task's own verifier."""

import json
import re
from functools import cache
from typing import Any

from rewards.builtin.final_answer import answer_part, boxed_answer
from rewards.records import RewardSetupError

try:
    import reasoning_gym
except ModuleNotFoundError as error:
    raise RewardSetupError("it needs the optional package: pip install reasoning-gym==0.1.25") from error


@cache
def _task(name: str, settings: str) -> Any:
    return reasoning_gym.create_dataset(name, **json.loads(settings))


class ReasoningGym:
    gold = "metadata"

    def __call__(
        self,
        completion: str,
        prompt: Any,
        metadata: Any,
        answer: Any = None,
        task_settings: Any = None,
        rendered_prompt: str = "",
    ) -> Any:
        if (rest := answer_part(completion, rendered_prompt)) is None:
            return 0.0
        # Some tasks have no single answer, and are judged by their metadata alone.
        entry = {"question": prompt, "answer": answer, "metadata": metadata}
        task = _task(metadata["source_dataset"], json.dumps(task_settings or {}, sort_keys=True))
        return task.score_answer(_stated(rest), entry)

    def readable(self, gold: Any) -> bool:
        return isinstance(gold, dict) and gold.get("source_dataset") in reasoning_gym.factory.DATASETS


def _stated(rest: str) -> str:
    """What the last <answer> tags hold, else the last box, else all of the text outside the reasoning."""
    if tagged := re.match(r"(.*?)</answer>", rest.rpartition("<answer>")[2], re.DOTALL):
        return tagged[1].strip()
    return (boxed_answer(rest) or rest).strip()
