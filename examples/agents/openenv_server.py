"""A guessing game for OpenEnv. Run it in a virtual environment of its own, with `pip install openenv==0.10.0`."""

import random
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app  # type: ignore


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, highest: int = 9, **others: Any) -> Hint:
        self.secret = random.Random(seed).randint(0, highest)
        return Hint(text=f"Guess my number, from 0 to {highest}.")

    def step(self, action: Guess, **others: Any) -> Hint:
        digits = [int(character) for character in action.text if character.isdecimal()]
        if not digits:
            return Hint(text="Say a number.", reward=-0.2)
        if digits[-1] == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if digits[-1] < self.secret else "Lower.", reward=-0.1)

    @property
    def state(self) -> State:
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=16)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000, log_level="warning")
