"""How full the engine's batch is, with and without in-flight updates: `python -m benchmarks.in_flight`.

Real vLLM samples from a tiny model whose longest sample in a step is ten times as long as the median one. The batch has
`--slots` places, and a place is full in a pass of the model if a token is drawn in it. So a pass that only reads
prompts, or computes keys and values again after an update, counts as empty. There are two averages:

- over the engine's passes, which shows what the long samples cost;
- over wall time, in which the batch also counts as empty whenever the engine waits for anything.

Both leave out the first step, and the last steps, for which nothing more is drawn ahead.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import grpo
from rollout_workers.engine import ENGINES
from rollout_workers.types import EngineSpec
from rollout_workers.vllm_engine import VllmEngine

PROMPTS, GROUP_SIZE, MEDIAN = 32, 8, 32
LONG_SHARE, SHORT_MEAN, LONG_MEAN = 0.15, 38, 200  # most samples are of a short kind, and their lengths are geometric
VOCABULARY, WIDTH = 64, 64
PROMPT, STOP, SHORT, LONG = 0, 1, slice(2, 33), slice(33, 64)


def save_model(folder: Path) -> None:
    """A Markov chain in the form of a Llama. A sample's first token decides its kind, and so its chance to stop."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, eos_token_id=STOP, **sizes)).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    chances = torch.full((VOCABULARY, VOCABULARY), 1e-9)  # from the last token to the next
    chances[PROMPT, SHORT], chances[PROMPT, LONG] = (1 - LONG_SHARE) / 31, LONG_SHARE / 31
    for kind, mean in ((SHORT, SHORT_MEAN), (LONG, LONG_MEAN)):
        chances[kind, kind], chances[kind, STOP] = (1 - 1 / mean) / 31, 1 / mean
    model.model.embed_tokens.weight.copy_(torch.eye(VOCABULARY, WIDTH))
    model.lm_head.weight.copy_(chances.log().T / math.sqrt(WIDTH))  # the last norm multiplies by that root
    model.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, unk_token="t0"))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="t1").save_pretrained(folder)


def recording_engine(log: Path) -> type[VllmEngine]:
    class Recording(VllmEngine):
        """Logs when each pass began and ended, and the tokens that it drew."""

        def __init__(self, spec: EngineSpec) -> None:
            super().__init__(spec)
            step, file = self.llm.llm_engine.step, log.open("w", buffering=1)

            def recorded() -> Any:
                start, before, results = time.time(), self.tokens_drawn, step()
                print(start, time.time(), self.tokens_drawn - before, file=file)
                return results

            self.llm.llm_engine.step = recorded

    return Recording


def measure(folder: Path, slots: int, steps: int, staleness: int, in_flight: bool) -> str:
    run, log, ends = folder / f"run-{slots}-{staleness}-{in_flight}", folder / "passes.txt", list[float]()
    ENGINES["vllm"] = recording_engine(log)
    rollout = {"group_size": GROUP_SIZE, "max_new_tokens": 10 * MEDIAN, "max_concurrent": slots, "threads": 1}
    config = {
        "model": {"name": str(folder / "model"), "dtype": "float32"},
        "data": {"chat": False},
        "rewards": [{"function": lambda completion_ids: completion_ids[0] % 2}],
        "rollout": rollout | {"engine": "vllm", "in_flight": in_flight},
        "learner": {"threads": 1},
        "algorithm": {"kl": {"term": "none"}},
        "train": {"steps": 1 + steps + staleness, "prompts_per_step": PROMPTS, "learning_rate": 0.0},
        "max_staleness": staleness,
        "output_dir": str(run),
    }

    def after_step(_: dict[str, Any]) -> bool:
        ends.append(time.time())
        return len(ends) > steps

    result = grpo.train(config, data=[{"prompt": "t0"}] * PROMPTS, callbacks=[after_step])
    start, end, tokens = np.loadtxt(log).T
    seconds, counted = ends[-1] - ends[0], (start >= ends[0]) & (end <= ends[-1])
    full = tokens[counted] / slots
    files = sorted(run.glob("samples/step-*"))
    lengths = [[json.loads(line)["length"] for line in path.read_text().splitlines()] for path in files]
    return (
        f"{slots=} max_staleness={staleness} {in_flight=}: full over passes {full.mean():.0%}, over wall time "
        f"{full @ (end - start)[counted] / seconds:.0%}; {tokens[counted].sum() / seconds:,.0f} tokens/s; "
        f"{seconds / steps:.2f} s a step, of which the learner works "
        f"{fmean(row['time/learn'] for row in result.metrics[1:]):.2f} s; "
        f"longest over median {fmean(max(each) / median(each) for each in lengths):.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=128, help=f"a step has {PROMPTS * GROUP_SIZE} samples")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--without", type=int, nargs="*", default=[0, 1], help="values of max_staleness")
    parser.add_argument("--in-flight", type=int, nargs="*", default=[2, 4], help="values of max_staleness")
    options = parser.parse_args()
    cases = [(each, False) for each in options.without] + [(each, True) for each in options.in_flight]
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"))
        for case in cases:
            print(measure(Path(folder), options.slots, options.steps, *case), flush=True)


if __name__ == "__main__":
    main()
