"""A taskset of verifiers 0.4: write a word backwards. Train on it with `grpo train examples/agents/verifiers.yaml`."""

import random
from collections.abc import Iterator
from difflib import SequenceMatcher
from string import ascii_lowercase

import verifiers.v1 as vf

__all__ = ["Reverse"]


class Word(vf.TaskData):
    answer: str


class ReverseTask(vf.Task[Word]):
    @vf.reward
    async def similarity(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.answer).ratio()

    @vf.reward(weight=0.5)
    async def exact(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)

    @vf.metric
    async def characters(self, trace: vf.Trace) -> float:
        return len(trace.last_reply)


class ReverseConfig(vf.TasksetConfig):
    words: int = 500
    letters: int = 4
    seed: int = 0


class Reverse(vf.Taskset[ReverseTask, ReverseConfig]):
    def load(self) -> Iterator[ReverseTask]:
        draw = random.Random(self.config.seed)
        for _ in range(self.config.words):
            word = "".join(draw.choices(ascii_lowercase, k=self.config.letters))
            data = Word(prompt=f"write {word} backwards, and nothing else.", answer=word[::-1])
            yield ReverseTask(data, self.config.task)
