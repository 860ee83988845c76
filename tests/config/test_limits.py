"""A number that no run could use is refused at once."""

import pytest

from grpo import InputError
from grpo.cluster.placement import Machine
from grpo.config.loading import load_config
from grpo.preflight.placement import placements

pytestmark = pytest.mark.quick

KEYS = [
    *("train.prompts_per_step", "train.epochs", "eval.samples", "learner.workers", "learner.threads", "lora.rank"),
    *(f"rollout.{key}" for key in ("workers", "tensor_parallel", "threads", "group_size", "max_new_tokens")),
]


@pytest.mark.parametrize("key", KEYS)
def test_a_billion_is_refused_with_the_bound(key):
    with pytest.raises(InputError, match=rf"{key}: should be less than or equal to \d+, but is 1000000000"):
        load_config("quickstart", {key: 10**9})


def test_the_samples_of_a_step_are_bounded_too():
    load_config("quickstart", {"train.prompts_per_step": 8192, "rollout.group_size": 512})
    with pytest.raises(InputError, match="100,000,000 samples a step, over the limit"):
        load_config("quickstart", {"train.prompts_per_step": 100_000, "rollout.group_size": 1000})


def test_more_processes_than_the_memory_could_start_are_refused():
    machines = [Machine("this machine", 2, 16 * 2**30)]
    assert placements(load_config("quickstart", {"rollout.workers": 8}), machines, True)[0].worker.threads == 1
    with pytest.raises(InputError, match="1,001 processes"):
        placements(load_config("quickstart", {"rollout.workers": 1000}), machines, True)
