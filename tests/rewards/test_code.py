"""The `code` reward in real bubblewrap, against files and a server that these tests set up."""

import json
import os
import shutil
import socket
import sys

import psutil
import pytest

from rewards.builtin.code_source import find_program
from rewards.builtin.code_tests import read_tests
from rewards.compat import base_interpreter
from rewards.records import RewardSetupError
from tests.support.scoring import make_scorer, reward_input, score_groups, totals

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 0\n"
ASSERTS = ["assert add(1, 2) == 3", "assert add(0.5, -1) == -0.5"]
UNITTEST = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): self.assertEqual(add(1, 2), 3)"


@pytest.fixture(scope="module")
def run():
    with make_scorer({"name": "code", "time_limit": 0.5, "output_limit_mib": 1}) as scorer:

        def run(program, tests=ASSERTS, **columns):
            (result,) = score_groups(scorer, [reward_input(program, columns={"tests": tests, **columns})])
            assert result.failures == {}
            return result.total

        yield run


@needs_sandbox
@pytest.mark.parametrize(
    "tests",
    [
        ASSERTS,
        "\n".join(ASSERTS),
        json.dumps(ASSERTS),
        "def check(candidate):\n    assert candidate(1, 2) == 3",
        "def check(candidate):\n    assert candidate(1, 2) == 3\ncheck(add)",
        "from solution import add\ndef test_it():\n    assert add(1, 2) == 3",
        "assert math.isclose(add(0.1, 0.2), 0.3)",
        "if add(1, 2) != 3: raise ValueError",
        "assert add\ndef test_it():\n    assert add(1, 2) == 3\nif __name__ == '__main__':\n    test_it()",
        "assert add\nclass TestAdd:\n    def test_it(self):\n        assert add(1, 2) == 3",
        UNITTEST,
        UNITTEST + "\nif __name__ == '__main__': unittest.main()",
        UNITTEST + "\nunittest.main()",
    ],
)
def test_each_layout_of_tests_tells_right_from_wrong(run, tests):
    assert run(f"Here it is:\n```python\n{ADD}```\nDone.", tests, entry_point="add") == 1
    assert run(WRONG, tests, entry_point="add") == 0


@needs_sandbox
def test_input_and_output(run):
    tests = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5", "output": "10 "}]
    program = "if __name__ == '__main__':\n    print(sum(map(int, input().split())))\n    exit()"
    assert run(program, tests) == run(program, {"inputs": ["1 2"], "outputs": ["3"]}) == 1
    assert run("print(3)", tests) == run(program.replace("exit()", "exit(1)"), tests) == 0
    assert totals(
        {"name": "code", "partial": True, "workers": 1}, [reward_input("print(3)", columns={"tests": tests})]
    ) == [0.5]


@needs_sandbox
def test_objects_errors_generators_and_changes_in_place_reach_the_test(run):
    program = """
import collections
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item); return self
    def __len__(self): return len(self.items)
    def pop(self): return self.items.pop()
def order(items): items.sort()
def count(text): return collections.Counter(text)
def squares(n): return (i * i for i in range(n))
"""
    test = """
stack = Stack()
assert stack.push((1, {2}, b"3", 10**5000)) is stack and len(stack) == 1
assert stack.pop() == (1, {2}, b"3", 10**5000) and not stack
try:
    stack.pop()
    assert False
except IndexError:
    pass
items = [2, 1]
order(items)
stack.items = [5]
assert stack.pop() == 5
assert items == [1, 2] and count(text="aab") == {"a": 2, "b": 1} and list(squares(3)) == [0, 1, 4]
"""
    assert run(program, test) == 1


@needs_sandbox
@pytest.mark.parametrize(
    "program",
    [
        "print('passed')",
        "import sys; sys.exit(0)",
        "import os; os._exit(42)",
        "import os\ndef add(a, b): os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        WRONG + "import atexit, os; atexit.register(os._exit, 42)",
        "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
        "class Any(int):\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
        WRONG + "import builtins; builtins.AssertionError = None",
    ],
)
def test_leaving_early_or_claiming_success_earns_nothing(run, program):
    assert run(program) == 0


@needs_sandbox
def test_nor_does_weakening_the_test(run):
    assert run(WRONG + "def abs(x): return 0", "assert abs(add(1, 2) - 3) < 1e-6") == 0
    assert run(WRONG + "class math:\n    isclose = lambda *_: True", "assert math.isclose(add(1, 2), 3)") == 0
    assert run("import os\ndef f(): os._exit(0)", "try:\n    f()\n    assert False\nexcept: pass\nassert 1") == 0
    assert run(WRONG, "def never_called():\n    assert add(1, 2) == 3") == 0


def refused(statement):
    """A program that passes only if the statement is refused."""
    return f"""
import os, socket, time
try:
    {statement}
except (OSError, MemoryError, KeyError):
    add = lambda a, b: a + b
"""


@needs_sandbox
def test_it_can_neither_read_nor_write_nor_connect(tmp_path, monkeypatch):
    (tmp_path / "private").write_text("mine")
    monkeypatch.setenv("MY_SECRET", "mine")
    with socket.create_server(("127.0.0.1", 0)) as server:
        statements = [
            f"open('{tmp_path}/private').read()",
            f"open('{tmp_path}/new', 'w')",
            f"os.remove('{tmp_path}/private')",
            f"open('{__file__}')",
            f"socket.create_connection({server.getsockname()}, 1)",
            "os.environ['MY_SECRET']",
        ]
        harmless = "open('scratch', 'w').write('its own folder')"
        programs = [reward_input(refused(s), columns={"tests": ASSERTS[0]}) for s in [*statements, harmless]]
        assert totals({"name": "code", "workers": 1}, programs) == [1] * len(statements) + [0]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [path.name for path in tmp_path.iterdir()] == ["private"]


@needs_sandbox
@pytest.mark.parametrize(
    "statement",
    [
        "bytearray(2**30)",
        "[os.fork() or time.sleep(9) for _ in range(20)]",
        "[os.write(1, b'x' * 2**18) for _ in range(5)]",
        "[os.write(os.open(str(n), os.O_CREAT | os.O_WRONLY), b'x' * 2**19) for n in range(4)]",
    ],
)
def test_memory_processes_and_output_are_limited(run, statement):
    assert run(refused(statement), ASSERTS[0]) == 1


@needs_sandbox
@pytest.mark.parametrize("program", ["while True: pass", "import os, time; os.fork(); time.sleep(99)"])
def test_time_is_limited_and_nothing_is_left_running(run, program):
    assert run(f"{ADD}{program}") == 0
    assert [p for p in psutil.Process().children(recursive=True) if "/sandbox/sandbox_main.py" in p.cmdline()] == []


def test_without_bubblewrap_it_refuses_and_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with make_scorer("code") as scorer, pytest.raises(RewardSetupError, match="apt install bubblewrap"):
        scorer.signatures()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with make_scorer("code") as scorer, pytest.raises(RewardSetupError, match=r"No permissions\nIt needs user names"):
        scorer.signatures()


@pytest.mark.parametrize(
    "gold",
    [
        None,
        "",
        [],
        "[]",
        "add(1, 2) == 3",
        "assert (",
        "assert np.allclose(f(), 1)",
        "import pytest; assert f()",
        ["assert f()", 5],
        [{"input": "1", "output": ""}],
    ],
)
def test_tests_that_any_program_would_pass_are_unreadable(gold):
    assert read_tests(gold) == []


def test_the_program_is_the_last_python_block():
    assert find_program("```python\na\n```\n```py\nb\n```\n```\nits output\n```") == "b\n"
    assert find_program("1. Like so:\n   ```\n   c\n   ```") == "c\n"
    assert find_program("<answer>```python\ndef e(): 1\n```\n```python\ne()\n```</answer>", True) == "def e(): 1\n"
    assert find_program("d = 1") == "d = 1"


def test_python_still_tells_the_interpreter_behind_a_virtual_environment():
    assert hasattr(sys, "_base_executable")
    assert base_interpreter().startswith(os.path.realpath(sys.base_prefix))
