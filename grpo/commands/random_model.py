"""A random Qwen3 with prompts and a reward, for trying a machine without a download."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

TINY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
PAID = "[02468]$"  # about half of the samples end like this


def save_random_model(folder: Path | str, shape: dict[str, int]) -> None:
    """Its tokens are the words w1, w2 and so on. It is saved as published models are: in bfloat16, with a tied head."""
    torch.manual_seed(0)
    config = Qwen3Config(**shape, tie_word_embeddings=True, eos_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}" if i else "<end>": i for i in range(config.vocab_size)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>").save_pretrained(folder)


def write_task(folder: Path, shape: dict[str, int], prompts: int, prompt_tokens: int, **sections: Any) -> Path:
    """Saves a model, its data and their config in the folder, and returns the config's path."""
    save_random_model(folder / "model", shape)
    rng, ids = random.Random(0), range(1, shape["vocab_size"])
    rows = ({"prompt": " ".join(f"w{i}" for i in rng.choices(ids, k=prompt_tokens))} for _ in range(prompts))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": {"name": str(folder / "model")},
        "data": {"train": str(folder / "prompts.jsonl")},
        "rewards": [{"name": "regex", "pattern": PAID, "compare": False}],
    }
    (path := folder / "config.yaml").write_text(json.dumps(config | sections))
    return path
