"""Who pays for a failure: the sample if it can have caused it, and otherwise nobody."""

import json
import random
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.data import Source
from grpo.data.layout import TableLayout
from grpo.data.problems import Problem
from grpo.data.prompts import Prompt
from grpo.rollout.batches import compute_advantages, for_learner
from grpo.rollout.groups import Group
from rollout_workers.types import Sample
from tests.support.rollouts import rollout_of
from tests.support.scoring import make_scorer, reward_input, score_groups, scores

pytestmark = pytest.mark.quick
BY_POSITION = "def f(completion, place): return float(completion.split()[place])"


def parts(own, *weights):
    return [own(BY_POSITION, settings={"place": n}, label=f"r{n}", weight=w) for n, w in enumerate(weights)]


@pytest.mark.parametrize(
    ("weights", "completions", "expected"),
    [
        ((1, -1), ["1 0", "1 x", "0 0"], [1, 0, 0]),
        ((1, -1), ["1 0", "1 x"], [1, 0]),
        ((1, -2), ["0 0", "0 x"], [0, -2]),  # no cheaper than earning the penalty
        ((1, 1), ["1 0", "1 x", "0 -1"], [1, -1, -1]),
        ((1, 0), ["1 0", "1 x", "0 0"], [1, 1, 0]),  # a reward that is only logged changes nothing
    ],
)
def test_breaking_one_part_costs_the_others(own, weights, completions, expected):
    assert [score.total for score in scores(parts(own, *weights), completions)] == expected


@pytest.mark.parametrize("algorithm", [{}, {"name": "gdpo"}, {"overlong": {"penalty": 5.0, "fraction": 1.0}}])
def test_a_failed_sample_never_has_a_higher_advantage_than_a_scored_one(own, algorithm):
    draw, weights, settings = random.Random(0), (1, -0.5, 0.3), AlgorithmSettings(**algorithm)
    prompt = Prompt(Problem(TableLayout("a", "row", (), Source(path="a"), (), None, None), 1, "p", None, {}), [1])
    with make_scorer(parts(own, *weights), keep_going=True) as scorer:
        for _ in range(30):
            rows = [[draw.choice(["0", "1", "-1", "2"]) for _ in weights] for _ in range(5)]
            rows[0][draw.randrange(3)] = "x"
            found = score_groups(scorer, [reward_input(" ".join(row)) for row in rows])
            samples = [Sample((5,) * n, (0.0,) * n, "stop", 0) for n in range(1, 6)]
            rollouts = [rollout_of(sample, score) for sample, score in zip(samples, found, strict=True)]
            group = Group(prompt, rollouts, weights={f"r{n}": weight for n, weight in enumerate(weights)})
            (advantages,) = compute_advantages(settings, [for_learner(settings, group, 5)])
            assert advantages[0] <= advantages[1:].min() + 1e-12


@pytest.fixture
def url(monkeypatch):
    """A server that answers with the status that the completion names."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(int(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["completion"]))
            self.end_headers()
            self.wfile.write(b"1")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_an_outage_leaves_a_sample_unscored_and_what_it_can_provoke_does_not(url):
    expected = {"200": 2, "429": None, "503": None, "502": None, "401": None, "400": 0, "403": 0, "500": 0, "504": 0}
    found = scores([{"name": "http", "url": url, "retries": 0, "batch_size": 3}, "repetition"], list(expected))
    assert {status: score.total for status, score in zip(expected, found, strict=True)} == expected
    assert [bool(score.failures) for score in found] == [False] + [True] * 8


@pytest.mark.parametrize("entry", [{"name": "http"}, {"name": "judge", "model": "m", "rubric": "r"}])
def test_so_does_a_refused_connection_unless_the_user_has_named_a_price(entry, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        entry |= {"url": f"http://127.0.0.1:{unused.getsockname()[1]}", "retries": 0}
        assert [scores(entry | more, ["a"])[0].total for more in ({}, {"on_failure": 0})] == [None, 0]


def test_a_reward_of_ones_own_has_outages_too(own, url):
    source = f"""
import json, urllib.request
def f(completion):
    return float(urllib.request.urlopen({url!r}, json.dumps({{"completion": completion}}).encode()).read())
"""
    assert [score.total for score in scores(own(source), ["200", "429", "503", "500"])] == [1, None, None, 0]


def test_an_outage_does_not_leave_only_the_cut_off_samples_to_be_counted(url):
    samples = [reward_input(status, finished=ended) for status in ("503", "200") for ended in (True, False)]
    found = scores({"name": "http", "url": url, "retries": 0, "require_finished": True}, samples)
    assert [bool(score.excused) for score in found] == [True, True, False, False]
