//! The record of one recent call.

use std::fmt;
use std::time::Duration;

use rankwise_engine::call::CallKind;
use rankwise_engine::error::Ranks;
use serde::{Deserialize, Serialize};

/// How far a call has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum CallState {
    /// It waits behind the group's earlier calls, or for the rank's arbiter.
    Queued,
    /// It has started.
    Running,
    /// It has succeeded.
    Done,
    /// It has failed or was refused.
    Failed,
}

/// One of a rank's recent calls. It prints as one line. Ranks are those of the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallRecord {
    /// The rank that made it.
    pub rank: usize,
    /// Its group's label.
    pub group: String,
    /// What it is.
    pub kind: CallKind,
    /// A collective's place in its group's order, from 0.
    pub number: Option<u64>,
    /// The other end of a send or receive.
    pub peer: Option<usize>,
    /// The tag of a send or receive.
    pub tag: Option<u64>,
    /// The name that the caller gave it.
    pub name: Option<String>,
    /// The bytes of its buffers.
    pub bytes: usize,
    /// How far it has come.
    pub state: CallState,
    /// How long ago it was made.
    #[serde(with = "super::seconds")]
    pub age: Duration,
    /// How long it took, or has taken so far.
    #[serde(with = "super::seconds")]
    pub latency: Duration,
    /// The ranks that it is waiting for, or was when it failed.
    pub waiting_for: Vec<usize>,
    /// Why it failed.
    pub error: Option<String>,
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, group, kind, bytes, latency, .. } = self;
        write!(f, "rank {rank}: {kind}")?;
        self.number.iter().try_for_each(|number| write!(f, " #{number}"))?;
        self.name.iter().try_for_each(|name| write!(f, " {name:?}"))?;
        if let Some((peer, tag)) = self.peer.zip(self.tag) {
            write!(f, " with rank {peer}, tag {tag},")?;
        }
        let state = match self.state {
            CallState::Queued => "queued for",
            CallState::Running => "running for",
            CallState::Done => "done in",
            CallState::Failed => "failed after",
        };
        write!(f, " of {bytes} bytes in {group:?}, {state} {latency:.1?}")?;
        if !self.waiting_for.is_empty() {
            write!(f, ", waiting for {}", Ranks(&self.waiting_for))?;
        }
        Ok(())
    }
}
