"""A real run's learner and engine, handed to a test at the moment of the self-test."""

import pytest

import grpo
from grpo.errors import RunError
from grpo.learner.learner import Learner
from grpo.sync.check import SyncCheck
from rollout_workers.engine import ENGINES
from tests.support.faults import OmittingEngine, ScoringEngine


class DoneError(Exception):
    pass


def at_self_test(config, overrides, monkeypatch, engine, action):
    """Calls `action` with the run's SyncCheck and the real self-test, and then ends the run."""
    self_test = SyncCheck.self_test

    def instead(check, has_adapter):
        action(check, lambda: self_test(check, has_adapter))
        raise DoneError

    with monkeypatch.context() as patch:
        patch.setitem(ENGINES, "vllm", engine)
        patch.setattr(SyncCheck, "self_test", instead)
        with pytest.raises(DoneError):
            grpo.train(config, overrides)


def with_sync(config, overrides, monkeypatch, action):
    at_self_test(config, overrides, monkeypatch, ScoringEngine, lambda check, _: action(check.sync))


def fail_without_each_tensor(config, overrides, monkeypatch, tied=False):
    """Returns the self-test's message for each tensor that a sync sends, when that one is left out."""
    failures = {}

    def leave_out_each(check, self_test):
        (worker,) = check.pool.workers
        self_test()
        sent = worker.call(OmittingEngine.omit, ()).result()
        heads = [name for name in sent if tied and name.endswith("lm_head.weight")]  # the embeddings' second name
        for name in (name for name in sent if name not in heads):
            worker.call(OmittingEngine.omit, [name, *(heads if "embed_tokens" in name else [])]).result()
            with pytest.raises(RunError, match="self-test failed: these tensors") as failure:
                self_test()
            failures[name] = str(failure.value)
            worker.call(OmittingEngine.omit, ()).result()
            check.sync.on_learner(Learner.restore)
            check.sync.push(0)
        self_test()  # so each failure was that tensor's doing

    at_self_test(config, overrides, monkeypatch, OmittingEngine, leave_out_each)
    return failures
