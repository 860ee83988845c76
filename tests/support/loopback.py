"""Runs the `grpo` command under strace, to see that it and all its children stay on loopback."""

import ipaddress
import re
import shutil
import subprocess

import pytest

from tests.support.runs import GRPO, USERS_ENVIRONMENT

CALLS = "trace=bind,listen,connect,sendto,sendmsg,sendmmsg"
STRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-yy", "-e", CALLS, "-s", "0", "-o", "trace"]
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def traced(*arguments, cwd, env=None):
    """Runs `grpo`, which must succeed, with `env` added. If there is an strace, it writes the file `trace` in `cwd`."""
    words = [*(STRACE if shutil.which("strace") else []), GRPO, *map(str, arguments)]
    done = subprocess.run(words, cwd=cwd, env=USERS_ENVIRONMENT | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def assert_on_loopback(trace):
    """For a command that starts Ray. The counts show that the patterns still match what strace writes."""
    addresses = re.findall(r'inet_addr\("([^"]+)"|inet_pton\(AF_INET6, "([^"]+)"', trace)
    listeners = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", trace)
    assert len(addresses) > 20
    assert len(listeners) == len(re.findall(r"listen\(\d+<TCP", trace)) >= 5
    for text in {*(v4 or v6 for v4, v6 in addresses), *listeners}:
        assert ipaddress.ip_address(text.removeprefix("::ffff:")).is_loopback, text


def run_on_loopback(*arguments, cwd, env=None):
    """`traced`, and then the check. Mark the test with `needs_strace`."""
    done = traced(*arguments, cwd=cwd, env=env)
    assert_on_loopback((cwd / "trace").read_text())
    return done
