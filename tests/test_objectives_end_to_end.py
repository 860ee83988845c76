"""The objective's settings through the real pipeline: Ray, vLLM and the learner."""

import itertools
import json
import math

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import grpo
from grpo.config.algorithm import KLSettings
from grpo.config.presets import PRESETS
from grpo.experiments.kl_lab.convergence import Language, arms, converge
from tests.support.runs import needs_vllm, read_jsonl, tiny_config, unexplained, write_jsonl
from tests.support.tiny import make_model

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]


def test_many_settings_at_once(tiny, tmp_path, capfd):
    config = tiny_config(tiny(), tmp_path)
    config["algorithm"] = {
        "name": "dapo",
        "entropy_bonus": 0.01,
        "kl": {"term": "exact-as-loss", "schedule": "adaptive", "target": 1e-3},
        "reference": {"refresh_every": 2, "mix": 0.5},
        "mismatch": {"correction": "truncate"},
    }
    result = grpo.train(config, ["rollout.group_size=2", "train.steps=4", "train.minibatches=3"])
    assert "note: exact-as-loss by token is slightly biased" in capfd.readouterr().err
    assert unexplained(result.metrics[0]) == []
    assert [row["kl/beta"] for row in result.metrics[:3]] == pytest.approx([0.04, 0.04 * 0.98, 0.04 * 0.98 * 1.02])
    assert [row["mismatch/weight"] for row in result.metrics] == pytest.approx([1] * 4, abs=1e-4)
    assert sum(row["groups/replaced"] for row in result.metrics) > 0
    for row in result.metrics:
        samples = read_jsonl(result.output_dir / "samples" / f"step-{row['step']:06}.jsonl")
        replaced = [sample["reward"] for sample in samples if sample["replaced"]]
        assert len(samples) - 6 == len(replaced) == 2 * row["groups/replaced"]
        assert replaced[0::2] == replaced[1::2]


@pytest.mark.slow
def test_plugins_train_on_equal_rewards_and_resume(tiny, tmp_path, notes):
    """Every sample is paid 1, and the advantage favours the short ones. It asks for a greedy sample too."""
    file = tmp_path / "mine.py"
    file.write_text("def advantage(rewards, lengths, greedy): return rewards * greedy * (lengths < 6)\n")
    config = tiny_config(tiny(), tmp_path) | {"rewards": [lambda completion: 1.0]}
    config["algorithm"] = {
        "baseline": "greedy",
        "advantage": f"{file}:advantage",
        "surrogate": lambda policy, advantages: -advantages * policy,
        "kl": {"term": lambda policy, reference: policy - reference, "place": "reward", "enters": "after-scaling"},
    }
    config["rollout"]["group_size"] = 32
    first = grpo.train(config, ["train.steps=3"])
    assert unexplained(first.metrics[0]) == []
    assert [(row["groups/equal_fraction"], row["greedy/reward"]) for row in first.metrics] == [(1, 1)] * 3
    file.write_text(file.read_text() + "# edited")
    metrics = grpo.train(config, ["train.steps=4"], resume=True).metrics
    assert metrics[-1]["truncated/fraction"] < metrics[0]["truncated/fraction"] - 0.2
    assert [note for note in notes if "teach nothing" in note] == []
    assert any(note.startswith("algorithm.advantage: its content has changed") for note in notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        *({"name": name} for name in PRESETS),
        *({"kl": arm.model_dump(exclude_unset=True)} for arm in arms(beta=0.04)),
    ],
    ids=str,
)
def test_every_preset_and_term_learns(tiny, tmp_path, algorithm):
    config = tiny_config(tiny(), tmp_path) | {"algorithm": algorithm}
    if algorithm.get("name") == "gdpo":
        config["rewards"].append({"name": "repetition", "unit": "tokens", "weight": 0.1})
    result = grpo.train(config, ["train.steps=12", "train.epochs=2", "train.learning_rate=1e-3"])
    assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"] + 0.15
    assert all(math.isfinite(value) for row in result.metrics for value in row.values())
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-4


VOCABULARY, LENGTH, BETA = 4, 3, 0.5
PROMPT = (0, 1)  # with rotary positions alone, a model cannot tell "0" from "0 0"


def prefix_table(folder):
    """[1, prefixes, vocabulary] log-probs after the prompt, in the order that `Language` has."""
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    prefixes = [p for n in range(LENGTH) for p in itertools.product(range(VOCABULARY), repeat=n)]
    return (
        torch.stack([model(torch.tensor([[*PROMPT, *p]])).logits[0, -1] for p in prefixes])[None]
        .double()
        .log_softmax(-1)
    )


@pytest.mark.slow
@pytest.mark.parametrize("term", ["k1-in-reward", "k3-as-loss"])
def test_where_a_term_takes_a_transformer_whose_responses_can_be_enumerated(tmp_path, term):
    """64 responses and no stop token. docs/kl.md explains the tolerances."""
    folder = tmp_path / "start"
    make_model(
        "llama", vocab_size=VOCABULARY, intermediate_size=256, bos_token_id=None, eos_token_id=None
    ).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    (tmp_path / "sums.py").write_text(f"def hit(completion_ids): return sum(completion_ids) % {VOCABULARY} == 1")
    kl = {"term": term, "beta": BETA}
    config = {
        "model": {"name": folder, "dtype": "float32"},
        "data": {"train": write_jsonl(tmp_path / "train.jsonl", [{"prompt": "{} {}".format(*PROMPT)}])},
        "rewards": [{"function": f"{tmp_path}/sums.py:hit"}],
        "rollout": {"group_size": 128, "max_new_tokens": LENGTH},
        "algorithm": {"baseline": "leave-one-out", "scale": "none", "aggregation": "constant", "kl": kl},
        "train": {"steps": 400, "prompts_per_step": 2, "learning_rate": 3e-4, "schedule": "linear"},
        "output_dir": tmp_path / "run",
    }
    trained = prefix_table(grpo.train(config).model_dir)

    language = Language.from_weights(prefix_table(folder).exp(), LENGTH, [1])
    start, end = (language.token_logprobs(table).sum(-1).exp() for table in (language.reference, trained))
    optimum = start * (language.rewards / BETA).exp()
    optimum /= optimum.sum()
    before, after = (float((p * (p / optimum).log()).sum()) for p in (start, end))
    reward, predicted = float((end * language.rewards).sum()), converge(language, KLSettings(**kl)).path[-1]
    print(json.dumps({"term": term, "before": before, "after": after, "reward": reward, "lab": vars(predicted)}))
    assert before > 0.3
    assert after < 0.01 if term == "k1-in-reward" else after > 0.04
    assert after == pytest.approx(predicted.kl_to_optimum, abs=0.03)
    assert reward == pytest.approx(predicted.reward, abs=0.03)
