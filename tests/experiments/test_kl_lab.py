import json

import pytest
import torch
from matplotlib.image import imread
from typer.testing import CliRunner

from grpo import InputError
from grpo.cli import app
from grpo.config.algorithm import KLSettings
from grpo.experiments.kl_lab import convergence
from grpo.experiments.kl_lab.command import run_lab
from grpo.experiments.kl_lab.convergence import Language
from tests.support.runs import SHARED_DATA

REACH_THE_OPTIMUM = {
    ("k1-in-reward", "sequence", False),
    ("k1-in-reward", "token", False),
    ("k2-as-loss", "sequence", False),
    ("k3-as-loss", "sequence", True),
    ("exact", "token", False),
}
COIN = {"vocabulary_size": 2, "response_length": 1, "smoothing": 1, "prompts": [{"target": 1, "counts": {"": [2, 0]}}]}


@pytest.fixture(params=[160, pytest.param(convergence.STEPS, marks=pytest.mark.slow)])
def steps(request, monkeypatch):
    """The terms that have an optimum are at it after a tenth of the lab's steps. The slow tests take them all."""
    monkeypatch.setattr(convergence, "STEPS", request.param)


@pytest.fixture(autouse=True)
def in_tmp_path_with_threads_restored(tmp_path, monkeypatch):
    """The command sets torch's number of threads for the whole process."""
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def by_arm(rows):
    return {(row["term"], row["level"], row["importance_weighted"]): row for row in rows}


def test_the_command_prints_where_each_term_ends_and_draws_it(tmp_path, steps):
    done = CliRunner().invoke(app, ["kl-lab", "--json", "--out", "lab.png"])
    assert done.exit_code == 0, done.stderr
    rows = by_arm(json.loads(done.stdout))
    assert {arm for arm, row in rows.items() if row["kl_to_optimum"] < 1e-3} == REACH_THE_OPTIMUM
    assert rows["none", None, False]["reward"] > 0.995
    for level in ("token", "sequence"):
        assert rows["k1-as-loss", level, False]["kl_to_reference"] > 0.99 * rows["none", None, False]["kl_to_reference"]
    assert rows["k3-as-loss", "token", False]["kl_to_optimum"] > rows["k3-as-loss", "sequence", False]["kl_to_optimum"]
    assert imread(tmp_path / "lab.png").std() > 0.05
    assert b"grpo kl-lab" in (tmp_path / "lab.png").read_bytes()  # by which it may be drawn over
    (tmp_path / "photo.png").write_text("mine")
    assert "not overwritten" in CliRunner().invoke(app, ["kl-lab", "--out", "photo.png"]).stderr


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the toy language is not beside the checkout")
def test_the_toy_language_matches_its_independent_table(steps):
    found = by_arm(run_lab(SHARED_DATA / "toy_language.json", 0.5, None))
    lines = [line for line in (SHARED_DATA / "README.md").read_text().splitlines() if line.count("|") == 7][2:]
    assert len(lines) == 13
    for line in lines:
        term, level, weighted, *figures = (cell.split()[0] if cell.strip() else None for cell in line.split("|")[1:-1])
        row = found[term, "token" if level == "either" else level, weighted == "yes"]
        ours = [row["reward"], row["kl_to_reference"], row["kl_to_optimum"]]
        count = 1 if term in ("none", "k1-as-loss") else 3  # those two never stop moving
        assert ours[:count] == pytest.approx([float(figure) for figure in figures[:count]], abs=0.005), line


def test_a_coin_by_hand(tmp_path, steps):
    (tmp_path / "coin.json").write_text(json.dumps(COIN))
    language = Language.read(tmp_path / "coin.json")
    reverse, forward = (
        convergence.converge(language, KLSettings(term=term, beta=1.0)).path[-1]
        for term in ("k1-in-reward", "k3-as-loss")
    )
    # The reference gives heads 1/4. The forward KL's optimum solves 1 + (1/4) / p − (3/4) / (1 − p) = 0.
    assert reverse.reward == pytest.approx(2.718282 / (3 + 2.718282), abs=2e-3)
    assert forward.reward == pytest.approx(0.5, abs=2e-3)


def test_a_stop_token_ends_a_response(tmp_path, monkeypatch):
    monkeypatch.setattr(convergence, "STEPS", 160)
    prompts = [{"target": 1, "counts": {"": [2, 0], "0": [0, 0]}}]
    (tmp_path / "stop.json").write_text(json.dumps(COIN | {"response_length": 2, "stop_token": 1, "prompts": prompts}))
    path = convergence.converge(Language.read(tmp_path / "stop.json"), KLSettings(term="k1-in-reward", beta=1.0)).path
    # "1" and "01" are right, with the chances 1/4 and 3/8, and "00" is wrong.
    assert (path[0].reward, path[-1].reward) == pytest.approx((5 / 8, 5 * 2.718282 / (3 + 5 * 2.718282)), abs=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"response_length": 2}, "2 counts for the prefix '0'"),
        ({"response_length": 19}, "too large"),
        ({"smoothing": 0}, "smoothing above 0"),
        ({"stop_token": 2}, "from 0 to 1"),
        ({"prompts": [{"counts": {}}]}, r"prompts\.0\.target"),
    ],
)
def test_a_bad_language_is_refused(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(COIN | change))
    with pytest.raises(InputError, match=message):
        Language.read(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "arguments", [["--beta", "0"], ["--beta", "nan"], ["--out", "missing/lab.png"], ["--language", "missing.json"]]
)
def test_bad_arguments_exit_with_2(arguments):
    done = CliRunner().invoke(app, ["kl-lab", *arguments])
    assert (done.exit_code, done.stdout, done.stderr[:6]) == (2, "", "error:")
