//! The parameter server: the actor that holds variables, a host's cache, and the links to both.
//!
//! A server holds *pieces*: matrices that stand for a variable or for some of its parts. Each
//! worker has a link of its own to each server, so the loss of one worker fails no other's link.

mod actor;
mod cache;
mod client;
mod link;
mod pieces;
pub mod protocol;
mod service;
mod state;

use std::sync::Arc;

pub use client::Client;
use rankwise_engine::update::Optimizer;
pub use service::{Connection, Service};

/// What a server is told of one piece.
#[derive(Clone, Debug)]
pub struct Holding {
    /// The number of rows.
    pub rows: usize,
    /// The length of each.
    pub width: usize,
    /// Whether its gradients come as rows.
    pub is_sparse: bool,
    /// Whether a step's gradients are summed into one update, and not applied as they arrive.
    pub is_lockstep: bool,
    /// Whether the hosts' caches hold it.
    pub is_replicated: bool,
    /// Whether its gradient counts toward the norm.
    pub is_counted: bool,
    /// Its optimizer, before the first step.
    pub optimizer: Optimizer,
}

/// One server of a group. All members must describe it alike. Ranks are those of the group.
#[derive(Clone, Debug)]
pub struct ServerSpec {
    /// The rank that serves.
    pub rank: usize,
    /// What it holds.
    pub pieces: Vec<Holding>,
    /// For each cache, the workers that read from it. The first of them keeps it.
    pub caches: Vec<Arc<[usize]>>,
    /// How many steps a worker may complete beyond the slowest, if that is bounded.
    pub staleness: Option<u64>,
    /// Whether the workers go on when one of them is lost.
    pub outlives_workers: bool,
}

impl ServerSpec {
    /// Whether a step ends only when all workers have pushed their gradients.
    pub fn has_rounds(&self) -> bool {
        self.pieces.iter().any(|piece| piece.is_lockstep)
    }
}
