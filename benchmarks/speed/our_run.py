"""A run that stops itself after its first step, to take turns with another: `python our_run.py CONFIG [k=v…]`."""

import signal
import sys

import grpo

if __name__ == "__main__":
    stop = [lambda metrics: metrics["step"] == 1 and signal.raise_signal(signal.SIGSTOP)]
    grpo.train(sys.argv[1], sys.argv[2:], callbacks=stop)
