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

use rankwise::Session;
use rankwise::config::{OptimizerConfig, OptimizerKind};
use rankwise::sync::{
    AllReduceSynchronizer, Compressor, PSSynchronizer, Replica, Strategy, Variable,
};

use crate::support::data;
use crate::support::random::Random;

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
