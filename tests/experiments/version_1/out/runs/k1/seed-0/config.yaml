model:
  name: ../../../../base
  reference: null
  trust_remote_code: false
  dtype: auto
data:
  train: ../../../../train.jsonl
  eval: ../../../../eval.jsonl
  eval_fraction: null
  subset: null
  train_split: train
  eval_split: test
  encoding: null
  prompt_field: null
  answer_field: null
  prompt_template: null
  system_prompt: null
  chat: null
  max_prompt_tokens: null
  arithmetic:
    smallest: 2
    largest: 30
    eval_fraction: 0.15
rewards:
- name: null
  weight: 1.0
  label: null
  require_finished: false
  on_failure: worst
  max_failure_rate: 0.5
  timeout: 30.0
  start_timeout: 120.0
  memory_gib: 2.0
  workers: null
  batch_size: 64
  function: ../../../../reward.py:digits
  form: auto
  settings: {}
rollout:
  engine: transformers
  workers: 1
  tensor_parallel: 1
  threads: null
  group_size: 4
  max_new_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop_tokens: []
  max_concurrent: 256
  kv_cache_gib: null
algorithm:
  name: grpo
  baseline: group-mean
  scale: group
  surrogate: token-ratio
  aggregation: sample-mean
  entropy_bonus: 0.0
  clip:
    low: 0.2
    high: 0.2
    dual: null
  old_kl:
    penalty: null
    limit: null
  kl:
    term: k1-in-reward
    level: null
    importance_weighted: false
    enters: null
    beta: 0.04
    schedule: constant
    final_beta: null
    target: null
    adapt_rate: 0.1
    measure: estimates
  reference:
    refresh_every: null
    mix: 1.0
  mismatch:
    correction: none
    level: token
    min_weight: 0.0
    max_weight: 2.0
  dynamic_sampling:
    enabled: false
    max_retries: 3
  overlong:
    penalty: 0.0
    fraction: 0.2
    mask_truncated: false
train:
  steps: 2
  prompts_per_step: 2
  epochs: 1
  minibatches: 1
  learning_rate: 0.01
  schedule: constant
  warmup_steps: 0
  final_rate_fraction: 0.0
  max_grad_norm: 1.0
  weight_decay: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1.0e-08
  max_skipped_steps: 3
  seed: 0
learner:
  workers: 1
  threads: null
  micro_batch_tokens: null
  logit_chunk_tokens: 256
  prefix_tree: true
  sparse_attention: true
  activation_checkpointing: null
lora:
  rank: null
  alpha: 32
  targets: null
cluster:
  address: null
  share_gpus: null
eval:
  every: 2
  max_prompts: null
  samples: 2
  pass_at: []
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  max_new_tokens: 4
  pass_reward: null
  pass_threshold: 1.0
  drift: true
sync:
  transport: auto
  bucket_mib: 128.0
  max_logprob_gap: null
checkpoint:
  every: 50
  keep: 2
  keep_best: null
recovery:
  heartbeat_timeout: 60.0
  call_timeout: 3600.0
  placement_timeout: 60.0
  max_restarts: 3
logging:
  tensorboard: false
  wandb: false
  project: null
  group: null
  name: null
max_staleness: 0
profile: false
