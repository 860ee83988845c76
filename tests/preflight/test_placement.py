"""Where processes go, how weights travel, and what `grpo check` says of memory."""

import json
import re
from dataclasses import replace

import pytest
from transformers import Qwen2Config

import grpo
from grpo.cluster.placement import Machine, Resources
from grpo.commands.check import parse_gpus, run_check
from grpo.config.loading import load_config
from grpo.preflight.placement import placements, with_transports
from tests.support.runs import plan_for, tiny_config
from tests.support.tiny import make_tokenizer

CPU, NODES = [Machine("here", 8, 0)], [Machine("a", 8, 0, node="a"), Machine("b", 4, 0, node="b")]
HALF, WHOLE = Resources(8, 0.5), Resources(8, 1)


def first_choice(machines, overrides, with_learner=True, gpus=0):
    config = load_config("quickstart", overrides.split())
    found = placements(config, parse_gpus(machines) if isinstance(machines, str) else machines, with_learner, gpus)
    return with_transports(config, found, "vllm")[0]


def placed(machines, overrides):
    placement, transport = first_choice(machines, overrides)
    return placement.learner, placement.worker, transport


@pytest.mark.parametrize(
    ("machines", "overrides", "expected"),
    [
        (CPU, "rollout.workers=2", (Resources(8), Resources(4), "object-store")),
        (CPU, "learner.workers=3 cluster.share_gpus=true", (Resources(2), Resources(8), "object-store")),
        (CPU, "max_staleness=1 rollout.workers=2", (Resources(4), Resources(2), "object-store")),
        (NODES, "rollout.workers=2", (Resources(4, 0, 4), Resources(4, 0, 4), "object-store")),
        (NODES, "learner.threads=7", (Resources(7, 0, 7), Resources(4, 0, 4), "object-store")),
        ("1x24", "", (HALF, HALF, "cuda-ipc")),
        ("1x24", "sync.transport=object-store", (HALF, HALF, "object-store")),
        ("2x24", "", (HALF, HALF, "cuda-ipc")),
        ("2x24", "learner.workers=1 rollout.workers=1", (WHOLE, WHOLE, "nccl")),
        ("2x24", "cluster.share_gpus=true learner.workers=1", (Resources(16, 0.5), Resources(16, 0.5), "cuda-ipc")),
        ("8x80", "learner.workers=8 rollout.workers=8", (HALF, HALF, "cuda-ipc")),
        ("16x80", "learner.workers=8 rollout.workers=2 rollout.tensor_parallel=4", (WHOLE, Resources(8, 4), "nccl")),
    ],
)
def test_placement(machines, overrides, expected):
    assert placed(machines, overrides) == expected


@pytest.mark.parametrize(
    ("machines", "overrides", "ranks", "workers", "gpus"),
    [
        ("8x80", "", 8, 8, 8),
        ("3x80", "", 3, 3, 3),
        ("32x80", "train.prompts_per_step=64", 32, 32, 32),
        ("8x80", "train.prompts_per_step=6", 6, 6, 6),
        ("8x80", "train.prompts_per_step=2", 2, 2, 4),
        ("8x80", "train.minibatches=8 rollout.group_size=2", 2, 6, 8),
        ("8x80", "max_staleness=1", 4, 4, 8),
        ("8x80", "cluster.share_gpus=false", 4, 4, 8),
        ("8x80", "sync.transport=nccl", 4, 4, 8),
        ("8x80", "rollout.tensor_parallel=2", 4, 2, 8),
        ("12x80", "rollout.tensor_parallel=8", 4, 1, 12),
        ("8x80", "learner.workers=2", 2, 6, 8),
        ("8x80", "learner.workers=8", 8, 8, 8),
        ("8x80", "rollout.workers=3", 5, 3, 8),
        ("8x80", "learner.workers=2 rollout.workers=2", 2, 2, 4),
    ],
)
def test_a_run_takes_the_gpus_that_its_batch_can_feed(machines, overrides, ranks, workers, gpus):
    placement, _ = first_choice(machines, overrides)
    assert (placement.ranks, placement.workers, placement.gpus) == (ranks, workers, gpus)


def test_an_evaluation_samples_on_every_gpu_and_a_run_leaves_those_of_other_jobs():
    assert first_choice("8x80", "cluster.share_gpus=true", with_learner=False)[0].workers == 8
    assert first_choice("16x80", "", gpus=5)[0].gpus == 5
    assert first_choice("16x80", "max_staleness=1", gpus=1)[0].gpus == 2


@pytest.mark.parametrize(
    ("machines", "overrides", "message"),
    [
        ("4x80", "learner.workers=1 rollout.workers=4", "needs 5 GPUs .* has 4"),
        ("1x80", "cluster.share_gpus=false", "needs 2 GPUs .* has 1"),
        ("4x80", "learner.workers=8 rollout.workers=8", "needs 8 GPUs .* has 4"),
        ("32x80", "rollout.tensor_parallel=16", "within one machine.* have 8, 8, 8, 8"),
        (
            "8x80",
            "cluster.share_gpus=true learner.workers=2 rollout.workers=1",
            "Make learner.workers and rollout.workers equal",
        ),
        ("1x80", "max_staleness=1", "on shared GPUs they must take turns"),
        ("1x80", "sync.transport=nccl", "needs vLLM on GPUs of its own.* will use cuda-ipc"),
        (CPU, "sync.transport=cuda-ipc", "will use object-store"),
        (NODES, "learner.threads=9", "1 × 9 CPUs .* have 8, 4"),
        ([], "", "nodes have none"),
        ("eight", "", "such as 8x80"),
        (CPU, "cluster.address=ray://head:10001", "ray job submit"),
        (CPU, "lora.targets=[q_proj]", "no effect without lora.rank"),
        (CPU, "lora.rank=4 algorithm.reference.refresh_every=2", "frozen base"),
    ],
)
def test_what_cannot_be_placed_is_refused_at_once(machines, overrides, message):
    with pytest.raises(grpo.InputError, match=message):
        placed(machines, overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lora.rank=4 lora.targets=[qproj]", "lora.targets: .*qproj.*Choose among: down_proj, gate_proj"),
        ("lora.rank=4 lora.targets=[q_proj,vproj]", "no linear layer called 'vproj'"),
        ("lora.rank=4 lora.targets=[lm_head]", "no linear layer called 'lm_head'"),
        ("rollout.tensor_parallel=2 rollout.engine=transformers", "needs vLLM"),
        ("rollout.tensor_parallel=3", "Choose one of: 1, 2|needs vLLM|needs 4 GPUs"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused_before_it_loads(tiny, tmp_path, overrides, message):
    with pytest.raises(grpo.InputError, match=message):
        plan_for(tiny_config(tiny(), tmp_path), overrides.split())


@pytest.fixture
def config_7b(tiny, tmp_path):
    """Qwen2.5-7B has 7.616e9 parameters, of which 0.545e9 are its input embeddings. At rank 16 an adapter has 40e6."""
    (folder := tmp_path / "7b").mkdir()
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    Qwen2Config(vocab_size=152064, num_hidden_layers=28, **sizes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").symlink_to(tiny() / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    common = ["model.dtype=bfloat16", "learner.micro_batch_tokens=1024"]
    return lambda overrides: load_config(tiny_config(folder, tmp_path), [*overrides.split(), *common])


@pytest.mark.parametrize(
    ("gpus", "overrides", "weights", "fits"),
    [
        ("1x24", "", 28.4, False),
        ("1x24", "lora.rank=16", 15.4, False),  # a sync needs both copies of the weights
        ("1x48", "lora.rank=16", 15.4, True),
        ("8x80", "learner.workers=8 rollout.workers=8", 3.5, True),
    ],
)
def test_check_estimates_a_7b_model_from_its_config(config_7b, capfd, gpus, overrides, weights, fits):
    report = "\n".join(run_check(config_7b(overrides), gpus)[0])
    assert float(re.search(r"learner: .*\(weights ([\d.]+)", report)[1]) == weights
    assert "(weights 14.2" in report
    assert "weights travel by cuda-ipc" in report
    assert ("will probably not fit" not in capfd.readouterr().err) == fits


@pytest.mark.parametrize(
    ("gpus", "overrides", "offloaded"),
    [
        # The learner has 12 bytes for each parameter, and a reference of 2, with its embeddings in float32: 100.3 GiB.
        # In vLLM a layer has 31.5, 24.5, 259 and 129.5 MiB, which come to 832 once rounded. The embeddings and the
        # head take 2 GiB each, so an engine has 28 × 832 MiB + 4 GiB = 26.75 GiB, and its sampler 8 MiB for 8 samples.
        ("8x80", "learner.workers=8 rollout.workers=8", [100.3, 8 * 26.758]),
        ("16x80", "learner.workers=16 rollout.workers=16", [100.3 / 2, 8 * 26.758]),
        ("8x80", "learner.workers=8 rollout.workers=8 rollout.engine=transformers", [100.3, 8 * 14.185]),
        ("8x80", "learner.workers=4 rollout.workers=4", []),
    ],
)
def test_check_estimates_what_shared_gpus_offload_to_each_machine(config_7b, notes, gpus, overrides, offloaded):
    report = "\n".join(run_check(config_7b(f"{overrides} cluster.always_offload=true"), gpus)[0])
    assert "peak for the main memory" in report
    assert list(map(float, re.findall(r"offloaded \w+ ([\d.]+)", report))) == pytest.approx(offloaded, abs=0.1)
    assert not [note for note in notes if "main memory" in note]


@pytest.mark.parametrize(("gib", "fits"), [(128, False), (256, True)])
def test_check_warns_of_too_little_main_memory(config_7b, monkeypatch, notes, gib, fits):
    machine = replace(parse_gpus("8x80")[0], name="this machine", memory=gib * 2**30)
    monkeypatch.setattr("grpo.preflight.machines.this_machine", lambda: machine)
    lines = run_check(config_7b("cluster.share_gpus=true cluster.always_offload=true rollout.engine=transformers"))[0]
    assert any("the peak for the main memory of this machine" in note for note in notes) != fits
    assert ("but memory" in lines[-1] or "Memory stands" in "".join(lines)) != fits
