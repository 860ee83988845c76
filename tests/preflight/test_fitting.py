"""What a run makes of its GPUs' memory, for models in the shapes of real ones."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import Qwen3Config

from benchmarks.gpu_learner import MODEL
from grpo.commands.check import parse_gpus, run_check
from grpo.config.loading import load_config
from grpo.preflight import machines
from grpo.preflight.memory import GIB, estimate
from grpo.preflight.plan import make_plan
from grpo.runs.resume import changed_settings
from grpo.runs.secrets import start_user_code
from rollout_workers.types import Phase, Turns
from tests.support.runs import plan_for, write_jsonl
from tests.support.tiny import make_tokenizer

LARGE = MODEL | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
SHAPES = {"0.6B": MODEL | {"tie_word_embeddings": True}, "8B": LARGE}
STEP = "train.prompts_per_step=16 rollout.max_new_tokens=1024"


@pytest.fixture(scope="module")
def configs(tiny, tmp_path_factory):
    """Each prompt has 100 tokens."""
    folder, found = tmp_path_factory.mktemp("shapes"), {}
    data = write_jsonl(folder / "data.jsonl", [{"prompt": f"{i:<98}."} for i in range(10)])
    for name, shape in SHAPES.items():
        Qwen3Config(**shape).save_pretrained(folder / name)
        make_tokenizer(chat=False).save_pretrained(folder / name)
        (folder / name / "model.safetensors").symlink_to(tiny() / "model.safetensors")
        (folder / name / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
        found[name] = {"model": {"name": str(folder / name)}, "data": {"train": str(data)}, "rewards": ["repetition"]}
    return found


@pytest.fixture(scope="module")
def planned(configs):
    def plan(model, gpus, overrides="", **options):
        config = load_config(configs[model], overrides.split())
        imagined = parse_gpus(gpus) if isinstance(gpus, str) else gpus
        return make_plan(config, code, training=True, hypothetical=imagined, **options)

    with start_user_code(load_config(configs["8B"])) as code:
        yield plan


def test_a_default_config_plans_for_all_eight_gpus_and_says_so_in_one_line(configs):
    lines = run_check(load_config(configs["0.6B"]), "8x80")[0]
    assert "  GPUs: 8 of 8, each for both learning and sampling, with nothing offloaded." in lines


@pytest.mark.parametrize(("side_by_side", "gpus"), [(1, 8), (3, 2), (8, 1), (20, 1)])
def test_runs_that_go_side_by_side_divide_the_gpus(planned, side_by_side, gpus):
    assert planned("0.6B", "8x80", side_by_side=side_by_side).placement.gpus == gpus


def test_by_default_a_run_leaves_out_a_gpu_of_another_kind(configs, monkeypatch):
    monkeypatch.setattr(machines, "this_machine", lambda: parse_gpus("3x80")[0])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["H100", "H100", "T400"].__getitem__)
    assert plan_for(configs["0.6B"], ["rollout.engine=transformers"]).gpu_summary().startswith("GPUs: 2 of 3, each")


def test_gpus_are_divided_if_a_shared_one_or_the_main_memory_would_be_too_small(planned):
    """A sync of the 8B model needs 15.3 GiB for the engine, beside half of the learner's 17.7."""
    small = "lora.rank=16 learner.micro_batch_tokens=1024"
    assert planned("8B", "2x26", small).gpu_summary() == "GPUs: 2 of 2, 1 for the learner and 1 for sampling."
    assert planned("8B", "2x40", small).placement.shares_gpus
    assert not planned("8B", [replace(parse_gpus("2x40")[0], memory=32 * GIB)], small).placement.shares_gpus


@pytest.mark.parametrize(
    ("gib", "more", "turns"),
    [
        # The engine has 1.1 GiB of weights, 3.1 for CUDA and its work, and a cache of 128 × 1,152 × 112 KiB = 15.8 GiB.
        # The learner has 2.2 GiB of weights, and 5.8 more between steps. At its peak it has 16.4. A plan uses 85%.
        (80, "", None),
        (40, "", Turns(Phase.SYNC, Phase.LEARN)),
        (30, "", Turns(Phase.SYNC, Phase.SYNC)),
        (22, "", Turns(Phase.LEARN, Phase.SAMPLE)),
        (12, "lora.rank=16", Turns(Phase.LEARN, Phase.SAMPLE)),
        (80, "cluster.always_offload=true", Turns(Phase.LEARN, Phase.SAMPLE)),
    ],
)
def test_a_shared_gpu_offloads_only_what_does_not_fit(planned, gib, more, turns):
    plan = planned("0.6B", f"1x{gib}", f"{STEP} {more}")
    assert plan.engine_spec.turns == turns
    assert estimate(plan).shared(turns) <= gib * GIB


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        # Half a sample's cache is 63 MiB, and its logits take 2.3. The cache has 85% of the GPU, less 2.6 GiB.
        ("1x80", "train.prompts_per_step=512", 1025),
        ("1x40", "train.prompts_per_step=512", 492),
        ("1x80", "train.prompts_per_step=512 rollout.kv_cache_gib=20", 313),
        ("1x16", "train.prompts_per_step=512", 256),
        ("1x80", "train.prompts_per_step=512 rollout.max_concurrent=100", 100),
        ("1x80", "train.prompts_per_step=512 rollout.engine_args.max_num_batched_tokens=512", 512),
        ("8x80", "train.prompts_per_step=512", 512),
        ("1x80", "train.prompts_per_step=4", 32),
    ],
)
def test_an_engine_draws_what_its_cache_holds_of_its_share_of_the_batch(planned, gpus, overrides, expected):
    assert planned("0.6B", gpus, f"rollout.max_new_tokens=1024 {overrides}").engine_spec.concurrency == expected


ONE = "train.prompts_per_step=1 rollout.group_size=1 algorithm.baseline=greedy rollout.max_new_tokens=16285"
TREES = "rollout.max_new_tokens=512 algorithm.kl.term=none"


@pytest.mark.parametrize(
    ("overrides", "allocated"),
    [
        (f"{ONE} algorithm.kl.term=none", 10.6),
        (ONE, 12.0),
        (f"{ONE} algorithm.kl.term=none lora.rank=16", 4.6),
        (TREES, 10.9),
        (f"{TREES} learner.micro_batch_tokens=4096", 9.9),
        (f"{TREES} learner.sparse_attention=false", 9.9),
    ],
)
def test_the_learners_estimate_is_at_most_a_fifth_above_what_an_h200_measured(planned, overrides, allocated):
    """The peaks are from benchmarks/gpu_learner.py on an H200. For the first, the allocator had reserved 11.7 GiB."""
    need = estimate(planned("0.6B", "1x141", overrides))
    assert 1 <= (need.learning - need.learner["process"]) / GIB / (allocated * 11.7 / 10.6) <= 1.2


def test_a_run_that_was_saved_with_a_cpus_numbers_resumes_without_a_change(configs):
    saved = load_config(configs["8B"], ["learner.workers=1", "rollout.workers=1", "rollout.max_concurrent=256"])
    assert changed_settings(saved, load_config(configs["8B"])) == []
    assert [change.effect for change in changed_settings(saved, load_config(configs["8B"], ["rollout.workers=2"]))] == [
        "rounding"
    ]
