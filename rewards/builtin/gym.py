"""The `reasoning_gym` reward: each task's own verifier. It runs in a sandbox, as sandbox_gym.py."""

import importlib.util
import json
import pickle
import re
import sys
from pathlib import Path
from typing import Any

from rewards.builtin.final_answer import boxed_answer
from rewards.builtin.sandbox import Sandbox, SandboxError
from rewards.records import RewardSetupError

# The reward's own `timeout` ends this process, and the sandbox with it.
LIMITS = {"time_limit": 10**9, "memory_limit_mib": 2048, "process_limit": 8, "output_limit_mib": 8}


class VerifierError(Exception):
    """The verifier raised an exception, or the answer ended its process."""


class ReasoningGym:
    gold = "metadata"

    def __init__(self) -> None:
        if not ((found := importlib.util.find_spec("reasoning_gym")) and found.origin):
            raise RewardSetupError("it needs the optional package: pip install reasoning-gym==0.1.25")
        # The import path also holds the user's own folders, which stay outside.
        installed = [entry for entry in sys.path if entry.endswith("-packages") or any(Path(entry).glob("*.dist-info"))]
        self.path = [*installed, str(Path(found.origin).parents[1])]
        self.sandbox = Sandbox(LIMITS, [*installed, str(Path(found.origin).parent)])
        self._start()

    def __call__(
        self,
        without_reasoning: str,
        prompt: Any,
        metadata: Any,
        answer: Any = None,
        task_settings: Any = None,
        finished: bool = True,
    ) -> float:
        if not without_reasoning.strip() or (stated := _stated(without_reasoning, finished)) is None:
            return 0.0
        if self.process.poll() is not None:
            self._start()
        # Some tasks have no single answer, and are judged by their metadata alone.
        entry = {"question": prompt, "answer": answer, "metadata": metadata}
        reply = self._ask((metadata["source_dataset"], json.dumps(task_settings or {}, sort_keys=True), stated, entry))
        try:
            score = float(reply)
        except ValueError:
            raise VerifierError(reply or "it ended without a score") from None
        return min(max(score, 0.0), 1.0)

    def readable(self, gold: Any) -> bool:
        return isinstance(gold, dict) and gold.get("source_dataset") in self.tasks

    def _start(self) -> None:
        self.process = self.sandbox.start("sandbox_gym.py")
        self.tasks: list[str] = self._ask(self.path)

    def _ask(self, request: object) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        if not (line := self.process.stdout.readline()):
            raise SandboxError(f"the verifiers' sandbox has ended with status {self.process.wait()}")
        return json.loads(line)


def _stated(rest: str, finished: bool) -> str | None:
    """What the last <answer> tags hold, else the last box, else all of the text, unless that was cut off."""
    if tagged := re.match(r"(.*?)</answer>", rest.rpartition("<answer>")[2], re.DOTALL):
        return tagged[1].strip()
    return boxed_answer(rest) or (rest.strip() if finished else None)
