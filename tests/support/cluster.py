"""A real two-node Ray cluster on one machine. Its nodes reach each other and nothing else."""

import contextlib
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.runs import USERS_ENVIRONMENT

RAY = str(Path(sys.executable).with_name("ray"))
ADDRESSES, PORT = ("10.77.0.1", "10.77.0.2"), 6379
NAMESPACES = ["--net", "--mount", "--pid"]


def can_make_nodes():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run(["unshare", *NAMESPACES, "--fork", "true"], capture_output=True).returncode == 0


class Node:
    """Its network, its processes, its /dev/shm and the content of `private` are its own."""

    def __init__(self, address, private, token):
        self.address, self.private = address, private
        setup = f"mount -t tmpfs none {private} && mount -t tmpfs none /dev/shm && echo && exec cat"
        command = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", "sh", "-c", setup]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline()
        self.pid = psutil.Process(self.holder.pid).children()[0].pid
        self.inside = Path(f"/proc/{self.pid}/root{private}")  # `private`, as the test sees it
        # Ray skips asking cloud metadata addresses if it finds this file, and reports its opt-out to the URL.
        (self.inside / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {name: value for name, value in USERS_ENVIRONMENT.items() if "proxy" not in name.lower()} | {
            "HOME": private,
            "TMPDIR": private,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "HF_HUB_OFFLINE": "1",
        }

    def start(self, *command, namespaces=NAMESPACES):
        """Its output goes to a file, as a daemon would keep a pipe open."""
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        entry = ["nsenter", "--target", str(self.pid), *namespaces, "env", "-C", self.private]
        process = subprocess.Popen([*entry, *map(str, command)], env=self.environment, stdout=output, stderr=output)
        process.output = output
        return process

    def run(self, *command, status=0, **options):
        return finish(self.start(*command, **options), status)

    def switch_off(self):
        """Every process of a PID namespace dies with its first."""
        self.holder.kill()
        self.holder.communicate()


def finish(process, status=0):
    with process.output as output:
        process.wait(400)
        output.seek(0)
        text = output.read()
    assert process.returncode == status, text
    return text


@contextlib.contextmanager
def two_nodes(cpus, dashboard=False):
    with contextlib.ExitStack() as stack:
        private, token = stack.enter_context(tempfile.TemporaryDirectory(prefix="n", dir="/tmp")), secrets.token_hex(32)
        head, other = nodes = [Node(address, private, token) for address in ADDRESSES]
        for node in nodes:
            stack.callback(node.switch_off)
        head.run(*f"ip link add wire type veth peer name wire netns {other.pid}".split(), namespaces=["--net"])
        for node, count in zip(nodes, cpus, strict=True):
            node.run("sh", "-c", f"ip addr add {node.address}/24 dev wire && ip link set wire up && ip link set lo up")
            assert [line.split()[0] for line in node.run("ip", "route").splitlines()] == ["10.77.0.0/24"]
            role = [f"--address={head.address}:{PORT}"]
            if node is head:
                role = ["--head", f"--port={PORT}", f"--include-dashboard={dashboard}"]
            sizes = [f"--num-cpus={count}", "--num-gpus=0", f"--object-store-memory={100 * 2**20}"]
            node.run(RAY, "start", *role, *sizes, f"--node-ip-address={node.address}", "--disable-usage-stats")
        yield head, other


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            raise AssertionError(finish(process))
        time.sleep(0.05)
