"""Loading rewards, calling them in each form, and adding them up."""

import functools
import subprocess
import sys
import threading

import pytest

from rewards.records import RewardSetupError
from tests.support.runs import ROOT
from tests.support.scoring import make_scorer, reward_input, scores, totals

CHAT = [{"role": "user", "content": "hi"}]


def test_the_total_is_the_weighted_sum_and_each_part_is_kept(own):
    mine = own("f = lambda completion, level: {'score': len(completion) * level, 'long': False, 'note': 'x'}")
    (score,) = scores([{"name": "exact_match", "weight": 2}, mine | {"weight": -0.1}], ["42"])
    assert (score.parts, score.extras) == ({"exact_match": 1, "f": 6}, {"f/long": 0})
    assert score.total == pytest.approx(1.4)


def test_a_function_gets_what_it_names(own):
    source = """
def f(prompt, /, answer, completion_ids, finished, LEVEL, absent=5, **rest):
    assert (prompt, answer, completion_ids, finished, LEVEL, absent) == ("the prompt", 42, (7, 8), True, 3, 5)
    return rest == {"completion": "42", "level": 3}
"""
    assert totals(own(source), ["42"]) == [1]


def test_none_is_unscored_and_not_zero(own):
    nothing = own("def f(): return None")
    assert totals([nothing, {"name": "exact_match", "weight": 0}], ["42"]) == [None]
    assert totals([nothing, "exact_match"], ["42"]) == [1]


def test_only_its_sources_rewards_score_a_sample_and_a_finished_one_can_be_demanded():
    entries = [{"name": "exact_match", "require_finished": True}, {"name": "regex", "pattern": "4", "weight": 10}]
    samples = [
        reward_input(),
        reward_input(finished=False),
        reward_input(rewards=("exact_match",)),
        reward_input(rewards=("regex",)),
    ]
    assert totals(entries, samples) == [11, 10, 1, 10]


def test_running_into_the_limit_is_no_way_out_of_a_penalty(own):
    entry = own("def f(completion): return -len(completion)", require_finished=True)
    assert totals(entry, ["", "ab", reward_input("ab", finished=False)]) == [0, -2, -2]


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion, level): return level * len(completion)",
        "async def f(completion, level): return level * len(completion)",
        "class f:\n  def __init__(self, level): self.n = level\n  def __call__(self, completion): return self.n * 2",
        "class f:\n  def __init__(self, level): self.n = level\n  async def __call__(self): return self.n * 2",
        "import asyncio\ndef f(level): return asyncio.run(asyncio.sleep(0, level * 2))",
        "from typing import Callable\ndef f(level) -> Callable: return lambda completions: [level * 2]",
        "def f(completions, **kwargs): return [kwargs['level'] * 2]",
        "def f(data_source, solution_str, ground_truth, extra_info, level): return level * 2",
    ],
)
def test_functions_classes_and_coroutines_take_settings_which_no_column_replaces(own, source):
    assert totals(own(source, settings={"level": 5}), ["42"]) == [10]


def test_async_samples_wait_side_by_side(own):
    source = """
import asyncio
everyone = asyncio.Barrier(8)
async def f(completion):
    await everyone.wait()
    return 1
"""
    assert totals(own(source, timeout=5), ["a"] * 4, ["b"] * 4) == [1] * 8


def test_samples_are_scored_in_parallel_processes(own, tmp_path):
    source = f"""
import os, pathlib, time
def f(completion):
    pathlib.Path("{tmp_path}", completion).touch()
    while not all(pathlib.Path("{tmp_path}", name).exists() for name in "abc"):
        time.sleep(0.01)
    return os.getpid()
"""
    assert len(set(totals(own(source, workers=3), "abc"))) == 3


def test_what_several_processes_print_at_once_stays_in_whole_lines(own, capfd):
    source = """
import os, pathlib, time
def f(completion):
    print(completion, end="")
    folder = pathlib.Path(__file__).parent
    (folder / f"{os.getpid()}.begun").touch()
    while len(list(folder.glob("*.begun"))) < 2:
        time.sleep(0.01)
    print(completion)
    return 1
"""
    totals(own(source, workers=2), "ab")
    assert sorted(capfd.readouterr().err.splitlines()) == ["aa", "bb"]


def test_a_line_that_a_reward_leaves_unfinished_is_shown(own, capfd):
    totals(own("f = lambda completion: print(completion, end='') or 1"), "a")
    assert capfd.readouterr().err == "a"


def test_random_numbers_depend_on_the_sample_and_not_on_its_process(own):
    entry = own("import random, numpy\ndef f(): return random.random() + numpy.random.rand() + hash('a') % 7")
    samples = [reward_input(seed=seed) for seed in range(6)]
    in_one_process = totals(entry, samples)
    assert in_one_process == totals(entry | {"workers": 3}, samples[::-1])[::-1]
    assert len(set(in_one_process)) == 6


def test_trls_form_gets_lists_and_message_lists_for_chat_data(own):
    source = """
import numpy
def f(prompts, completions, completion_ids, level, answer, trainer_state, log_metric, log_extra, **kwargs):
    assert (completion_ids, level, answer, kwargs) == ([[7, 8]] * 2, [3, 3], [42, 42], {})
    assert (trainer_state.global_step, trainer_state.max_steps) == (4, 9)
    assert prompts == ["the prompt", [{"role": "user", "content": "hi"}]]
    assert completions == ["a", [{"role": "assistant", "content": "b"}]]
    log_metric("size", len(prompts))
    log_extra("place", [0, 1])
    return [numpy.float32(0.5), None]
"""
    results = scores(own(source), [reward_input("a<s>", plain_completion="a")], [reward_input("b", prompt=CHAT)])
    assert [(result.total, result.failures) for result in results] == [(0.5, {}), (None, {})]
    assert [result.extras for result in results] == [{"f/size": 2, "f/place": 0}, {"f/size": 2, "f/place": 1}]


def test_a_batch_holds_whole_groups(own):
    entry = own("def f(completions): return [len(completions)] * len(completions)", batch_size=4)
    assert totals(entry, "ab", "cd", "efg", "hijkl") == [4] * 4 + [3] * 3 + [5] * 5


def test_verls_form_gets_its_fields_or_defaults(own):
    source = """
def f(data_source, solution_str, ground_truth, extra_info=None, level=1, **kwargs):
    assert (solution_str, ground_truth, level, kwargs) == ("a", 42, 1, {})
    return {"score": {"gsm8k": 10, "default": 20}[data_source] + extra_info.get("level"), "acc": True, "pred": "a"}
"""
    own_fields = reward_input("a", columns={"data_source": "gsm8k", "extra_info": {"level": 1}})
    results = scores(own(source), [own_fields, reward_input("a")])
    assert [(result.total, result.extras) for result in results] == [(11, {"f/acc": 1}), (23, {"f/acc": 1})]


@pytest.mark.parametrize(
    "result", ["{'rewards': array([0.5]), 'scores': [1], 'extra_logs': {'n': array([2])}}", "[0.5]", "{'rewards': 0.5}"]
)
def test_openrlhfs_form_gets_the_whole_text(own, result):
    source = f"""
from numpy import array
def f(queries, prompts, labels, **kwargs):
    assert (queries, prompts, labels) == (["Q:A"], ["Q:"], [42])
    return {result}
"""
    (score,) = scores(own(source), ["A"])
    assert (score.total, score.extras) == (0.5, {"f/n": 2} if "extra_logs" in result else {})


def test_the_form_can_be_named_where_the_signature_hides_it(own):
    assert totals(own("def f(**kwargs): return [len(c) for c in kwargs['completions']]", form="trl"), ["abc"]) == [3]
    assert totals(own("def f(a, b, c): return c", form="openrlhf"), ["abc"]) == [42]
    assert totals(own("def f(a, b, c, d): return len(b) + c", form="verl"), ["abc"]) == [45]


@pytest.mark.parametrize("name", ["rewards.py", "math.py", "code.py", "my-rewards.v2.py"])
def test_a_file_of_any_name_imports_its_neighbours_and_hides_no_standard_module(own, tmp_path, name):
    (tmp_path / "tests.py").write_text("HALF = 0.5")
    assert totals(
        own("import code, math\nfrom tests import HALF\nf = lambda: math.ceil(HALF) * bool(code.interact)", name), "a"
    ) == [1]


def test_a_neighbour_can_import_the_users_rewards_file_or_package(own, tmp_path):
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards" / "__init__.py").write_text("")
    (tmp_path / "rewards" / "records.py").write_text("ONE = 1")
    source = "from .records import ONE\nfrom rewards.records import ONE as SAME\nf = lambda: ONE + SAME"
    assert totals(own(source, "rewards/main.py"), "a") == [2]
    assert totals(own("from rewards.records import ONE\nf = lambda: ONE"), "a") == [1]
    (tmp_path / "rewards" / "__init__.py").unlink()
    assert totals(own("from rewards.records import ONE\nf = lambda: ONE", "rewards/main.py"), "a") == [1]


@pytest.mark.parametrize("imports", ["import grpo; from rewards import f", "from rewards import f; import grpo"])
def test_a_script_can_import_its_own_rewards_file_beside_grpo(tmp_path, imports):
    (tmp_path / "rewards.py").write_text("def f(completion): return len(completion)")
    script = f"""{imports}
import sys, grpo.cli, grpo.commands.score, rewards
sys.path.append("{ROOT}")
from tests.support.scoring import totals
print(totals([f, "exact_match"], ["42"]), rewards.f is f)
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[3.0] True\n", done.stderr


def test_a_module_an_entry_point_and_python_objects(tmp_path, monkeypatch):
    (tmp_path / "installed.py").write_text("def one(): return 1\ndef scaled(by): return by")
    (tmp_path / "installed-1.dist-info").mkdir()
    (tmp_path / "installed-1.dist-info" / "METADATA").write_text("Name: installed\nVersion: 1")
    (tmp_path / "installed-1.dist-info" / "entry_points.txt").write_text("[grpo.rewards]\nplugged = installed:scaled")
    monkeypatch.syspath_prepend(tmp_path)

    def times(completion, by):
        return by * len(completion)

    entries = ["installed:one", {"name": "plugged", "settings": {"by": 2}}, lambda level: level]
    (score,) = scores([*entries, functools.partial(times, by=2)], ["42"])
    assert score.parts == {"one": 1, "plugged": 2, "lambda": 3, "times": 4}
    lock = threading.Lock()
    with pytest.raises(RewardSetupError, match="cannot be sent to another process"):
        make_scorer(lambda: lock.locked())


@pytest.mark.parametrize(
    ("source", "more", "message"),
    [
        ("def g(): pass", {}, "no function 'f'. It defines: g"),
        ("import no_such_package", {}, "No module named 'no_such_package'"),
        ("def f(:", {}, "SyntaxError"),
        ("import os; os._exit(3)", {}, "status 3"),
        ("import time; time.sleep(99)", {"start_timeout": 1}, "start_timeout"),
        ("def f(complation): pass", {}, "asks for 'complation'.* may be: completion, .* level"),
        ("def f(completions, solution): pass", {}, "trl form.* asks for 'solution'"),
        ("def f(completion): pass", {"settings": {"size": 1}}, "`settings` do not fit"),
        ("def f(key): pass", {"settings": {"key": "${NOT_SET}"}}, "NOT_SET"),
        ("class f: pass", {}, "no __call__"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_at_the_start(own, source, more, message):
    with pytest.raises(RewardSetupError, match=message), make_scorer(own(source, **more)) as scorer:
        scorer.check_columns(["f"], ["level"], "a file")


def test_a_reward_process_starts_without_slow_imports():
    code = "import sys, rewards.reward; assert not {'pydantic', 'asyncio', 'psutil', 'grpo'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
