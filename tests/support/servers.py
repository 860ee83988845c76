"""Servers that a test starts on loopback."""

import contextlib
import os
import socket
import subprocess
import time

import pytest

OPENENV_PYTHON = os.environ.get("GRPO_OPENENV_PYTHON")
needs_openenv = pytest.mark.skipif(not OPENENV_PYTHON, reason="needs GRPO_OPENENV_PYTHON, a Python that has openenv")
QUIET = {
    "ENABLE_WEB_INTERFACE": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_OFFLINE": "1",
}


@contextlib.contextmanager
def unused_port():
    """It is bound and does not listen, so it refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@contextlib.contextmanager
def serving(*command):
    """Runs the command with a port as its last word. Gives the address, once it listens, and the process."""
    with unused_port() as port:
        pass
    with subprocess.Popen([*map(str, command), str(port)], env=os.environ | QUIET) as process:
        try:
            deadline = time.monotonic() + 120
            while not _listens(port):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield f"127.0.0.1:{port}", process
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
