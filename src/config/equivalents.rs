//! What stands here for the settings of TRL, `transformers`, PEFT, axolotl and DeepSpeed.

use super::rules::plain_name;

/// Their names with spaces between them, and our key.
const KEYS: [(&str, &str); 38] = [
    ("learning_rate", "optimizer.lr"),
    ("batch_size train_batch_size", "train.global_batch"),
    ("max_grad_norm gradient_clipping", "optimizer.clip_norm"),
    ("output_dir", "train.output"),
    ("overwrite_output_dir", "train.overwrite"),
    ("num_train_epochs num_epochs", "train.epochs"),
    ("max_steps", "train.steps"),
    ("max_length max_seq_length max_seq_len sequence_len cutoff_len", "train.seq_len"),
    ("lr_scheduler_type lr_scheduler scheduler", "optimizer.schedule"),
    ("optim", "optimizer.kind"),
    ("adam_beta1 adam_beta2", "optimizer.betas"),
    ("adam_epsilon", "optimizer.eps"),
    ("save_steps save_strategy", "train.checkpoint_every"),
    ("save_total_limit", "train.keep_checkpoints"),
    ("full_determinism deterministic deterministic_mode", "train.reproducible"),
    ("eval_steps eval_strategy evaluation_strategy", "train.eval_every"),
    ("val_set_size val_size test_size", "data.eval_fraction"),
    ("resume_from_checkpoint", "train.resume"),
    ("model_name_or_path base_model", "model.path"),
    ("model_revision", "model.revision"),
    ("dataset_name datasets train_file", "data.path"),
    ("validation_file test_datasets", "data.eval_path"),
    ("dataset_text_field", "data.columns.text"),
    ("packing sample_packing", "data.pack"),
    ("r lora_r lora_rank use_peft adapter", "lora.rank"),
    ("lora_alpha", "lora.alpha"),
    ("lora_dropout", "lora.dropout"),
    ("target_modules lora_target_modules lora_target_linear", "lora.targets"),
    ("lora_model_dir adapter_name_or_path", "lora.path"),
    ("zero_optimization zero_stage deepspeed fsdp", "zero.stage"),
    ("offload_optimizer", "offload.optimizer"),
    ("offload_param", "offload.params"),
    ("zero_hpz_partition_size mics_shard_size", "zero.shard_size"),
    ("tensor_parallel_size tensor_model_parallel_size", "tensor_parallel.tp_size"),
    ("context_parallel_size sequence_parallel_size", "context_parallel.cp_size"),
    ("pipeline_parallel_size pipeline_model_parallel_size", "pipeline_parallel.pp_size"),
    ("global_batch_size", "train.global_batch"),
    ("use_distributed_optimizer", "zero.stage"),
];

/// Those that take more than another name.
const ADVICE: [(&str, &str); 11] = [
    (
        "reduce_bucket_size ddp_bucket_cap_mb",
        "set collective.bytes_per_pack, in bytes or with a unit, as in \"25MiB\"",
    ),
    (
        "virtual_pipeline_model_parallel_size",
        "set pipeline_parallel.schedule = \"interleaved\" and pipeline_parallel.virtual_stages",
    ),
    (
        "gradient_accumulation_steps per_device_train_batch_size train_micro_batch_size_per_gpu micro_batch_size",
        "set train.global_batch to the rows of a step on all ranks, and train.micro_batch to those that a rank \
         computes at once; gradients are accumulated as needed",
    ),
    (
        "gradient_checkpointing activation_checkpointing recompute_granularity",
        "set tensor_parallel.memory_optimization_level = 2, which works on one rank too",
    ),
    (
        "bf16 fp16 torch_dtype mixed_precision",
        "set train.precision = \"bf16\"; training in f16 is not offered",
    ),
    ("per_device_eval_batch_size", "evaluation follows train.global_batch and train.micro_batch"),
    (
        "report_to logging_steps logging_dir steps_per_print tensorboard",
        "each step is written to metrics.jsonl and for TensorBoard, in train.output",
    ),
    (
        "load_best_model_at_end",
        "with train.checkpoint_every, the best is kept as checkpoints/best, and `rankwise export` makes a model of it",
    ),
    (
        "assistant_only_loss completion_only_loss train_on_inputs",
        "only replies and completions have a loss, and rows of text have it on all tokens",
    ),
    ("use_rslora", "set lora.alpha to that alpha times the root of the rank"),
    (
        "use_dora load_in_4bit load_in_8bit modules_to_save bias task_type init_lora_weights",
        "only plain LoRA on an unquantized model is supported; see lora.rank",
    ),
];

/// What to do in place of the unknown key with this plain name. Its last known part counts.
pub(super) fn of(name: &str) -> Option<String> {
    name.rsplit('.').find_map(|part| {
        let find = |all: &[(&str, &'static str)]| {
            let found =
                all.iter().find(|(names, _)| names.split(' ').any(|it| plain_name(it) == part));
            found.map(|&(_, ours)| ours)
        };
        let key = find(&KEYS).map(|key| format!("the nearest known one is {key}"));
        key.or(find(&ADVICE).map(str::to_owned))
    })
}
