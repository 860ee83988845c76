"""An environment and a reward as TRL's GRPOTrainer takes them, in `environment_factory` and `reward_funcs`."""

from typing import Any


class Safe:
    def reset(self, secret: int, **row: Any) -> str:
        self.secret, self.tries, self.is_open = secret, 0, False
        return " It opens a safe."

    def dial(self, number: int) -> str:
        """Tries a number on the safe.

        Args:
            number: From 1 to 9.
        """
        self.tries += 1
        self.is_open = number == self.secret
        return "open" if self.is_open else "higher" if number < self.secret else "lower"

    def get_reward(self) -> float:
        return float(self.is_open)


def few_tries(completions: list[Any], environments: list[Safe], **kwargs: Any) -> list[float]:
    return [1 / safe.tries if safe.is_open else 0.0 for safe in environments]
