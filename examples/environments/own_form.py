"""An environment in this project's own form, and a tool."""

import re


class Game:
    def __init__(self, cost: float = 0.0) -> None:  # from the config's `settings`
        self.cost = cost

    def reset(self, secret: int) -> str:  # `secret` is a column of the data
        self.secret = int(secret)
        return "I will say higher or lower."

    def step(self, action: str) -> tuple[str, float, bool]:
        digits = re.findall(r"\d", action)
        if not digits:
            return "Write a digit.", -2 * self.cost, False
        if int(digits[-1]) == self.secret:
            return "Right.", 1.0, True
        return "higher" if int(digits[-1]) < self.secret else "lower", -self.cost, False


def digit_sum(number: int) -> int:
    """Adds up the digits of a number.

    Args:
        number: A whole number.
    """
    return sum(map(int, str(abs(number))))
