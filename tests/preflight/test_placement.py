"""Where processes go, how weights travel, and what `grpo check` says of memory."""

import json
import re

import pytest
from transformers import Qwen2Config

import grpo
from grpo.cluster.placement import Machine, Resources
from grpo.commands.check import parse_gpus, run_check
from grpo.config.loading import load_config
from grpo.preflight.placement import choose_transport, place
from tests.support.runs import plan_for, tiny_config
from tests.support.tiny import make_tokenizer

CPU, NODES = [Machine("here", 8, 0)], [Machine("a", 8, 0, node="a"), Machine("b", 4, 0, node="b")]
HALF, WHOLE = Resources(8, 0.5), Resources(8, 1)


def placed(machines, overrides):
    config = load_config("quickstart", overrides.split())
    placement = place(config, parse_gpus(machines) if isinstance(machines, str) else machines, True)
    return placement.learner, placement.worker, choose_transport(config, placement, "vllm")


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
        ("2x24", "", (WHOLE, WHOLE, "nccl")),
        ("2x24", "cluster.share_gpus=true", (Resources(16, 0.5), Resources(16, 0.5), "cuda-ipc")),
        ("8x80", "learner.workers=8 rollout.workers=8", (HALF, HALF, "cuda-ipc")),
        ("16x80", "learner.workers=8 rollout.workers=2 rollout.tensor_parallel=4", (WHOLE, Resources(8, 4), "nccl")),
    ],
)
def test_placement(machines, overrides, expected):
    assert placed(machines, overrides) == expected


@pytest.mark.parametrize(
    ("machines", "overrides", "message"),
    [
        ("4x80", "rollout.workers=4", "needs 5 GPUs .* has 4"),
        ("1x80", "cluster.share_gpus=false", "needs 2 GPUs .* has 1"),
        ("4x80", "learner.workers=8 rollout.workers=8", "needs 8 GPUs .* has 4"),
        ("32x80", "rollout.tensor_parallel=16", "within one machine.* have 8, 8, 8, 8"),
        ("8x80", "cluster.share_gpus=true learner.workers=2", "Make learner.workers and rollout.workers equal"),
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


@pytest.mark.parametrize(
    ("gpus", "overrides", "weights", "fits"),
    [
        ("1x24", "", 28.4, False),
        ("1x24", "lora.rank=16", 15.4, False),  # a sync needs both copies of the weights
        ("1x48", "lora.rank=16", 15.4, True),
        ("8x80", "learner.workers=8 rollout.workers=8", 3.5, True),
    ],
)
def test_check_estimates_a_7b_model_from_its_config(tiny, tmp_path, capfd, gpus, overrides, weights, fits):
    """Qwen2.5-7B has 7.616e9 parameters, of which 0.545e9 are its input embeddings. At rank 16 an adapter has 40e6."""
    (folder := tmp_path / "7b").mkdir()
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    Qwen2Config(vocab_size=152064, num_hidden_layers=28, **sizes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").symlink_to(tiny() / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    overrides = [*overrides.split(), "model.dtype=bfloat16", "learner.micro_batch_tokens=1024"]
    report = "\n".join(run_check(load_config(tiny_config(folder, tmp_path), overrides), gpus)[0])
    assert float(re.search(r"learner: .*\(weights ([\d.]+)", report)[1]) == weights
    assert "(weights 14.2" in report
    assert "weights travel by cuda-ipc" in report
    assert ("will probably not fit" not in capfd.readouterr().err) == fits
