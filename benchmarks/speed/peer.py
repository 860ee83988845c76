"""Prints the job that makes TRL do a config's work: `python -m benchmarks.speed.peer CONFIG [k=v…]`."""

import json
import sys
from typing import Any

from grpo.config.loading import load_config
from grpo.data.order import PromptOrder
from grpo.data.prompts import Prompt
from grpo.preflight.memory import GIB, estimate
from grpo.preflight.plan import make_plan
from grpo.preflight.types import Plan
from grpo.runs.secrets import start_user_code


def describe(plan: Plan) -> dict[str, Any]:
    config, train = plan.config, plan.config.train
    stream = PromptOrder([share.prompts for share in plan.train], [None], train.seed)
    prompts = stream.take(train.steps * train.prompts_per_step)
    tokenizer, dtype = plan.model.tokenizer, plan.engine_spec.dtype
    texts = [tokenizer.decode(prompt.token_ids) for prompt in prompts]
    rows = [{"prompt": text, "answer": p.problem.answer} for text, p in zip(texts, prompts, strict=True)]
    if vision := plan.engine_spec.vision:
        rows = [with_image(plan, prompt) for prompt in prompts]
    for ids, prompt in zip(tokenizer(texts)["input_ids"], prompts, strict=True):
        if ids != list(prompt.token_ids):
            sys.exit(f"TRL would see other tokens for {prompt.problem.origin}.")
    need, on_cpu = estimate(plan), plan.placement.device == "cpu"
    settings = {
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": dtype == "bfloat16",  # products in bfloat16 from weights in float32, as ours are
        "use_cpu": on_cpu,
        "vllm_max_model_length": max(512, plan.engine_spec.max_length),
        "num_generations": config.rollout.group_size,
        "max_completion_length": config.rollout.max_new_tokens,
        "beta": config.algorithm.kl.beta,
        "loss_type": "grpo",
        "use_bias_correction_kl": False,
        "max_steps": train.steps,
        "learning_rate": train.learning_rate,
        "lr_scheduler_type": train.schedule,
        "seed": train.seed,
        "shuffle_dataset": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if not on_cpu:  # a cache that holds the whole batch, as ours does, with room for vLLM's own estimate
        settings["vllm_gpu_memory_utilization"] = (need.sampling + 2 * GIB) / plan.placement.gpu_memory
    return {
        "estimate": (need.everything if on_cpu else need.shared(plan.engine_spec.turns)) / GIB,
        "hardware": "a CPU." if on_cpu else f"{plan.placement.machines[0].gpu_name}. {plan.gpu_summary()}",
        "regex": config.rewards[0].arguments() if config.rewards[0].name == "regex" else None,
        "model": plan.engine_spec.model,
        "stops": plan.sampling.stop_token_ids,
        "rows": rows,
        "processor_kwargs": vision and vision.processor_kwargs,
        "dtype": dtype,
        "held_out": [(list(p.token_ids), p.problem.answer) for each in plan.held_out for p in each.prompts],
        "eval_every": config.eval.every,
        "prompt_ids": [list(prompt.token_ids) for prompt in prompts],
        "samples": train.prompts_per_step * config.rollout.group_size,
        "settings": settings,
    }


def with_image(plan: Plan, prompt: Prompt) -> dict[str, Any]:
    """TRL takes a chat, and puts the image in front of its text."""
    ((message,), (picture,)) = plan.conversations.encoder.messages(prompt.problem), prompt.problem.shown
    asked = message | {"content": message["content"].removeprefix(repr(picture))}
    return {"prompt": [asked], "image": str(picture), "answer": prompt.problem.answer}


def planned(source: str, overrides: list[str]) -> Plan:
    config = load_config(source, overrides)
    with start_user_code(config) as code:
        plan = make_plan(config, code, training=True)
    plan.model.fetch_weights()
    return plan


if __name__ == "__main__":
    print(json.dumps(describe(planned(sys.argv[1], sys.argv[2:]))))
