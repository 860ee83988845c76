"""A rollout worker is killed in the middle of a batch of episodes."""

import signal

import pytest

import grpo
from rollout_workers.engine import ENGINES
from tests.support.episodes import game_config
from tests.support.faults import mortal_engine
from tests.support.runs import needs_vllm, read_jsonl

pytestmark = [pytest.mark.slow, needs_vllm]


@pytest.mark.parametrize("reproducible", [True, False])
def test_the_turns_of_a_lost_worker_are_drawn_again(tiny, tmp_path, monkeypatch, notes, reproducible):
    config = game_config(tiny(), tmp_path)
    overrides = ["rollout.workers=2", f"environment.reproducible={reproducible}"]
    expected = grpo.train(config, [*overrides, f"output_dir={tmp_path}/steady"])
    monkeypatch.setitem(ENGINES, "vllm", mortal_engine(tmp_path, {1: ("generate", signal.SIGKILL)}))
    result = grpo.train(config, overrides)
    assert any("Starting another" in note for note in notes)
    ours, theirs = (read_jsonl(run.output_dir / "samples" / "step-000002.jsonl") for run in (result, expected))
    assert ours == theirs
