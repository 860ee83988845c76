import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rewards.builtin.multiple_choice import MultipleChoice
from tests.support.scoring import make_scorer, reward_input, scores, totals


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"name": "exact_match"}, {" Paris\n": 1, "paris": 0, "Paris.": 0}),
        ({"name": "exact_match", "ignore_case": True}, {"paris": 1}),
        (
            {"name": "format"},
            {
                "<think>a</think>\n<answer>b</answer>\n": 1,
                "the template opened it</think><answer>b</answer>": 1,
                "<think>a</think><answer>b</answer> more": 0,
                "<think>a</think> more <answer>b</answer>": 0,
                "more <think>a</think><answer>b</answer>": 0,
                "<think>a</think><answer>b</answer><answer>c</answer>": 0,
                "<think> </think><answer>b</answer>": 0,
                "<think>a</think><answer></answer>": 0,
                "<answer>b</answer>": 0,
            },
        ),
        ({"name": "format", "answer_tag": None}, {"<think>a</think>b": 1, "a</think>b": 1, "<think>a</think>": 0}),
        ({"name": "regex", "pattern": r"a.\d"}, {"xa\n1x": 1, "A 1": 0}),
        ({"name": "regex", "pattern": "a+", "full_match": True, "ignore_case": True}, {" aA\n": 1, "aab": 0}),
        ({"name": "regex", "pattern": r"<(\w+)>", "compare": True}, {"<Rome> <Paris>": 1, "<Paris> <Rome>": 0, "": 0}),
        ({"name": "length", "free": 2, "limit": 6, "unit": "characters"}, {"ab": 1, "abc": 0.75, "abcdefgh": 0}),
        ({"name": "length", "limit": 8}, {"of two tokens": 0.75}),
        ({"name": "repetition", "ngram": 2}, {"a b c": 1, "a b A b a": 0.5, "": 1}),
        ({"name": "repetition", "ngram": 1, "unit": "tokens"}, {"a a": 1}),
    ],
)
def test_the_text_rewards(entry, expected):
    assert totals(entry, [reward_input(text, answer="Paris") for text in expected]) == list(expected.values())


def test_a_gold_that_is_a_float_is_matched_by_value():
    samples = [
        reward_input("2.50", answer=2.5),
        reward_input("42", answer=42.0),
        reward_input("007", answer=7),
        reward_input("x", answer=1.0),
    ]
    assert totals("exact_match", samples) == [1, 1, 0, 0]


def test_a_pattern_that_backtracks_for_ever_is_killed():
    results = scores({"name": "regex", "pattern": "(a+)+$", "timeout": 0.5}, ["a" * 99 + "!", "a"])
    assert [(result.total, bool(result.failures)) for result in results] == [(0, True), (1, False)]


@pytest.mark.parametrize(
    ("completion", "choice"),
    [
        ("B", "B"),
        ("b.", "B"),
        ("(B) Paris", "B"),
        ("B. Paris", "B"),
        ("A cat is no dog, so the answer is **C**.", "C"),
        ("The answer is A because it purrs.", "A"),
        (r"Answer: A. No: \boxed{\text{D}}", "D"),
        ("Answer: A <answer>c</answer>", "C"),
        ("I weighed them all.\nB", "B"),
        ("The answer is option B, and I am sure.", "B"),
        ("Answer: B\nA is wrong, as it barks.", "B"),
        ("Answer: C\n\nThe first option is A, which is wrong", "C"),
        ("The correct option is D.", "D"),
        ("The answer is B (or C)", None),
        ("The answer is B. Paris or C. Rome", None),
        ("Option A is wrong, so", None),
        ("A cat is an animal.", None),
        ("I think so", None),
        ("The answer is a mystery.", None),
        ("The answer is A or B.", None),
        ("The answer is A or B because both purr.", None),
        ("Answer: (A), (B)", None),
        ("A. Rome\nB. Paris\nC. Oslo", None),
        ("A\nB\nC", None),
        ("ABC", None),
        (r"\boxed{A} or \boxed{B}", None),
    ],
)
def test_multiple_choice_finds_one_letter_or_none(completion, choice):
    reward = MultipleChoice("ABCDEFGHIJ", None)
    assert [letter for letter in "ABCDI" if reward(completion, letter)] == ([choice] if choice else [])


def test_a_numbered_gold_needs_to_be_told_where_counting_starts():
    golds = [(gold, {}, None) for gold in ("(b)", "B. Paris", 1, "1", "Paris", None, 4)]
    for first_index, unreadable in ((None, [2, 3, 4, 5, 6]), (0, [4, 5, 6])):
        with make_scorer({"name": "multiple_choice", "letters": "ABCD", "first_index": first_index}) as scorer:
            assert list(scorer.unreadable(["multiple_choice"], golds)) == unreadable
    assert [MultipleChoice("ABCD", first)("B", 1) for first in (0, 1)] == [True, False]


def test_the_verdicts_of_math_are_the_same_off_the_main_thread():
    def verdicts():
        samples = [reward_input(r"\boxed{\sqrt{27}}", answer=gold) for gold in (r"3\sqrt3", r"2\sqrt3")]
        return totals({"name": "math", "workers": 1}, samples)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(verdicts).result() == verdicts() == [1, 0]


def test_an_answer_that_hangs_in_big_numbers_is_killed_and_the_next_is_scored():
    samples = [reward_input(r"\boxed{9^{9^{9^{9}}}}", answer=r"\sqrt{2}"), reward_input(r"\boxed{\frac{84}{2}}")]
    results = scores({"name": "math", "timeout": 1, "workers": 1}, samples)
    assert [(result.total, result.failures) for result in results] == [
        (0, {"math": "timed out after 1 s (its `timeout`)"}),
        (1, {}),
    ]


def test_a_thousand_right_answers_at_once_all_pass():
    samples = [reward_input(rf"\boxed{{\frac{{{2 * n}}}{{14}}}}", answer=rf"\frac{{{n}}}{{7}}") for n in range(1000)]
    assert totals({"name": "math", "timeout": 1}, samples) == [1] * 1000


@pytest.fixture
def endpoint():
    """Answers as the completion says: a status or an action for each request in turn."""
    seen, test_ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sample = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((sample, self.headers["Authorization"]))
            steps = sample["completion"].split()
            step = steps[min(sum(other == sample for other, _ in seen), len(steps)) - 1]
            if step == "hang":
                test_ended.wait()
            if step not in ("hang", "drop"):
                self.send_response(int(step) if step.isdigit() else 200)
                self.send_header("Retry-After", "0")
                self.end_headers()
                self.wfile.write({"html": b"<html>", "bare": b"0.25"}.get(step, b'{"reward": 0.5, "extra": 2}'))

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64  # at the default of 5, a burst's last connections can wait a second and time out

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/", seen
        test_ended.set()
        server.shutdown()


def test_http_retries_what_may_pass_a_bounded_number_of_times(endpoint, monkeypatch):
    url, seen = endpoint
    monkeypatch.setenv("MY_KEY", "sesame")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    entry = {"name": "http", "url": url, "headers": {"Authorization": "Bearer ${MY_KEY}"}, "on_failure": "unscored"}
    expected = {  # the score, and the number of requests
        "200": (0.5, 1),
        "bare": (0.25, 1),
        "503 429 200": (0.5, 3),
        "drop hang 200": (0.5, 3),
        "500": (None, 3),
        "404": (None, 1),
        "html": (None, 1),
        "hang": (0, 3),  # a time-out is never unscored
    }
    results = scores(entry | {"request_timeout": 1, "retries": 2}, list(expected))
    counts = [sum(sample["completion"] == text for sample, _ in seen) for text in expected]
    assert list(zip([result.total for result in results], counts, strict=True)) == list(expected.values())
    assert results[0].extras == {"http/extra": 2}
    sample = {"prompt": "the prompt", "answer": 42, "level": 3, "finished": True, "completion_ids": [7, 8]}
    assert (sample | {"completion": "200"}, "Bearer sesame") in seen
