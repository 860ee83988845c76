"""One run of TRL's GRPO trainer, logged as ours is: `python -m benchmarks.speed.trl_run JOB FOLDER STEPS [turns]`."""

import json
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset, Image
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation
from vllm import SamplingParams

from rewards.builtin.math_reward import Math
from rewards.builtin.text import Regex
from rollout_workers.vision import part_of


class Recorder(TrainerCallback):
    """Learning is all but the sampling and the reward. So it includes the reference's pass, which lies between them."""

    def __init__(self, metrics: Path, stops: list[int], regex: dict[str, Any] | None) -> None:
        """With the settings of a `regex`, that is the reward."""
        self.metrics, self.stops, self.math = metrics, stops, Math(require_box=False)
        self.regex = Regex(**regex) if regex else None
        self.row: dict[str, float] = {}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def timing(self, generate: Callable[..., Any], *arguments: Any) -> Any:
        result = generate(*arguments)
        self.row = {"time/sample": time.perf_counter() - self.start}
        return result

    def reward(self, completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> Any:
        start = time.perf_counter()
        texts = (each if isinstance(each, str) else each[0]["content"] for each in completions)
        samples = zip(texts, completion_ids, answer, strict=True)
        rewards = [self.score(*sample) for sample in samples]
        self.row |= {
            "reward/mean": fmean(reward or 0 for reward in rewards),
            "length/mean": fmean(map(len, completion_ids)),
            "time/reward": time.perf_counter() - start,
        }
        return [float(reward or 0) for reward in rewards]

    def score(self, text: str, ids: list[int], gold: str) -> float | None:
        return self.regex(text, gold) if self.regex else ids[-1] in self.stops and self.math(text, gold)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.start
        learn = seconds - self.row["time/sample"] - self.row["time/reward"]
        with self.metrics.open("a") as file:
            print(json.dumps(self.row | {"time/learn": learn, "time/step": seconds}), file=file)


class Evaluation(TrainerCallback):
    """One greedy sample for each held-out prompt, straight from TRL's engine. TRL's own would also compute a loss."""

    def __init__(self, trainer: Any, job: dict[str, Any], recorder: Recorder) -> None:
        self.trainer, self.job, self.recorder = trainer, job, recorder

    def on_step_end(self, *_: Any, **__: Any) -> None:
        trainer, job, step = self.trainer, self.job, self.trainer.state.global_step
        if step % job["eval_every"]:
            return
        trainer.vllm_generation.sync_weights()
        trainer._last_loaded_step = step  # so that the next step need not sync again
        greedy = SamplingParams(temperature=0, max_tokens=job["settings"]["max_completion_length"])
        prompts, answers = zip(*job["held_out"], strict=True)
        results = trainer.vllm_generation.llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)
        samples = zip((result.outputs[0] for result in results), answers, strict=True)
        passed = [each.finish_reason == "stop" and self.recorder.math(each.text, gold) == 1 for each, gold in samples]
        with self.recorder.metrics.with_name("eval.jsonl").open("a") as file:
            print(json.dumps({"step": step, "pass@1": fmean(passed)}), file=file)


class Turns(TrainerCallback):
    """Stops the process after its first step, to take turns with another trainer."""

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step == 1:
            signal.raise_signal(signal.SIGSTOP)


def mend_sync(trainer: Any) -> None:
    """TRL's own fails on a CPU, where vLLM repacks the weights."""
    llm = trainer.vllm_generation.llm

    def sync_weights() -> None:
        weights = (item for item in trainer.model.state_dict().items() if not part_of(item[0]))  # no frozen tower
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        llm.reset_prefix_cache()

    trainer.vllm_generation.sync_weights = sync_weights


def main() -> None:
    job, folder = json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2])
    folder.mkdir()
    job["settings"]["max_steps"] = int(sys.argv[3])
    recorder = Recorder(folder / "metrics.jsonl", job["stops"], job["regex"])
    config, rows = GRPOConfig(output_dir=str(folder), **job["settings"]), Dataset.from_list(job["rows"])
    processor, for_images = None, {}
    if (settings := job["processor_kwargs"]) is not None:
        rows, processor = (
            rows.cast_column("image", Image("RGB")),
            AutoProcessor.from_pretrained(job["model"], **settings),
        )
        for_images = {"mm_processor_kwargs": settings, "skip_mm_profiling": True, "mm_processor_cache_gb": 0.25}
    if config.use_vllm:  # TRL has no setting for these, and vLLM would sample in the checkpoint's dtype
        vllm_generation.LLM = partial(vllm_generation.LLM, dtype=job["dtype"], **for_images)
    trainer = GRPOTrainer(job["model"], recorder.reward, config, rows, processing_class=processor, callbacks=[recorder])
    for name, parameter in trainer.model.named_parameters():
        parameter.requires_grad_(not part_of(name))  # its tower is frozen, as ours is
    trainer._generate = partial(recorder.timing, trainer._generate)
    if config.use_vllm and config.use_cpu:
        mend_sync(trainer)
    if job["held_out"]:
        trainer.add_callback(Evaluation(trainer, job, recorder))
    if "turns" in sys.argv[4:]:
        trainer.add_callback(Turns())
    trainer.train()
    trainer.save_model(str(folder / "model"))


if __name__ == "__main__":
    main()
