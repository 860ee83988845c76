"""A run that stops its own process after each step, to take turns with another: `python our_run.py CONFIG [k=v…]`."""

import signal
import sys

import grpo

if __name__ == "__main__":
    grpo.train(sys.argv[1], sys.argv[2:], callbacks=[lambda _: signal.raise_signal(signal.SIGSTOP)])
