"""Under each of the scheduler's policies, a worker that is lost costs no sample and changes none."""

import signal

import pytest

import grpo
from rollout_workers.engine import ENGINES
from tests.support.episodes import game_config
from tests.support.faults import mortal_engine
from tests.support.runs import needs_vllm, read_jsonl, tiny_config
from tests.support.survival import outcome

pytestmark = [pytest.mark.slow, needs_vllm]
# Where timing decides which weights draw a sample, they stand still.
POLICIES = {
    "lockstep": [],
    "streaming": ["environment.reproducible=false", "train.learning_rate=0"],
    "ahead": ["max_staleness=1", "train.learning_rate=0"],
    "in-flight": ["max_staleness=2", "rollout.in_flight=true", "train.learning_rate=0"],
}


def drawn(result):
    files = sorted(result.output_dir.glob("samples/*"))
    return [[(row["row"], row["completion_ids"], row["reward"]) for row in read_jsonl(path)] for path in files]


@pytest.mark.parametrize(
    ("make", "policy"),
    [(tiny_config, policy) for policy in POLICIES if policy != "streaming"]
    + [(game_config, name) for name in POLICIES],
)
def test_its_turns_are_drawn_again(tiny, tmp_path, monkeypatch, notes, make, policy):
    config = make(tiny(max_position_embeddings=2048), tmp_path)
    overrides = ["rollout.workers=2", "train.steps=6", "eval.every=3", *POLICIES[policy]]
    in_lockstep = [each for each in overrides if not each.startswith(("max_staleness", "rollout.in_flight"))]
    steady = grpo.train(config, [*in_lockstep, f"output_dir={tmp_path}/steady"])
    faults = {0: ("draw", signal.SIGKILL), 2: ("receive", signal.SIGKILL)}
    faults |= {3: ("draw", signal.SIGSTOP)} if make is tiny_config else {1: ("draw", signal.SIGKILL)}
    monkeypatch.setitem(ENGINES, "vllm", mortal_engine(tmp_path, faults))
    result = grpo.train(config, [*overrides, "recovery.heartbeat_timeout=8"])
    assert len(list(tmp_path.glob("struck-*"))) == 3 <= sum("Starting another" in note for note in notes)
    assert drawn(result) == drawn(steady)
    if policy == "lockstep":
        assert outcome(result.output_dir) == outcome(steady.output_dir)
