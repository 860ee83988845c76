"""What the common keys of verl's `ppo_trainer` config are called here.

An entry may list several keys, with spaces between them, and also answers for whatever lies under them.
"""

# Only verl has these, so a key under one is never taken for a misspelling of ours.
SECTIONS = ("actor_rollout_ref", "trainer", "custom_reward_function", "reward_model", "ray_init", "ray_kwargs")

_ACTOR = "actor_rollout_ref.actor"
_MODEL = "actor_rollout_ref.model"
_REF = "actor_rollout_ref.ref"
_ROLLOUT = "actor_rollout_ref.rollout"


def _under(section: str, names: str) -> str:
    return " ".join(f"{section}.{name}" for name in names.split())


_LOG_PROB_BATCHES = (
    "log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz "
    "log_prob_max_token_len_per_gpu"
)
_ONE_TERM = "A run has one KL term, in the loss or in the reward."

# For each key: what to write here, and how it differs.
COUNTERPARTS: dict[str, tuple[str, str]] = {
    # The model and the adapter.
    f"{_MODEL}.path": ("model.name", ""),
    f"{_REF}.model": ("model.reference", ""),
    f"{_MODEL}.trust_remote_code data.trust_remote_code": ("model.trust_remote_code", ""),
    f"{_ROLLOUT}.dtype": ("model.dtype", "It is auto, float32 or bfloat16, and holds for the learner too."),
    f"{_MODEL}.custom_chat_template": ("data.chat_template", "It is a .jinja file or the template's text."),
    f"{_MODEL}.enable_gradient_checkpointing": ("learner.activation_checkpointing", ""),
    f"{_MODEL}.lora_rank": ("lora.rank", "To train every weight, write null and not 0."),
    f"{_MODEL}.lora_alpha": ("lora.alpha", "The default is 16 in verl, and 32 here."),
    f"{_MODEL}.target_modules": ("lora.targets", "It is a list of names. Leave it out for all-linear."),
    f"{_MODEL}.lora_adapter_path": ("model.adapter", ""),
    # The data and the rewards.
    "data.train_files": ("data.train", "verl's Parquet files load as they are."),
    "data.val_files": ("data.eval", "verl's Parquet files load as they are."),
    "data.prompt_key": ("data.prompt_field", ""),
    "data.shuffle": ("data.shuffle", ""),
    "data.seed": ("train.seed", "One seed decides the order of the prompts and every sample."),
    "data.apply_chat_template_kwargs": ("data.chat_template_kwargs", ""),
    f"data.max_prompt_length {_ROLLOUT}.prompt_length": ("data.max_prompt_tokens", "A longer prompt is dropped."),
    "data.val_max_samples": ("eval.max_prompts", "It takes the first so many. For all, write null and not -1."),
    "data.reward_fn_key": ("data.train.N.rewards", "Rewards are chosen for each source, and not by a column."),
    "custom_reward_function reward.custom_reward_function": (
        "rewards.N.function",
        "Join the path and the name, as in {function: file.py:compute_score}. verl's functions run unchanged.",
    ),
    "custom_reward_function.reward_kwargs reward.custom_reward_function.reward_kwargs": ("rewards.N.settings", ""),
    "reward_model.enable reward_model.model.path reward.reward_model.enable reward.reward_model.model_path": (
        "rewards.N.model",
        "Write the entry {name: reward_model, model: ID}, for a sequence classifier.",
    ),
    "reward.num_workers": ("rewards.N.workers", "Each reward has its own."),
    # Sampling.
    f"{_ROLLOUT}.name": ("rollout.engine", "It is vllm, or transformers for hf. SGLang is not offered."),
    f"{_ROLLOUT}.n": ("rollout.group_size", ""),
    f"data.max_response_length {_ROLLOUT}.response_length": ("rollout.max_new_tokens", ""),
    f"{_ROLLOUT}.temperature": ("rollout.temperature", ""),
    f"{_ROLLOUT}.top_p": ("rollout.top_p", ""),
    f"{_ROLLOUT}.top_k": ("rollout.top_k", "To turn it off, write 0 and not -1."),
    f"{_ROLLOUT}.tensor_model_parallel_size": ("rollout.tensor_parallel", ""),
    f"{_ROLLOUT}.max_num_seqs": ("rollout.max_concurrent", ""),
    f"{_ROLLOUT}.gpu_memory_utilization": (
        "rollout.kv_cache_gib",
        "That is the cache alone in GiB, not a share of the GPU. By default it is worked out.",
    ),
    _under(_ROLLOUT, "engine_kwargs.vllm enforce_eager max_num_batched_tokens enable_chunked_prefill"): (
        "rollout.engine_args",
        "It is a mapping of vLLM's own arguments, as in {max_num_batched_tokens: 8192}.",
    ),
    f"{_ROLLOUT}.update_weights_bucket_megabytes": ("sync.bucket_mib", ""),
    # The batch and the length of the run.
    "trainer.total_epochs": (
        "train.passes",
        "Write it in place of train.steps. Do not use train.epochs, which repeats the updates on each batch, as "
        "ppo_epochs does.",
    ),
    f"trainer.total_training_steps {_ACTOR}.optim.total_training_steps": ("train.steps", ""),
    "data.train_batch_size": ("train.prompts_per_step", "Both count prompts."),
    f"{_ACTOR}.ppo_epochs": ("train.epochs", "That repeats the updates on a batch. For the data, see train.passes."),
    f"{_ACTOR}.ppo_mini_batch_size": (
        "train.minibatches",
        "That is their number, and not their size: write train_batch_size / ppo_mini_batch_size.",
    ),
    _under(_ACTOR, "ppo_micro_batch_size ppo_micro_batch_size_per_gpu"): (
        "learner.micro_batch_tokens",
        "That counts tokens, and not samples.",
    ),
    f"{_ACTOR}.ppo_max_token_len_per_gpu": ("learner.micro_batch_tokens", "A shared prefix counts once."),
    # The objective.
    "algorithm.adv_estimator": (
        "algorithm.baseline",
        "Write group-mean for grpo. For rloo, write leave-one-out and algorithm.scale=none. gae and the other "
        "estimators are not offered.",
    ),
    "algorithm.norm_adv_by_std_in_grpo": ("algorithm.scale", "Write group for true and none for false."),
    f"{_ACTOR}.loss_agg_mode": (
        "algorithm.aggregation",
        "Write token-mean for token-mean (verl's default), sample-mean for seq-mean-token-mean and constant for "
        "seq-mean-token-sum-norm. seq-mean-token-sum is constant too, up to a factor of rollout.max_new_tokens.",
    ),
    f"{_ACTOR}.policy_loss.loss_mode": (
        "algorithm.surrogate",
        "Write token-ratio for vanilla, sequence-ratio for gspo, clipped-weight for cispo and reinforce for gpg. "
        "The other modes are not offered.",
    ),
    f"{_ACTOR}.clip_ratio": ("algorithm.clip.low", "Set algorithm.clip.high too."),
    f"{_ACTOR}.clip_ratio_low": ("algorithm.clip.low", ""),
    f"{_ACTOR}.clip_ratio_high": ("algorithm.clip.high", ""),
    f"{_ACTOR}.clip_ratio_c": ("algorithm.clip.dual", "The default is 3 in verl, and off here."),
    f"{_ACTOR}.entropy_coeff": ("algorithm.entropy_bonus", ""),
    f"{_ACTOR}.use_kl_loss": (
        "algorithm.kl.term",
        f"Write k3-as-loss for true, and none if use_kl_in_reward is false too. {_ONE_TERM}",
    ),
    f"{_ACTOR}.kl_loss_type": (
        "algorithm.kl.term",
        "Write k3-as-loss for low_var_kl, k2-as-loss for mse and k1-as-loss for kl.",
    ),
    "algorithm.use_kl_in_reward": (
        "algorithm.kl.term",
        f"Write k1-in-reward for true, and none if use_kl_loss is false too. {_ONE_TERM}",
    ),
    "algorithm.kl_penalty": (
        "algorithm.kl.term",
        "With use_kl_in_reward, write k1-in-reward for kl and k3-in-reward for low_var_kl.",
    ),
    f"{_ACTOR}.kl_loss_coef algorithm.kl_ctrl.kl_coef": (
        "algorithm.kl.beta",
        "It belongs to whichever term algorithm.kl.term names. The default is 0.001 in verl, and 0.04 here.",
    ),
    "algorithm.kl_ctrl algorithm.kl_ctrl.type": ("algorithm.kl.schedule", "Write constant for fixed, or adaptive."),
    "algorithm.kl_ctrl.target_kl": ("algorithm.kl.target", "It is compared with kl/mean, which is k3 over tokens."),
    "algorithm.kl_ctrl.horizon": ("algorithm.kl.adapt_rate", "Write a step's number of samples / horizon."),
    "algorithm.filter_groups.enable": ("algorithm.dynamic_sampling.enabled", ""),
    "algorithm.filter_groups.max_num_gen_batches": (
        "algorithm.dynamic_sampling.max_retries",
        "It counts the rounds after the first, and the step then goes on with what it has.",
    ),
    "reward_model.overlong_buffer": ("algorithm.overlong.penalty", "That is penalty_factor, and 0 is off."),
    "reward_model.overlong_buffer.len": ("algorithm.overlong.fraction", "Write len / max_response_length."),
    "algorithm.rollout_correction.rollout_is": (
        "algorithm.mismatch.level",
        "To turn it on, also write algorithm.mismatch.correction=truncate.",
    ),
    f"algorithm.rollout_correction.rollout_is_threshold {_ACTOR}.tis_imp_ratio_cap": (
        "algorithm.mismatch.max_weight",
        "To turn it on, also write algorithm.mismatch.correction=truncate.",
    ),
    # The optimiser and the hardware.
    f"{_ACTOR}.optim.lr": ("train.learning_rate", ""),
    _under(_ACTOR, "optim.lr_warmup_steps optim.lr_warmup_steps_ratio"): (
        "train.warmup_steps",
        "It is a whole number of steps, never a share of the run.",
    ),
    _under(_ACTOR, "optim.lr_scheduler_type optim.warmup_style"): ("train.schedule", ""),
    f"{_ACTOR}.optim.min_lr_ratio": ("train.final_rate_fraction", ""),
    f"{_ACTOR}.optim.weight_decay": ("train.weight_decay", "The default is 0.01 in verl, and 0 here."),
    f"{_ACTOR}.optim.betas": ("train.adam_beta1", "The second is train.adam_beta2."),
    _under(_ACTOR, "grad_clip optim.clip_grad"): ("train.max_grad_norm", ""),
    "trainer.n_gpus_per_node trainer.nnodes": (
        "learner.workers",
        "That counts the GPUs of all nodes. To sample on the same ones, give rollout.workers the same number. "
        "Several nodes need cluster.address.",
    ),
    "actor_rollout_ref.hybrid_engine": ("cluster.share_gpus", ""),
    "ray_kwargs.ray_init.address": ("cluster.address", ""),
    "global_profiler trainer.profile_steps ray_init.timeline_json_file ray_kwargs.timeline_json_file": (
        "profile",
        "It is true or false, and writes one timeline of the whole run.",
    ),
    # Evaluation, saving and logging.
    "trainer.test_freq": ("eval.every", "For none along the way, write 0 and not -1."),
    "trainer.val_only": ("the command `grpo eval`", ""),
    f"{_ROLLOUT}.val_kwargs.n": ("eval.samples", ""),
    _under(_ROLLOUT, "val_kwargs.temperature val_kwargs.do_sample"): (
        "eval.temperature",
        "0 is greedy, which is verl's default. The default here is rollout.temperature.",
    ),
    f"{_ROLLOUT}.val_kwargs.top_p": ("eval.top_p", ""),
    f"{_ROLLOUT}.val_kwargs.top_k": ("eval.top_k", "To turn it off, write 0 and not -1."),
    "trainer.default_local_dir": ("output_dir", ""),
    "trainer.save_freq": ("checkpoint.every", "For none along the way, write 0 and not -1."),
    "trainer.max_actor_ckpt_to_keep": ("checkpoint.keep", "The default is all in verl, and 2 here."),
    "trainer.resume_mode trainer.resume_from_path": (
        "the flag --resume",
        "It goes on from the newest checkpoint in output_dir.",
    ),
    "trainer.logger": ("logging.wandb", "Write true there, or in logging.tensorboard. No other tool is offered."),
    "trainer.project_name": ("logging.project", ""),
    "trainer.experiment_name": ("logging.name", ""),
}

# For each key that has no counterpart: why, or what happens instead.
ABSENT: dict[str, str] = {
    "critic trainer.critic_warmup trainer.max_critic_ckpt_to_keep": (
        "No critic is trained: a sample's baseline comes from its group."
    ),
    "algorithm.gamma algorithm.lam": "Rewards are not discounted, and no critic is trained.",
    "algorithm.use_pf_ppo algorithm.pf_ppo": "Samples are never drawn again by their reward.",
    "algorithm.filter_groups": "algorithm.dynamic_sampling.enabled always goes by the total reward.",
    "algorithm.rollout_correction": "The only corrections are the weights of algorithm.mismatch.correction.",
    "data.gen_batch_size": "Dynamic sampling draws as many prompts as it has to replace.",
    "data.val_batch_size": "An engine draws up to rollout.max_concurrent samples at once.",
    "data.train_max_samples": "To train on fewer prompts, lower train.steps, or choose rows with data.keep.",
    "data.filter_overlong_prompts data.filter_overlong_prompts_workers data.truncation": (
        "A prompt over data.max_prompt_tokens is always dropped, and never cut."
    ),
    f"data.tokenizer {_MODEL}.tokenizer_path": "A model's tokenizer is always the one that is saved with it.",
    _under("data", "return_raw_input_ids return_raw_chat return_full_prompt"): (
        "A reward gets the prompt as it is in the data."
    ),
    _under("data", "image_key video_key image_patch_size return_multi_modal_inputs"): "Prompts are text only.",
    _under("data", "custom_cls sampler datagen dataloader_num_workers validation_shuffle use_shm"): (
        "The data is read and checked before training starts, and no DataLoader is used."
    ),
    f"data.tool_config_path {_under(_ROLLOUT, 'multi_turn agent')}": "A sample is one turn, without tools.",
    "reward_model.reward_manager reward.reward_manager": "Every entry of `rewards` runs in processes of its own.",
    "reward_model.sandbox_fusion reward.sandbox_fusion": "The built-in reward `code` has a sandbox of its own.",
    "reward.reward_model": "A reward model is set up in its entry, {name: reward_model, model: ID}.",
    f"{_ROLLOUT}.max_model_len": "It is worked out from the prompts and rollout.max_new_tokens.",
    f"{_ROLLOUT}.free_cache_engine": "An engine sleeps whenever it shares a GPU with the learner.",
    _under(_ROLLOUT, "mode load_format layered_summon"): "The run drives its engines and syncs their weights itself.",
    f"{_ROLLOUT}.calculate_log_probs": "The sampler's log-probs are always kept.",
    f"{_ROLLOUT}.do_sample": "Training always samples.",
    f"{_under(_ROLLOUT, _LOG_PROB_BATCHES)} {_under(_REF, _LOG_PROB_BATCHES)} {_ACTOR}.use_dynamic_bsz "
    f"{_ACTOR}.use_remove_padding {_MODEL}.use_remove_padding trainer.balance_batch": (
        "Every pass of the learner packs samples by itself, up to learner.micro_batch_tokens."
    ),
    " ".join(_under(part, "strategy fsdp_config megatron ulysses_sequence_parallel_size") for part in (_ACTOR, _REF)): (
        "The model is always sharded with FSDP2, among learner.workers ranks."
    ),
    f"{_under(_MODEL, 'use_liger use_fused_kernels')} {_ACTOR}.entropy_from_logits_with_chunking": (
        "The learner already computes logits in chunks, of learner.logit_chunk_tokens."
    ),
    f"{_ACTOR}.use_torch_compile {_REF}.use_torch_compile": "The learner does not compile the model.",
    f"{_ACTOR}.checkpoint": "A checkpoint always has all that a resume needs, and a Hugging Face folder.",
    "trainer.val_before_train": "With evaluation data, a run always evaluates before training.",
    _under("trainer", "log_val_generations rollout_data_dir validation_data_dir"): (
        "Completions always go to the run's samples/ folder, and with logging.wandb to a W&B table."
    ),
    "trainer.default_hdfs_dir": "The run folder must be on storage that all nodes mount.",
    "trainer.device": "GPUs are used wherever there are any.",
}
