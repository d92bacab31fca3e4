//! The record of one recent call.

use std::fmt;
use std::time::Duration;

use rankwise_engine::call::CallKind;
use rankwise_engine::error::Ranks;
use serde::{Deserialize, Serialize};

/// The progress of a call in a [`CallRecord`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum CallState {
    /// The call has not started: it waits behind its group's earlier calls, or for the rank's thread to take it up.
    Queued,
    /// The call has started and has not finished.
    Running,
    /// The call has succeeded.
    Done,
    /// The call has failed or was refused.
    Failed,
}

/// The record of one of a rank's recent calls, like an entry of PyTorch's flight recorder. It prints as one line, and
/// the ranks in it are global ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallRecord {
    /// The rank that made the call.
    pub rank: usize,
    /// The label of the call's group.
    pub group: String,
    /// The kind of call, such as an all-reduce.
    pub kind: CallKind,
    /// A collective's sequence number in its group, from 0. It is `None` for a send, a receive or a call that was
    /// refused.
    pub number: Option<u64>,
    /// The rank at the other end of a send or receive.
    pub peer: Option<usize>,
    /// The tag of a send or receive.
    pub tag: Option<u64>,
    /// The name that `Group::named` gave the call, if any.
    pub name: Option<String>,
    /// The total size of the call's input and output buffers, in bytes.
    pub bytes: usize,
    /// Whether the call is queued, running, done or failed.
    pub state: CallState,
    /// How long before this record was taken the call was made.
    #[serde(with = "super::seconds")]
    pub age: Duration,
    /// The time from when the call was made until it finished, or until this record was taken.
    #[serde(with = "super::seconds")]
    pub latency: Duration,
    /// The ranks that the call is waiting for, or was waiting for when it failed.
    pub waiting_for: Vec<usize>,
    /// The error's message, if the call has failed.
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
