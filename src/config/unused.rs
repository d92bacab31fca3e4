//! Settings that have no effect beside the others. An override often turns a file's feature off and leaves its
//! options, so they are worth a warning and not a refusal.

use rankwise_actors::offload::Tier;

use super::{Config, OptimizerKind};

impl Config {
    /// Each key of a training run that is not at its default and does nothing, with what it needs.
    pub(crate) fn unused_keys(&self) -> Vec<(&'static str, &'static str)> {
        let (usual, mut unused) = (Self::default(), Vec::new());
        macro_rules! unless {
            ($is_used:expr, $need:expr, $($section:ident.$key:ident),+) => {$(
                if !$is_used && self.$section.$key != usual.$section.$key {
                    unused.push((concat!(stringify!($section), ".", stringify!($key)), $need));
                }
            )+};
        }
        let Self { train, offload, tensor_parallel, .. } = self;
        unless!(
            self.optimizer.kind == OptimizerKind::AdamW,
            "optimizer.kind = \"adamw\"",
            optimizer.betas,
            optimizer.eps
        );
        unless!(
            tensor_parallel.tp_size > 1,
            "tensor_parallel.tp_size above 1",
            tensor_parallel.sequence_parallel,
            tensor_parallel.async_communication,
            tensor_parallel.communication_backend
        );
        unless!(
            self.context_parallel.cp_size > 1,
            "context_parallel.cp_size above 1",
            context_parallel.method
        );
        unless!(
            self.pipeline_parallel.pp_size > 1,
            "pipeline_parallel.pp_size above 1",
            pipeline_parallel.schedule,
            pipeline_parallel.virtual_stages
        );
        unless!(self.is_sharded(), "zero.stage or offloading", zero.keep_whole);
        unless!(
            self.zero.stage == 3 || offload.params != Tier::Device,
            "zero.stage = 3 or offload.params",
            zero.prefetch
        );
        let has_disk = [offload.params, offload.grads, offload.optimizer].contains(&Tier::Disk)
            || tensor_parallel.memory_optimization_level == 3
                && offload.activations != Some(Tier::Cpu);
        unless!(has_disk, "something that is offloaded to \"disk\"", offload.dir);
        unless!(
            train.output.is_some(),
            "train.output",
            train.export_dtype,
            train.keep_checkpoints,
            train.overwrite,
            lora.merge
        );
        unless!(
            train.output.is_some() || train.resume.is_some(),
            "train.resume",
            train.allow_changed_data
        );
        unless!(
            self.collective.bytes_per_pack > 0,
            "collective.bytes_per_pack above 0",
            sync.chunk_size
        );
        unless!(self.cluster.shared_memory, "cluster.shared_memory", cluster.single_copy);
        unused
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Loader;

    #[test]
    fn a_key_is_unused_only_while_its_feature_is_off() {
        let unused = |settings: &str| {
            let config =
                settings.split(' ').try_fold(Loader::new(), Loader::set).unwrap().load().unwrap();
            Vec::from_iter(config.unused_keys().into_iter().map(|(key, _)| key))
        };
        for (key, value, off, on) in [
            ("optimizer.eps", "1e-6", "optimizer.kind=sgd", "optimizer.kind=adamw"),
            ("context_parallel.method", "ring", "zero.stage=1", "context_parallel.cp_size=2"),
            ("zero.prefetch", "1MiB", "zero.stage=2", "zero.stage=3"),
            (
                "offload.dir",
                "/scratch",
                "offload.grads=cpu",
                "tensor_parallel.memory_optimization_level=3",
            ),
            ("train.export_dtype", "bf16", "train.steps=1", "train.output=out"),
        ] {
            assert_eq!(unused(&format!("{key}={value} {off}")), [key]);
            assert!(unused(&format!("{key}={value} {on}")).is_empty() && unused(off).is_empty());
        }
    }
}
