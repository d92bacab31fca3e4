//! Every key, with the field that it sets and the values that it takes.

use super::loader::Reader;
use super::rules::{
    Choice, Flag, ModelPath, OnePath, OrNone, Pair, Paths, Real, Seed, Size, Time, Whole,
};
use super::{CommunicationBackend as Backend, Config, LrSchedule, OptimizerKind};
use crate::CollectiveCommunication as Communication;

/// The version of the file format that this build reads.
const VERSION: usize = 1;

const BACKENDS: Choice<Backend> = Choice(&[
    ("in-memory", Backend::InMemory),
    ("tcp", Backend::TCP),
    ("mpi", Backend::MPI),
    ("gloo", Backend::Gloo),
    ("nccl", Backend::NCCL),
]);
const COMMUNICATIONS: Choice<Communication> = Choice(&[
    ("auto", Communication::AUTO),
    ("ring", Communication::RING),
    ("nccl", Communication::NCCL),
]);
const OPTIMIZERS: Choice<OptimizerKind> =
    Choice(&[("adamw", OptimizerKind::AdamW), ("sgd", OptimizerKind::Sgd)]);
const SCHEDULES: Choice<LrSchedule> =
    Choice(&[("constant", LrSchedule::Constant), ("cosine", LrSchedule::Cosine)]);

const BELOW_ONE: Real = Real(|x| (0.0..1.0).contains(&x), "a number from 0 up to but not 1");
const NOT_NEGATIVE: Real = Real(|x| (0.0..=1e30).contains(&x), "a number from 0 to 1e30");
const POSITIVE: Real = Real(|x| (1e-30..=1e30).contains(&x), "a number from 1e-30 to 1e30");

pub(super) fn read_all(reader: &mut Reader, config: &mut Config) {
    let Config { cluster, collective, model, data, train, optimizer } = config;
    reader.read("version", &mut { VERSION }, Whole(1..=VERSION));

    reader.read("cluster.world_size", &mut cluster.world_size, Whole(1..=1 << 16));
    reader.read("cluster.backend", &mut cluster.backend, BACKENDS);
    reader.read("cluster.timeout", &mut cluster.timeout, OrNone(Time));
    reader.read("cluster.join_timeout", &mut cluster.join_timeout, Time);
    reader.read("cluster.shutdown_timeout", &mut cluster.shutdown_timeout, Time);
    reader.read("cluster.single_copy", &mut cluster.single_copy, Flag);

    reader.read("collective.communication", &mut collective.communication, COMMUNICATIONS);
    reader.read("collective.bytes_per_pack", &mut collective.bytes_per_pack, Size(0..=1 << 32));
    let queued = &mut collective.max_queued_bytes;
    reader.read("collective.max_queued_bytes", queued, Size(4 << 10..=1 << 44));

    let up_to = |limit| OrNone(Whole(1..=limit));
    reader.read("model.path", &mut model.path, OrNone(ModelPath));
    reader.read("model.tokenizer", &mut model.tokenizer, OrNone(OnePath));
    reader.read("model.hidden_size", &mut model.hidden_size, up_to(1 << 18));
    reader.read("model.intermediate_size", &mut model.intermediate_size, up_to(1 << 20));
    reader.read("model.num_hidden_layers", &mut model.num_hidden_layers, up_to(1 << 10));
    reader.read("model.num_attention_heads", &mut model.num_attention_heads, up_to(1 << 12));
    reader.read("model.num_key_value_heads", &mut model.num_key_value_heads, up_to(1 << 12));
    reader.read("model.vocab_size", &mut model.vocab_size, up_to(1 << 24));
    reader.read("model.tie_word_embeddings", &mut model.tie_word_embeddings, OrNone(Flag));

    reader.read("data.path", &mut data.path, Paths);
    reader.read("data.shuffle", &mut data.shuffle, Flag);

    reader.read("train.steps", &mut train.steps, Whole(1..=1 << 32));
    reader.read("train.global_batch", &mut train.global_batch, Whole(1..=1 << 24));
    reader.read("train.seq_len", &mut train.seq_len, Whole(2..=1 << 24));
    reader.read("train.seed", &mut train.seed, Seed);
    reader.read("train.micro_batch", &mut train.micro_batch, up_to(1 << 24));
    reader.read("train.threads", &mut train.threads, up_to(1 << 10));
    reader.read("train.output", &mut train.output, OrNone(OnePath));
    reader.read("train.overwrite", &mut train.overwrite, Flag);

    reader.read("optimizer.kind", &mut optimizer.kind, OPTIMIZERS);
    reader.read("optimizer.lr", &mut optimizer.lr, NOT_NEGATIVE);
    reader.read("optimizer.betas", &mut optimizer.betas, Pair(BELOW_ONE));
    reader.read("optimizer.eps", &mut optimizer.eps, POSITIVE);
    reader.read("optimizer.momentum", &mut optimizer.momentum, BELOW_ONE);
    reader.read("optimizer.weight_decay", &mut optimizer.weight_decay, NOT_NEGATIVE);
    reader.read("optimizer.clip_norm", &mut optimizer.clip_norm, NOT_NEGATIVE);
    reader.read("optimizer.warmup_steps", &mut optimizer.warmup_steps, Whole(0..=1 << 32));
    reader.read("optimizer.schedule", &mut optimizer.schedule, SCHEDULES);
    reader.read("optimizer.min_lr", &mut optimizer.min_lr, NOT_NEGATIVE);

    if optimizer.momentum != 0.0 && optimizer.kind != OptimizerKind::Sgd {
        reader.refuse("optimizer.momentum", "only sgd has it; adamw has optimizer.betas");
    }
    if optimizer.min_lr != 0.0 && optimizer.schedule != LrSchedule::Cosine {
        reader.refuse("optimizer.min_lr", "it needs optimizer.schedule = \"cosine\"");
    }
    if optimizer.min_lr > optimizer.lr {
        reader.refuse("optimizer.min_lr", "it is above optimizer.lr");
    }
}
