//! Synchronizers and strategies.

#[cfg(feature = "candle")]
mod candle;
mod compression;
mod gradients;
mod losses;
pub(crate) mod oracle;
mod pace;
mod replicas;
mod strategies;
#[cfg(feature = "train")]
mod training;

use std::path::{Path, PathBuf};

use rankwise::Session;
use rankwise::config::{OptimizerConfig, OptimizerKind};
use rankwise::sync::{
    AllReduceSynchronizer, Compressor, PSSynchronizer, Replica, Strategy, Variable,
};

fn data(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(file)
}

fn sgd() -> OptimizerConfig {
    let mut sgd = OptimizerConfig::default();
    sgd.kind = OptimizerKind::Sgd;
    sgd
}

fn compressed(compressor: Compressor) -> AllReduceSynchronizer {
    AllReduceSynchronizer { compressor, ..AllReduceSynchronizer::default() }
}

fn stale(rank: usize, staleness: i32) -> PSSynchronizer {
    PSSynchronizer { staleness, ..PSSynchronizer::on_rank(rank) }
}

fn asynchronous(rank: usize) -> PSSynchronizer {
    PSSynchronizer { sync: false, ..PSSynchronizer::on_rank(rank) }
}

/// A replica whose variables start at zero, with plain SGD.
fn zeros(session: &Session, variables: &[Variable], strategy: &Strategy) -> Replica {
    let values = variables.iter().map(|variable| (variable.clone(), vec![0.0; variable.size()]));
    Replica::new(session.world(), values, strategy, &sgd()).unwrap()
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) as usize % end
    }

    fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.below(2001) as f32 / 1000.0 - 1.0).collect()
    }
}
