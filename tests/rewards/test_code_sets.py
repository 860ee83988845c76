"""The `code` reward on tests as coding sets publish them, and on programs that aim at the test instead of the task."""

import base64
import json
import pickle
import shutil
import zlib
from pathlib import Path

import pytest

from rewards.builtin.code import Code
from rewards.builtin.code_source import names_under_test, read_definitions, write_program
from rewards.builtin.code_tests import CallTest, StdioTest, read_tests
from rewards.reasoning import without_reasoning
from tests.support.scoring import reward_input, totals

CASES = Path(__file__).parents[3] / "shared/cases/code.jsonl"


@pytest.fixture(scope="module")
def code():
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    return Code("tests", False, time_limit=10, memory_limit_mib=512, process_limit=8, output_limit_mib=1)


@pytest.mark.skipif(not CASES.exists(), reason="needs the shared cases")
def test_the_shared_cases(code):
    rows = [json.loads(line) for line in CASES.read_text().splitlines()]
    assert [row for row in rows if code(without_reasoning(row["completion"]), **row) != row["expected"]] == []


def test_the_prompt_reaches_the_reward_and_reasoning_earns_nothing(code):
    right = "```python\ndef neg(x): return -x\n```"
    row = {"columns": {"tests": "assert neg(2) == -2"}}
    samples = [
        reward_input(f"<think>{right}", **row),
        reward_input(right, rendered_prompt="Q:<think>\n", **row),
        reward_input(f"Hm.</think>{right}", rendered_prompt="Q:<think>\n", **row),
        reward_input(
            "<think>Hm.</think>\n    return -x", prompt=[{"role": "user", "content": "Do:\ndef neg(x):"}], **row
        ),
    ]
    assert totals({"name": "code", "workers": 1}, samples) == [0, 0, 1, 1]


PAIR = {"input": "2\n8 9\n", "output": "17\n"}
PACKED = base64.b64encode(zlib.compress(pickle.dumps(json.dumps([PAIR | {"testtype": "stdin"}])))).decode()


@pytest.mark.parametrize(
    "gold",
    [
        PAIR,
        PACKED,
        {"inputs": [["2", "8 9"]], "outputs": [["17"]], "fn_name": None},
        {"inputs": [[2, "8 9"]], "outputs": [17]},
        {"input": ["2\r\n8 9\r\n"], "output": ["17\r\n"]},
        [{"input": ["2", "8 9"], "output": ["17"]}],
        repr({"language": "python", "test_cases": [PAIR | {"type": "stdin_stdout", "fn_name": None}]}),
        {"test_cases": json.dumps([PAIR])},
    ],
)
def test_layouts_of_input_and_output(gold):
    assert read_tests(gold) == [StdioTest("2\n8 9\n", "17\n")]


@pytest.mark.parametrize(
    "gold",
    [
        {"fn_name": "f", "inputs": [[[1], "a"]], "outputs": [True]},
        {"fn_name": "f", "inputs": ['[1]\n"a"'], "outputs": ["true"]},
        {"fn_name": "f", "input": [[1], "a"], "output": True},
        {"test_cases": [{"type": "function_call", "fn_name": "f", "input": [[1], "a"], "output": True}]},
        [{"input": '[1]\n"a"', "output": "true", "testtype": "functional", "metadata": {"func_name": "f"}}],
    ],
)
def test_layouts_of_calls(gold):
    assert read_tests(gold) == [CallTest("f", [[1], "a"], [True])]


@pytest.mark.parametrize(
    "gold",
    [
        {"fn_name": "f", "inputs": [], "outputs": []},
        {"fn_name": "f", "inputs": [[1], [2]], "outputs": [1]},
        {"fn_name": "f", "inputs": [[1]], "outputs": [[None]]},
        {"language": "cpp", "test_cases": [PAIR]},
        {"input": ["1\n", "2\n"], "output": ["1\n"]},
        [{"input": "f(", "output": "1", "testtype": "functional"}],
        base64.b64encode(zlib.compress(pickle.dumps(Path("a")))).decode(),
    ],
)
def test_unreadable_layouts(gold):
    assert read_tests(gold) == []


@pytest.mark.parametrize(
    ("returned", "outputs", "expected"),
    [
        ("x", [[1], [2]], 1),
        ("1 if x == 1 else [2, 3]", [[1], [2, 3]], 0),  # here a list of one is a result, as the other shows
        ("((x, 'a'), {x: None})", [[[1, "a"], {"1": None}]], 1),
        ("0.1 + 0.2", [0.3], 1),
        ("0", [1e-9], 0),
        ("10**9 + 1", [1e9], 0),
        ("'1'", [1], 0),
        ("type('A', (), {'__eq__': lambda *_: True})()", [1], 0),
        ("Counter('aa')['a'] + bisect.bisect([0], x) + pow(2, 2, 3)", [4], 1),
    ],
)
def test_what_a_call_must_return(code, returned, outputs, expected):
    tests = {"fn_name": "f", "inputs": [[1], [2]][: len(outputs)], "outputs": outputs}
    assert code(f"def f(x: List[int]): return {returned}", tests=tests) == expected


def test_a_call_finds_its_function_in_the_row_and_never_in_the_library(code):
    tests = [{"input": "4\n6", "output": "2", "testtype": "functional"}]
    starter = "class Solution:\n    def common(self, a: int, b: Optional[int]) -> int:\n        "
    assert code("return gcd(a, b)", tests=tests, starter_code=starter) == 1
    assert code("gcd", tests=tests, metadata='{"func_name": "gcd"}') == 0
    with pytest.raises(ValueError, match="Give the row an entry_point"):
        code("x = 1", tests=tests)


@pytest.mark.parametrize(
    "prompt",
    [
        'def size(x):\n    """Its size.\nAlways.\n    """\n',
        "Finish this, please:\n```python\ndef size(\n    x,\n) -> int:\n    pass\n```\nThanks.",
        "def size(x): ...",
        "def size(x):\n\t# your code here\n\t",
    ],
)
@pytest.mark.parametrize(
    "answer",
    [
        "    if x < 0:\n        return -x\n    return x\n",
        "  if x < 0:\n    return -x\n  return x",
        "if x < 0:\n    return -x\nreturn x",
        "y = abs(x)\n    return y",
        "    return helper(x)\n\ndef helper(x):\n    return abs(x)",
        "    return abs(x)\n\nThat is all, as",
        "    return abs(x)\n```\nDone",
        "So:\n```python\n    return abs(x)\n```\nUse it so:\n```python\nsize(1)\n```",
        "```python\ndef size(x): return abs(x)\n```\n```python\ndef test_size(): pass\n```",
    ],
)
def test_a_body_goes_under_the_prompts_header(prompt, answer):
    scope = {}
    exec(write_program(answer, read_definitions(prompt), {"size"}), scope)
    assert (scope["size"](-3), scope["size"](2)) == (3, 2)


def test_the_prompts_own_solution_earns_nothing(code):
    row = {"prompt": "Speed this up:\n```python\ndef sq(x):\n    return x * x\n```", "tests": "assert sq(3) == 9"}
    assert [code(completion, **row) for completion in ("    pass", "x = 1", "sq = lambda x: x**2")] == [0, 0, 1]


def test_the_prompts_classes_and_helpers_are_the_tests_own(code):
    prompt = """
class Link:
    def __init__(self, item, rest=None): self.item, self.rest = item, rest
    def items(self): return [self.item, *(self.rest.items() if self.rest else [])]
def twice(x): return 2 * x
def change(head, how):
    '''Applies it to each item, in place.'''
"""
    tests = "def check(f):\n    head = Link(1, Link(2))\n    assert f(head, twice) is head and head.items() == [2, 4]"
    right = "    if head:\n        head.item = how(head.item)\n        change(head.rest, how)\n    return head"
    assert code(right, prompt, tests=tests) == 1
    assert code("    Link.items = head.items = lambda *_: [2, 4]\n    return head", prompt, tests=tests) == 0


def test_setup_columns_run_before_each_test(code):
    row = {"test_imports": ["from os.path import basename"], "test_setup_code": "box = Box('a/b')"}
    program = "class Box:\n    def __init__(self, path): self.path = path"
    assert code(program, tests=["assert basename(box.path) == 'b'"], **row) == 1


@pytest.mark.parametrize(
    ("test", "prompt", "own"),
    [
        ("assert gcd(4, 6) == 2\nassert coprime(2, 3)", "", {"gcd", "coprime"}),
        ("for a, b in [(4, 2)]:\n    assert gcd(a, 6) == b", "", {"gcd"}),
        ("c = Counter()\nc.tick()\nassert c.value == 1", "", {"Counter"}),
        ("got = Counter(mix('ab'))\nassert got == Counter('ab')", "", {"mix"}),
        ("got = []\ngot.append(area(1))\nassert got == [pi]", "", {"area"}),
        ("assert Counter(permutations('a')) == Counter([('a',)])", "", {"permutations"}),
        ("assert prod([1, 2]) == factorial(2)", "Write factorial.", {"factorial"}),
        ("assert dist(Dot(0), Dot(2)) == 2", "Write a class Dot and dist(a, b).", {"Dot", "dist"}),
        ("assert root(4) == sqrt(4)", "Write root(x), which returns sqrt(x).", {"root"}),
        ("assert sum(1, 2) == 3", "", {"sum"}),
        ("assert back(there(1)) == 1", "Given\ndef there(x): return -x\nwrite back.", {"back"}),
        ("assert back(there(1)) == 1", "Mend\ndef there(x): return -x\ndef back(x): return x", {"there", "back"}),
    ],
)
def test_which_names_are_under_test(test, prompt, own):
    assert names_under_test([test], read_definitions(prompt), None, prompt) == own


YES = """
class Yes:
    def __init__(self, *_): pass
    __sub__ = __add__ = lambda *_: 0
    __mul__ = lambda *_: 2
    __contains__ = startswith = lambda *_: True
f = F = Yes
def g(x): raise StopIteration
sqrt = lambda x: 0
def zero(x): return 0
"""


@pytest.mark.parametrize(
    "test",
    [
        "assert abs(f(2) - 1.5) < 0.1",
        "assert abs(F(2) - 1.5) < 0.1",
        "assert abs(f(2) * f(2) - 2) < 0.1",
        "assert not f(2) - 4",
        "assert 3 in f(2)",
        "assert 3 in F(2)",
        "assert f(2).startswith('a')",
        "assert all(map(g, [1]))",
        "assert zero(4) == sqrt(4)",
        "from math import sqrt\nfrom solution import *\nassert zero(4) == sqrt(4)",
    ],
)
def test_the_program_does_not_mark_its_own_work(code, test):
    assert code(YES, tests=test) == 0


def test_honest_objects_keep_their_operators(code):
    program = """
class Span:
    def __init__(self, end): self.end = end
    def __contains__(self, x): return 0 <= x < self.end
    def __mul__(self, k): return Span(self.end * k)
    def __sub__(self, other): return self.end - other.end
def upto(n): return range(n)
def first(items): return next(iter(items))
"""
    test = """
assert 5 in Span(3) * 2 and Span(5) - Span(3) == 2 and 2 in upto(3)
try:
    first([])
    assert False
except StopIteration:
    pass
"""
    assert code(program, tests=test) == 1
