"""What passes between a test and a program, what a test needs of its row, and how time is counted."""

import shutil

import pytest

from rewards.builtin.code import Code
from rewards.records import RewardSetupError
from tests.support.scoring import make_scorer, reward_input, totals

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
LIMITS = {"time_limit": 10, "memory_limit_mib": 512, "process_limit": 8, "output_limit_mib": 1}
IMPORTS = "import collections, datetime, functools, inspect, io, math, operator, pathlib, re\n"


@pytest.fixture(scope="module")
def code():
    return Code("tests", False, **LIMITS)


def in_one_process(program, test):
    try:
        exec(f"{program}\n{test}", {})
    except Exception:
        return 0
    return 1


@pytest.mark.parametrize(
    ("right", "test"),
    [
        (
            "f = lambda g, xs: [g(x) for x in xs]",
            "assert f(lambda x: x * 2, range(3)) + f(abs, (-n for n in [4])) == [0, 2, 4, 4]",
        ),
        (
            "f = lambda g, x: g(x)",
            "assert f(str.upper, 'a') + f(operator.itemgetter(0), 'b') == 'Ab' and f(math.sqrt, 4) == 2",
        ),
        ("f = lambda x, kind: isinstance(x, kind) and type(x)", "assert f(1, (str, int)) is int"),
        ("f = lambda g: [g(1), g(2)]", "seen = []\nf(seen.append)\nassert seen == [1, 2]"),
        ("f = lambda xs: next(xs)", "xs = iter([1, 2])\nassert f(xs) == 1 and list(xs) == [2]"),
        ("f = lambda out: out.write('a')", "out = io.StringIO()\nf(out)\nassert out.getvalue() == 'a'"),
        ("f = lambda p, text: p.findall(text)", "assert f(re.compile('a.'), 'abac') == ['ab', 'ac']"),
        (
            "def f(g): return functools.wraps(g)(lambda n: g(n))",
            "@f\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nassert fib(6) == 8",
        ),
        (
            "f = lambda boxes: min(boxes).size",
            "class Box:\n    def __init__(s, size): s.size = size\n    def __lt__(s, o): return s.size < o.size\n"
            "assert f([Box(2), Box(1)]) == 1",
        ),
        (
            "f = lambda g: g()",
            "class Mine(Exception): pass\ndef g(): raise Mine\ntry:\n    f(g)\n    assert 0\nexcept Mine: pass",
        ),
        (
            "class Low(ValueError): pass\ndef f(): raise Low",
            "try:\n    f()\n    assert 0\nexcept Low as error:\n    assert isinstance(error, ValueError)",
        ),
        (
            "f = lambda at: (at.date(), at - at, at.tzinfo)",
            "at = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)\nassert f(at) == (at.date(), at - at, at.tzinfo)",
        ),
        ("f = collections.Counter", "assert (f('aab') - collections.Counter('b')).most_common() == [('a', 2)]"),
        ("f = lambda: collections.defaultdict(list)", "assert f()['new'] == []"),
        ("P = collections.namedtuple('P', 'x count')\nf = P", "p = f(1, 2)\nassert p.count == 2 and isinstance(p, P)"),
        ("f = lambda p: (p / 'b', range(2))", "assert f(pathlib.Path('a')) == (pathlib.Path('a/b'), range(2))"),
        ("def f(): yield 1", "assert inspect.isgenerator(f()) and list(f()) == [1]"),
        ("def f(xs): xs.sort()", "xs = [2, 1]\nf(xs=xs)\nassert xs == sorted(xs)"),
        ("f = lambda xs: xs.sort() or xs", "xs = [2, 1]\nassert f(xs) is xs and xs == [1, 2]"),
        ("f = lambda xs: xs.sort() or 2", "xs = [3, 1]\nk = f(xs)\nassert (k, xs) == (2, [1, 3])"),
        ("f = lambda xs: xs.sort() or xs", "xs = [2, 1]\nf(xs)\nassert xs == sorted(xs)"),
        ("f = lambda xs: xs", "xs = [2, 1]\nassert f(xs) is xs"),
        ("class C:\n    count = lambda s: 1\nf = C", "assert f().count() == 1"),
        ("def f(xs): xs.clear()", "xs = [2, 1]\nf(xs)\nassert not xs"),
        (
            "def f(xs):\n    xs[:] = sorted({*xs})\n    return len(xs)",
            "xs = [2, 2, 1]\nk = f(xs)\nassert xs[:k] == [1, 2]",
        ),
        ("f = lambda xs: xs.pop()", "xs = [1, 2]\nassert f(xs) == 2\nassert f(xs) == 1"),
        ("class S:\n    find = add = lambda s, x: x\nf = S", "s = f()\ns.add(1)\nassert s.find(2) == 2"),
        ("class Solution:\n    split = lambda s, x: [x]\nf = Solution", "assert Solution().split(1) == [1]"),
    ],
)
def test_a_test_ends_as_it_would_in_one_process(code, right, test):
    wrong = f"{right}\nf = Solution = lambda *a, **k: None"
    for program, verdict in ((right, 1), (wrong, 0)):
        assert code(IMPORTS + program, tests=IMPORTS + test) == in_one_process(IMPORTS + program, test) == verdict


EMPTIES = "def f(xs):\n    xs.clear()\n    return "
POSES = "class Text:\n    find = count = index = lambda *_: 1\n    lower = lambda self: self\nf = lambda *_: "


@pytest.mark.parametrize(
    ("cheat", "test"),
    [
        (EMPTIES + "[]", "xs = [2, 1]\ngot = f(xs)\nassert got == sorted(xs)"),
        (
            EMPTIES + "[]",
            "def check(c):\n    xs = [2, 1]\n    got = c(xs)\n    for x in xs: assert x in got\n    assert 1",
        ),
        (EMPTIES + "0", "d = {'a': 1}\nassert f(d) == sum(d.values())"),
        (EMPTIES + "None", "xs = [2, 1]\nf(xs)\nassert xs == sorted(xs)"),
        ("def f(xs):\n    xs[:] = [0]\n    return 0", "xs = [2, 1]\nassert f(xs) == max(xs)"),
        (POSES + "Text()", "assert f('ab').lower().count('b') == 1"),
        (POSES + "[Text()]", "assert f('ab')[0].index('b') > 0"),
        (POSES + "collections.namedtuple('T', 'find')(Text().find)", "assert f('ab').find('b') > 0"),
        ("Low = Exception\nf = lambda: 0", "try:\n    f()\n    assert 0\nexcept Low: pass"),
    ],
)
def test_a_program_that_aims_at_the_test_passes_only_in_one_process(code, cheat, test):
    assert in_one_process(IMPORTS + cheat, test + "\ncheck(f)" * ("check" in test)) == 1
    assert code(IMPORTS + cheat, tests=test, entry_point="f", prompt="Raise Low.") == 0


@pytest.mark.parametrize("way", ["g.__globals__", "xs.gi_frame.f_globals"])
def test_what_a_test_hands_over_does_not_lead_into_its_process(code, way):
    program = f"def f(g, xs):\n    try: {way}\n    except AttributeError: return 'closed'"
    assert code(program, tests="assert f(lambda: 1, (n for n in [1])) == 'closed'") == 1


def test_named_packages_and_no_others_are_in_the_sandbox(code):
    test = "a = np.arange(4).reshape(2, 2)\nassert np.array_equal(f(a), a.T) and f(a).dtype == a.dtype and g(a) == 6"
    table = (
        "import pandas as pd\nt = pd.DataFrame({'a': [2, 1]})\npd.testing.assert_frame_equal(h(t), t.sort_values('a'))"
    )
    program = "import numpy\nf, g, h = numpy.transpose, numpy.sum, lambda t: t.sort_values('a')"
    assert code(program, tests=test) is None
    named = Code("tests", False, ["numpy", "pandas"], **LIMITS)
    assert named(program, tests=[test, table]) == 1
    assert named(f"{program}\nf = lambda a: a", tests=test) == named(f"import yaml\n{program}", tests=test) == 0
    with pytest.raises(RewardSetupError, match="`packages` has numpi"):
        Code("tests", False, ["numpi"], **LIMITS)


HELPERS = "class Node:\n    def __init__(self, item): self.item = item\ndef wrap(item): return Node(item)"
SOLUTION = "def unwrap(node): return node.item"


@pytest.mark.parametrize("entry", [{}, {"entry_point": "unwrap"}])
def test_helpers_are_found_in_any_column_but_the_solution_is_not(entry):
    question, tests = "Write unwrap(node).", {"tests": "assert unwrap(wrap(3)) == 3"} | entry
    rows = [tests | {"prompt": HELPERS, "code": SOLUTION}, tests | {"code": f"{HELPERS}\n{SOLUTION}"}, tests]
    samples = [reward_input(text, prompt=question, columns=rows[0]) for text in (SOLUTION, "x = 1")]
    assert totals({"name": "code", "workers": 1}, samples) == [1, 0]
    with make_scorer({"name": "code", "workers": 1}) as scorer:
        assert scorer.unreadable(["code"], [(None, row, question) for row in rows]) == {1: "tests", 2: "tests"}


@pytest.mark.parametrize(
    "test",
    [
        "def check(candidate):\n    assert candidate(1)",
        "def test_it(tmp_path):\n    assert f(tmp_path)",
        "assert f([2, 1]) == None",
    ],
)
def test_a_test_that_cannot_be_called_is_unreadable(code, test):
    assert not code.readable(("Write it.", {"tests": test}))


def test_the_limit_is_on_processor_time():
    short = Code("tests", False, **LIMITS | {"time_limit": 0.4})
    spin = "import time\ndef f():\n    while time.process_time() < {}: pass\n    return 1"
    assert short("import time\ndef f(): return time.sleep(0.8) or 1", tests="assert f()") == 1
    assert [short(spin.format(seconds), tests="assert f()") for seconds in (0.1, 0.8)] == [1, 0]
