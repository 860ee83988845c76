# What the common keys of verl's `ppo_trainer` config are called here. Entries are written as in trl_keys.yaml.
#
# An entry also answers for whatever lies under its key. A name that is given without its section gets the first entry
# that ends with it. `&name` marks a text that `*name` repeats.

trainer:
  total_epochs: train.passes. Write it in place of train.steps. Do not use train.epochs, which repeats the updates on
    each batch, as ppo_epochs does.
  total_training_steps: train.steps
  n_gpus_per_node nnodes: learner.workers. That counts the GPUs of all nodes. To sample on the same ones, give
    rollout.workers the same number. Several nodes need cluster.address.
  profile_steps: &timeline profile. It is true or false, and writes one timeline of the whole run.
  test_freq: eval.every. For none along the way, write 0 and not -1.
  val_only: the command `grpo eval`
  default_local_dir: output_dir
  save_freq: checkpoint.every. For none along the way, write 0 and not -1.
  max_actor_ckpt_to_keep: checkpoint.keep. The default is all in verl, and 2 here.
  resume_mode resume_from_path: the flag --resume. It goes on from the newest checkpoint in output_dir.
  logger: logging.wandb. Write true there, or in logging.tensorboard. No other tool is offered.
  project_name: logging.project
  experiment_name: logging.name
  critic_warmup max_critic_ckpt_to_keep:
    &no_critic "none. No critic is trained: a sample's baseline comes from its group."
  balance_batch: &packing none. Every pass of the learner packs samples by itself, up to learner.micro_batch_tokens.
  val_before_train: none. With evaluation data, a run always evaluates before training.
  log_val_generations rollout_data_dir validation_data_dir:
    none. Completions always go to the run's samples/ folder, and with logging.wandb to a W&B table.
  default_hdfs_dir: none. The run folder must be on storage that all nodes mount.
  device: none. GPUs are used wherever there are any.

data:
  trust_remote_code: model.trust_remote_code
  train_files: data.train. verl's Parquet files load as they are.
  val_files: data.eval. verl's Parquet files load as they are.
  prompt_key: data.prompt_field
  shuffle: data.shuffle
  seed: train.seed. One seed decides the order of the prompts and every sample.
  apply_chat_template_kwargs: data.chat_template_kwargs
  max_prompt_length: &dropped data.max_prompt_tokens. A longer prompt is dropped.
  val_max_samples: eval.max_prompts. It takes the first so many. For all, write null and not -1.
  reward_fn_key: data.train.N.rewards. Rewards are chosen for each source, and not by a column.
  max_response_length: rollout.max_new_tokens
  train_batch_size: train.prompts_per_step. Both count prompts.
  gen_batch_size: none. Dynamic sampling draws as many prompts as it has to replace.
  val_batch_size: none. An engine draws up to rollout.max_concurrent samples at once.
  train_max_samples: none. To train on fewer prompts, lower train.steps, or choose rows with data.keep.
  filter_overlong_prompts filter_overlong_prompts_workers truncation:
    none. A prompt over data.max_prompt_tokens is always dropped, and never cut.
  tokenizer: &tokenizer none. A model's tokenizer is always the one that is saved with it.
  return_raw_input_ids return_raw_chat return_full_prompt: none. A reward gets the prompt as it is in the data.
  image_key: data.image_field
  video_key: none. Prompts hold text and images only.
  image_patch_size return_multi_modal_inputs: model.processor_kwargs
  custom_cls sampler datagen dataloader_num_workers validation_shuffle use_shm:
    none. The data is read and checked before training starts, and no DataLoader is used.
  tool_config_path: &tool_file environment.tools. Put the file's path into that list.

algorithm:
  adv_estimator: algorithm.baseline. Write group-mean for grpo. For rloo, write leave-one-out and algorithm.scale=none.
    For remax, write greedy and algorithm.scale=none. For reinforce_plus_plus_baseline, write group-mean,
    algorithm.scale=none and algorithm.whiten=true. For gdpo, write group-mean, algorithm.separate_rewards=true and
    algorithm.whiten=true. gae is not offered. An estimator that reads only a group's rewards can be a function under
    algorithm.advantage.
  gdpo_reward_keys: algorithm.separate_rewards. Write true. It takes every entry under `rewards` that has a weight.
  gdpo_reward_weights: rewards.N.weight
  norm_adv_by_std_in_grpo: algorithm.scale. Write group for true and none for false.
  use_kl_in_reward: algorithm.kl.term. Write k1-in-reward for true, and none if use_kl_loss is false too. A run has one
    KL term, in the loss or in the reward.
  kl_penalty: algorithm.kl.term. With use_kl_in_reward, write k1-in-reward for kl and k3-in-reward for low_var_kl.
  kl_ctrl.kl_coef: &beta algorithm.kl.beta. It belongs to whichever term algorithm.kl.term names. The default is 0.001
    in verl, and 0.04 here.
  kl_ctrl kl_ctrl.type: algorithm.kl.schedule. Write constant for fixed, or adaptive.
  kl_ctrl.target_kl: algorithm.kl.target. It is compared with kl/mean, which is k3 over tokens.
  kl_ctrl.horizon: algorithm.kl.adapt_rate. Write a step's number of samples / horizon.
  filter_groups.enable: algorithm.dynamic_sampling.enabled
  filter_groups.max_num_gen_batches: algorithm.dynamic_sampling.max_retries. It counts the rounds after the first, and
    the step then goes on with what it has.
  rollout_correction.rollout_is:
    algorithm.mismatch.level. To turn it on, also write algorithm.mismatch.correction=truncate.
  rollout_correction.rollout_is_threshold:
    &max_weight algorithm.mismatch.max_weight. To turn it on, also write algorithm.mismatch.correction=truncate.
  gamma lam: none. Rewards are not discounted, and no critic is trained.
  use_pf_ppo pf_ppo: none. Samples are never drawn again by their reward.
  filter_groups: none. algorithm.dynamic_sampling.enabled always goes by the total reward.
  rollout_correction: none. The only corrections are the weights of algorithm.mismatch.correction.

actor_rollout_ref:
  actor:
    optim.total_training_steps: train.steps
    ppo_epochs: train.epochs. That repeats the updates on a batch. For the data, see train.passes.
    ppo_mini_batch_size:
      "train.minibatches. That is their number, and not their size: write train_batch_size / ppo_mini_batch_size."
    ppo_micro_batch_size ppo_micro_batch_size_per_gpu: learner.micro_batch_tokens. That counts tokens, and not samples.
    ppo_max_token_len_per_gpu: learner.micro_batch_tokens. A shared prefix counts once.
    loss_agg_mode: algorithm.aggregation. Write token-mean for token-mean (verl's default), sample-mean for
      seq-mean-token-mean and constant for seq-mean-token-sum-norm. seq-mean-token-sum is constant too, up to a factor
      of rollout.max_new_tokens.
    policy_loss.loss_mode: algorithm.surrogate. Write token-ratio for vanilla, sequence-ratio for gspo, clipped-weight
      for cispo, reinforce for gpg, soft-gate for sapo and probability-mask for dppo_tv. Another mode can be a
      function of your own, as file.py:name.
    tau_pos: algorithm.gate.positive
    tau_neg: algorithm.gate.negative
    clip_ratio: algorithm.clip.low. Set algorithm.clip.high too.
    clip_ratio_low: algorithm.clip.low
    clip_ratio_high: algorithm.clip.high
    clip_ratio_c: algorithm.clip.dual. The default is 3 in verl, and off here.
    entropy_coeff: algorithm.entropy_bonus
    use_kl_loss: algorithm.kl.term. Write k3-as-loss for true, and none if use_kl_in_reward is false too. A run has one
      KL term, in the loss or in the reward.
    kl_loss_type: algorithm.kl.term. Write k3-as-loss for low_var_kl, k2-as-loss for mse and k1-as-loss for kl.
    kl_loss_coef: *beta
    tis_imp_ratio_cap: *max_weight
    optim.lr: train.learning_rate
    optim.lr_warmup_steps optim.lr_warmup_steps_ratio:
      train.warmup_steps. It is a whole number of steps, never a share of the run.
    optim.lr_scheduler_type optim.warmup_style: train.schedule
    optim.min_lr_ratio: train.final_rate_fraction
    optim.weight_decay: train.weight_decay. The default is 0.01 in verl, and 0 here.
    optim.betas: train.adam_beta1. The second is train.adam_beta2.
    grad_clip optim.clip_grad: train.max_grad_norm
    use_dynamic_bsz use_remove_padding: *packing
    strategy fsdp_config megatron ulysses_sequence_parallel_size:
      &sharding none. The model is always sharded with FSDP2, among learner.workers ranks.
    entropy_from_logits_with_chunking:
      &logit_chunks none. The learner already computes logits in chunks, of learner.logit_chunk_tokens.
    use_torch_compile: &no_compile none. The learner does not compile the model.
    checkpoint: none. A checkpoint always has all that a resume needs, and a Hugging Face folder.

  model:
    path: model.name
    trust_remote_code: model.trust_remote_code
    custom_chat_template: data.chat_template. It is a .jinja file or the template's text.
    enable_gradient_checkpointing: learner.activation_checkpointing
    lora_rank: lora.rank. To train every weight, write null and not 0.
    lora_alpha: lora.alpha. The default is 16 in verl, and 32 here.
    target_modules: lora.targets. It is a list of names. Leave it out for all-linear.
    lora_adapter_path: model.adapter
    tokenizer_path: *tokenizer
    use_remove_padding: *packing
    use_liger use_fused_kernels: *logit_chunks

  rollout:
    dtype: model.dtype. It is auto, float32 or bfloat16, and holds for the learner too.
    prompt_length: *dropped
    name: rollout.engine. It is vllm, or transformers for hf. SGLang is not offered.
    n: rollout.group_size
    response_length: rollout.max_new_tokens
    temperature: rollout.temperature
    top_p: rollout.top_p
    top_k: rollout.top_k. To turn it off, write 0 and not -1.
    tensor_model_parallel_size: rollout.tensor_parallel
    max_num_seqs: rollout.max_concurrent
    gpu_memory_utilization:
      rollout.kv_cache_gib. That is the cache alone in GiB, not a share of the GPU. By default it is worked out.
    engine_kwargs.vllm enforce_eager max_num_batched_tokens enable_chunked_prefill:
      "rollout.engine_args. It is a mapping of vLLM's own arguments, as in {max_num_batched_tokens: 8192}."
    update_weights_bucket_megabytes: sync.bucket_mib
    val_kwargs.n: eval.samples
    val_kwargs.temperature val_kwargs.do_sample:
      eval.temperature. 0 is greedy, which is verl's default. The default here is rollout.temperature.
    val_kwargs.top_p: eval.top_p
    val_kwargs.top_k: eval.top_k. To turn it off, write 0 and not -1.
    multi_turn.tool_config_path: *tool_file
    multi_turn.function_tool_path: environment.tools. Name each function as file.py:name.
    multi_turn.max_assistant_turns multi_turn.max_user_turns: environment.max_turns. It counts the model's turns.
    multi_turn.max_tool_response_length: environment.max_observation_tokens. It counts tokens, and not characters.
    multi_turn.format: environment.tool_format. By default, it is found from the chat template.
    multi_turn: environment.tools. With tools or an environment.factory, each sample is an episode of several turns.
    agent: none. The run has one loop for episodes, which calls environment.tools and environment.factory.
    max_model_len: none. It is worked out from the prompts and rollout.max_new_tokens.
    free_cache_engine: none. An engine sleeps whenever it shares a GPU with the learner.
    mode load_format layered_summon: none. The run drives its engines and syncs their weights itself.
    calculate_log_probs: none. The sampler's log-probs are always kept.
    do_sample: none. Training always samples.
    log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz log_prob_max_token_len_per_gpu:
      *packing

  ref:
    model: model.reference
    log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz log_prob_max_token_len_per_gpu:
      *packing
    strategy fsdp_config megatron ulysses_sequence_parallel_size: *sharding
    use_torch_compile: *no_compile

# Rewards, which verl's versions keep in different sections, and the remaining keys.
custom_reward_function reward.custom_reward_function: "rewards.N.function. Join the path and the name, as in {function:
  file.py:compute_score}. verl's functions run unchanged."
custom_reward_function.reward_kwargs reward.custom_reward_function.reward_kwargs: rewards.N.settings
reward_model.enable reward_model.model.path reward.reward_model.enable reward.reward_model.model_path:
  "rewards.N.model. Write the entry {name: reward_model, model: ID}, for a sequence classifier."
reward.num_workers: rewards.N.workers. Each reward has its own.
reward_model.overlong_buffer: algorithm.overlong.penalty. That is penalty_factor, and 0 is off.
reward_model.overlong_buffer.len: algorithm.overlong.fraction. Write len / max_response_length.
actor_rollout_ref.hybrid_engine: cluster.share_gpus
ray_kwargs.ray_init.address: cluster.address
global_profiler ray_init.timeline_json_file ray_kwargs.timeline_json_file: *timeline
critic: *no_critic
reward_model.reward_manager reward.reward_manager: none. Every entry of `rewards` runs in processes of its own.
reward_model.sandbox_fusion reward.sandbox_fusion: none. The built-in reward `code` has a sandbox of its own.
reward.reward_model: "none. A reward model is set up in its entry, {name: reward_model, model: ID}."
