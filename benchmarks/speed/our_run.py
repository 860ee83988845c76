"""A run that stops itself after its first step, to take turns with another: `python our_run.py CONFIG [k=v…]`."""

import signal
import sys

import grpo


def stop_once(metrics: dict[str, float]) -> None:
    if metrics["step"] == 1:
        signal.raise_signal(signal.SIGSTOP)


if __name__ == "__main__":
    grpo.train(sys.argv[1], sys.argv[2:], callbacks=[stop_once])
