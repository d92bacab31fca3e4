//! Every key, with the field that it sets and the values that it takes.

use super::paths::{ModelPath, OnePath, ResumeFrom, Revision};
use super::reader::Reader;
use super::rules::{
    Choice, DeviceName, Flag, HostAndPort, Many, Names, OrAll, OrNone, Pair, Real, Secret, Seed,
    Share, Size, Text, Time, Whole,
};
use super::{
    CommunicationBackend as Backend, Config, DeviceChoice, ExportDtype, Launcher, LrSchedule,
    MAX_RANKS, OptimizerKind, Resume,
};
use crate::{CollectiveCommunication as Communication, DType};

/// The version of the file format that this build reads.
pub(super) const VERSION: usize = 1;

pub(super) const BACKENDS: Choice<Backend> = Choice(&[
    ("in-memory", Backend::InMemory),
    ("tcp", Backend::TCP),
    ("mpi", Backend::MPI),
    ("gloo", Backend::Gloo),
    ("nccl", Backend::NCCL),
]);
pub(crate) const COMMUNICATIONS: Choice<Communication> = Choice(&[
    ("auto", Communication::AUTO),
    ("ring", Communication::RING),
    ("nccl", Communication::NCCL),
]);
const EXPORT_DTYPES: Choice<ExportDtype> = Choice(&[
    ("auto", ExportDtype::Auto),
    ("source", ExportDtype::Source),
    ("f32", ExportDtype::F32),
    ("bf16", ExportDtype::BF16),
    ("f16", ExportDtype::F16),
    ("float32", ExportDtype::F32),
    ("bfloat16", ExportDtype::BF16),
    ("float16", ExportDtype::F16),
]);
pub(super) const LAUNCHERS: Choice<Launcher> = Choice(&[
    ("auto", Launcher::Auto),
    ("none", Launcher::None),
    ("rankwise", Launcher::Rankwise),
    ("torchrun", Launcher::Torchrun),
    ("open-mpi", Launcher::OpenMpi),
    ("mpich", Launcher::Mpich),
    ("env", Launcher::Env),
    ("slurm", Launcher::Slurm),
    ("tf-config", Launcher::TfConfig),
    ("kubernetes", Launcher::Kubernetes),
]);
const OPTIMIZERS: Choice<OptimizerKind> =
    Choice(&[("adamw", OptimizerKind::AdamW), ("sgd", OptimizerKind::Sgd)]);
const SCHEDULES: Choice<LrSchedule> = Choice(&[
    ("constant", LrSchedule::Constant),
    ("cosine", LrSchedule::Cosine),
    ("linear", LrSchedule::Linear),
]);

const PRECISIONS: Choice<DType> = Choice(&[
    ("f32", DType::F32),
    ("bf16", DType::BF16),
    ("float32", DType::F32),
    ("bfloat16", DType::BF16),
]);

/// The keys that a row of data may have, with spaces between them.
pub(crate) const ROW_KEYS: &str = "text messages conversations system tools prompt completion instruction input output history input_ids labels \
     attention_mask completion_mask assistant_masks position_ids seq_lengths";

const UP_TO_ONE: Real = Real(|x| (0.0..=1.0).contains(&x), "a number from 0 to 1");
pub(super) const BELOW_ONE: Real =
    Real(|x| (0.0..1.0).contains(&x), "a number from 0 up to but not 1");
const NOT_NEGATIVE: Real = Real(|x| (0.0..=1e30).contains(&x), "a number from 0 to 1e30");
pub(super) const POSITIVE: Real =
    Real(|x| (1e-30..=1e30).contains(&x), "a number from 1e-30 to 1e30");

pub(super) fn read_all(reader: &mut Reader, config: &mut Config) {
    let Config { cluster, collective, stats, sim, model, data, train, optimizer, sync, .. } =
        config;
    reader.read("version", &mut { VERSION }, Whole(1..=VERSION));

    reader.read("cluster.world_size", &mut cluster.world_size, Whole(1..=MAX_RANKS));
    reader.read("cluster.backend", &mut cluster.backend, BACKENDS);
    reader.read("cluster.device", &mut cluster.device, DeviceName);
    reader.read("cluster.timeout", &mut cluster.timeout, OrNone(Time));
    reader.read("cluster.join_timeout", &mut cluster.join_timeout, Time);
    reader.read("cluster.shutdown_timeout", &mut cluster.shutdown_timeout, Time);
    reader.read("cluster.single_copy", &mut cluster.single_copy, Flag);
    reader.read("cluster.shared_memory", &mut cluster.shared_memory, Flag);
    reader.read("cluster.heartbeat_timeout", &mut cluster.heartbeat_timeout, Time);
    reader.read("cluster.launcher", &mut cluster.launcher, LAUNCHERS);
    reader.read("cluster.rank", &mut cluster.rank, OrNone(Whole(0..=MAX_RANKS - 1)));
    reader.read("cluster.address", &mut cluster.address, OrNone(HostAndPort));
    reader.read("cluster.listen", &mut cluster.listen, OrNone(HostAndPort));
    reader.read("cluster.advertise", &mut cluster.advertise, OrNone(HostAndPort));
    reader.read_list("cluster.join", &mut cluster.join, Many(HostAndPort));
    reader.read("cluster.token", &mut cluster.token, OrNone(Secret));

    reader.read("collective.communication", &mut collective.communication, COMMUNICATIONS);
    reader.read("collective.bytes_per_pack", &mut collective.bytes_per_pack, Size(0..=1 << 32));
    let queued = &mut collective.max_queued_bytes;
    reader.read("collective.max_queued_bytes", queued, Size(4 << 10..=1 << 44));
    reader.read("collective.max_object_bytes", &mut collective.max_object_bytes, Size(1..=1 << 40));
    reader.read("collective.reproducible", &mut collective.reproducible, Flag);
    reader.read("collective.check_signatures", &mut collective.check_signatures, Flag);

    reader.read("stats.recent_calls", &mut stats.recent_calls, Whole(1..=1 << 16));
    reader.read("stats.trace_events", &mut stats.trace_events, Whole(0..=1 << 22));
    reader.read("stats.failure_dir", &mut stats.failure_dir, OrNone(OnePath));
    super::sim::read(reader, sim);

    let up_to = |limit| OrNone(Whole(1..=limit));
    reader.read("model.path", &mut model.path, OrNone(ModelPath));
    reader.read("model.revision", &mut model.revision, OrNone(Revision));
    reader.read("model.tokenizer", &mut model.tokenizer, OrNone(OnePath));
    reader.read("model.hidden_size", &mut model.hidden_size, up_to(1 << 18));
    reader.read("model.intermediate_size", &mut model.intermediate_size, up_to(1 << 20));
    reader.read("model.num_hidden_layers", &mut model.num_hidden_layers, up_to(1 << 10));
    reader.read("model.num_attention_heads", &mut model.num_attention_heads, up_to(1 << 12));
    reader.read("model.num_key_value_heads", &mut model.num_key_value_heads, up_to(1 << 12));
    reader.read("model.vocab_size", &mut model.vocab_size, up_to(1 << 24));
    reader.read("model.tie_word_embeddings", &mut model.tie_word_embeddings, OrNone(Flag));

    reader.read("data.path", &mut data.path, Many(OnePath));
    reader.read_list("data.eval_path", &mut data.eval_path, Many(OnePath));
    reader.read("data.eval_fraction", &mut data.eval_fraction, OrNone(Share));
    reader.read("data.pack", &mut data.pack, Flag);
    reader.read("data.shuffle", &mut data.shuffle, Flag);
    reader.read("data.columns", &mut data.columns, Names(ROW_KEYS));

    reader.read("train.steps", &mut train.steps, up_to(1 << 32));
    reader.read("train.epochs", &mut train.epochs, up_to(1 << 32));
    reader.read("train.eval_every", &mut train.eval_every, up_to(1 << 32));
    reader.read("train.global_batch", &mut train.global_batch, Whole(1..=1 << 24));
    reader.read("train.seq_len", &mut train.seq_len, Whole(2..=1 << 24));
    reader.read("train.seed", &mut train.seed, Seed);
    reader.read("train.micro_batch", &mut train.micro_batch, up_to(1 << 24));
    reader.read("train.reproducible", &mut train.reproducible, Flag);
    reader.read("train.precision", &mut train.precision, PRECISIONS);
    reader.read_list("train.freeze", &mut train.freeze, Many(Text));
    reader.read("train.threads", &mut train.threads, up_to(1 << 10));
    reader.read("train.output", &mut train.output, OrNone(OnePath));
    reader.read("train.export_dtype", &mut train.export_dtype, EXPORT_DTYPES);
    reader.read("train.overwrite", &mut train.overwrite, Flag);
    reader.read("train.checkpoint_every", &mut train.checkpoint_every, up_to(1 << 32));
    reader.read("train.async_save", &mut train.async_save, Flag);
    reader.read("train.keep_checkpoints", &mut train.keep_checkpoints, OrAll(Whole(1..=1 << 32)));
    reader.read("train.resume", &mut train.resume, OrNone(ResumeFrom));
    reader.read("train.allow_changed_data", &mut train.allow_changed_data, Flag);

    reader.read("optimizer.kind", &mut optimizer.kind, OPTIMIZERS);
    reader.read("optimizer.lr", &mut optimizer.lr, NOT_NEGATIVE);
    reader.read("optimizer.betas", &mut optimizer.betas, Pair(BELOW_ONE));
    reader.read("optimizer.eps", &mut optimizer.eps, POSITIVE);
    reader.read("optimizer.momentum", &mut optimizer.momentum, BELOW_ONE);
    reader.read("optimizer.weight_decay", &mut optimizer.weight_decay, NOT_NEGATIVE);
    reader.read("optimizer.clip_norm", &mut optimizer.clip_norm, NOT_NEGATIVE);
    reader.read("optimizer.warmup_steps", &mut optimizer.warmup_steps, Whole(0..=1 << 32));
    reader.read("optimizer.warmup_ratio", &mut optimizer.warmup_ratio, UP_TO_ONE);
    reader.read("optimizer.schedule", &mut optimizer.schedule, SCHEDULES);
    reader.read("optimizer.min_lr", &mut optimizer.min_lr, NOT_NEGATIVE);
    super::sync::read(reader, sync);

    if collective.reproducible && collective.communication == Communication::RING {
        reader.refuse(
            "collective.reproducible",
            "a ring has its own order; use collective.communication = \"auto\"",
        );
    }
    if optimizer.momentum != 0.0 && optimizer.kind != OptimizerKind::Sgd {
        reader.refuse("optimizer.momentum", "only sgd has it; adamw has optimizer.betas");
    }
    if optimizer.min_lr != 0.0 && optimizer.schedule == LrSchedule::Constant {
        reader.refuse("optimizer.min_lr", "it needs optimizer.schedule = \"cosine\" or \"linear\"");
    }
    if optimizer.warmup_ratio > 0.0 && optimizer.warmup_steps > 0 {
        reader.refuse(
            "optimizer.warmup_ratio",
            "optimizer.warmup_steps is set too; set one of them to 0",
        );
    }
    if data.eval_fraction.is_some() && !data.eval_path.is_empty() {
        reader
            .refuse("data.eval_fraction", "data.eval_path is set too; set one of them to \"none\"");
    }
    if optimizer.min_lr > optimizer.lr {
        reader.refuse("optimizer.min_lr", "it is above optimizer.lr");
    }
    if !matches!(train.precision, DType::F32 | DType::BF16) {
        reader.refuse("train.precision", "expected f32 or bf16");
    }
    if train.eval_every.is_some() && data.eval_path.is_empty() && data.eval_fraction.is_none() {
        reader.refuse("train.eval_every", "it needs data.eval_path or data.eval_fraction");
    }
    if train.output.is_none() && train.checkpoint_every.is_some() {
        reader.refuse("train.checkpoint_every", "it needs train.output");
    }
    if train.async_save && train.checkpoint_every.is_none() {
        reader.refuse("train.async_save", "it needs train.checkpoint_every");
    }
    if train.reproducible && *sync != super::SyncConfig::default() {
        reader.refuse("train.reproducible", "it adds gradients in its own way; leave [sync] out");
    }
    if train.output.is_none() && train.resume == Some(Resume::Auto) {
        reader.refuse("train.resume", "\"auto\" looks in train.output, which is not set");
    }
    super::lora::read(reader, &mut config.lora);
    super::zero::read(reader, config);
    super::tensor_parallel::read(reader, config);
    super::context_parallel::read(reader, &mut config.context_parallel);
    super::pipeline_parallel::read(reader, config);
    super::elastic::read(reader, config);
    if config.cluster.backend == Backend::InMemory {
        for (key, is_set) in [
            ("cluster.shared_memory", !config.cluster.shared_memory),
            // An elastic job listens for joiners on any back end.
            ("cluster.advertise", config.cluster.advertise.is_some() && !config.elastic.is_on()),
        ] {
            if is_set {
                reader.refuse(key, "it needs cluster.backend = \"tcp\"");
            }
        }
    }
    if !config.collective.check_signatures && !config.has_library() {
        reader.refuse(
            "collective.check_signatures",
            "only mpi, gloo and nccl can do without; elsewhere it costs nothing",
        );
    }
    let has_library_sums = config.has_library() && !config.collective.reproducible;
    if config.train.reproducible && config.tensor_parallel.tp_size > 1 && has_library_sums {
        reader.refuse(
            "train.reproducible",
            "a library adds tensor-parallel sums in an order of its own; set collective.reproducible = true",
        );
    }
    if config.uses(Backend::NCCL) && config.cluster.device == DeviceChoice::Host {
        reader.refuse("cluster.device", "the back end \"nccl\" needs a GPU");
    }
}
