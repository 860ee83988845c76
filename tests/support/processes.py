import contextlib
import time

import psutil

from grpo.cluster.actors import ActorOptions
from grpo.cluster.placement import Resources
from grpo.config.rollout import RecoverySettings


def actor_options(logs, **recovery):
    return ActorOptions(Resources(1), logs, RecoverySettings(**recovery), "Lower some.setting.")


def left_alive(processes, seconds=20):
    """Those that have not ended after a while. A zombie has."""

    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (processes := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return processes
