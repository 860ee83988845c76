# Countdown: reach a target with the given numbers. The data has no prompt and no gold.
#   bin/grpo train examples/countdown/config.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: puzzles.jsonl
  eval_fraction: 0.25
  prompt_template: "Make {target} from {nums}."
  system_prompt: Use each number once, with + - * or /.
  examples:
    - {prompt: "Make 9 from [2, 3, 4].", completion: "<answer>2 + 3 + 4</answer>"}
    - {prompt: "Make 7 from [5, 6, 4].", completion: "<answer>5 + 6 - 4</answer>"}
    - {prompt: "Make 17 from [3, 5, 2].", completion: "<answer>3 * 5 + 2</answer>"}
rewards: [reward.py:solves]
rollout: {max_new_tokens: 20, group_size: 8}
train: {steps: 20, prompts_per_step: 8, learning_rate: 1e-5}
eval: {every: 10}
