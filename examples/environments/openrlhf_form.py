# mypy: disable-error-code="import-not-found"
"""An agent as OpenRLHF takes it. This file runs here whether or not OpenRLHF is installed."""

import re
from typing import Any

import numpy
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor


class SecondChance(AgentInstanceBase):
    def __init__(self) -> None:
        self.turns = 0

    async def reset(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {"observation": states["observation"] + " End with the number."}

    async def step(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        self.turns += 1
        numbers = re.findall(r"\d+", states["action_text"])
        is_right = numbers[-1:] == [states["label"]]
        reward = 1.0 if is_right else 0.1 if states["action_text"].rstrip(". \n")[-1:].isdigit() else 0.0
        done = is_right or self.turns == 2
        feedback = "" if done else "That is wrong. Try again."
        return {"rewards": numpy.array(reward), "environment_feedback": feedback, "done": done}


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self) -> None:
        super().__init__(SecondChance)
