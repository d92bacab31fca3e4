//! The one error type of sessions and calls. It is serializable, since ranks tell each other why
//! a group failed.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The result of a rankwise call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a session that could not start or a call that failed, like PyTorch's `DistError`. Every rank in it is a
/// global rank, not a rank within a subgroup.
#[doc(alias = "DistError")]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is unknown or has a bad value.
    #[error("{key} (from {origin}): {problem}")]
    #[non_exhaustive]
    Config {
        /// The setting, such as `cluster.timeout`.
        key: String,
        /// The file, environment variable or flag that gave the setting.
        origin: String,
        /// What is wrong with the setting, and what is allowed.
        problem: String,
    },

    /// A strategy, which says how a model's variables are synchronized, cannot be read or written, or does not fit the
    /// model or the job.
    #[error(
        "strategy{}: {}{problem}",
        file.as_ref().map(|file| format!(" {file}")).unwrap_or_default(),
        variable.as_ref().map(|name| format!("variable {name:?}: ")).unwrap_or_default()
    )]
    #[non_exhaustive]
    Strategy {
        /// The strategy's file, if one is known.
        file: Option<String>,
        /// The model's variable, or part of a variable, that is at fault, if there is one.
        variable: Option<String>,
        /// What is wrong with the strategy.
        problem: String,
    },

    /// A checkpoint cannot be written or read, or does not fit the model.
    #[error("checkpoint {file}: {problem}")]
    #[non_exhaustive]
    Checkpoint {
        /// The checkpoint's folder, or the file in it that is at fault.
        file: String,
        /// What is wrong with the checkpoint.
        problem: String,
    },

    /// The ranks could not find each other to form the job, or a running job did not admit this process.
    #[error("could not join the job: {reason}")]
    #[non_exhaustive]
    Join {
        /// Why joining failed.
        reason: String,
    },

    /// A call was refused because its arguments are invalid, such as an average of bools, or because it is not possible
    /// in this session.
    #[error("rank {rank} refused {call}: {reason}")]
    #[non_exhaustive]
    Refused {
        /// The rank that made the call.
        rank: usize,
        /// A description of the refused call.
        call: String,
        /// Why the call was refused.
        reason: String,
    },

    /// An async call found its group's queue full, or a request found its sequencer's queue full. For a call, await
    /// `Group::room` first or use the blocking form.
    #[error(
        "rank {rank} refused {call}: its group's queue is at the limit of {limit} bytes; \
         wait for earlier ones, as `Group::room` does, or raise collective.max_queued_bytes"
    )]
    #[non_exhaustive]
    QueueFull {
        /// The rank that made the call.
        rank: usize,
        /// A description of the call that found no room.
        call: String,
        /// The queue's limit in bytes, which is `collective.max_queued_bytes`.
        limit: usize,
    },

    /// Two ranks made different calls at the same position in a group's sequence of calls, or a send and its receive
    /// differ.
    #[error(
        "ranks differ in the {field} of {call}: rank {} has {}, rank {} has {}",
        ranks[0], values[0], ranks[1], values[1]
    )]
    #[non_exhaustive]
    Mismatch {
        /// A description of the call on which the ranks differ.
        call: String,
        /// The property of the call that differs, such as `length` or `operator`.
        field: String,
        /// Two ranks that disagree, the lower first.
        ranks: [usize; 2],
        /// The value that each of the two ranks gave, in the order of `ranks`.
        values: Box<[String; 2]>,
    },

    /// A call did not finish within `cluster.timeout`, or the time-out of `Group::with_timeout`.
    #[error(
        "{call} timed out on rank {rank} after {after:?}, waiting for {}{}",
        Ranks(waiting_for),
        LastCalls(last_calls)
    )]
    #[non_exhaustive]
    Timeout {
        /// The rank whose deadline passed first.
        rank: usize,
        /// A description of the call that timed out.
        call: String,
        /// The time-out that the call exceeded.
        after: Duration,
        /// The ranks that never made the call, or if all made it, the ranks that it was waiting for.
        waiting_for: Vec<usize>,
        /// Each rank that never made the call, with a description of what it did last in this group.
        last_calls: Vec<(usize, String)>,
    },

    /// The survivors of a group could not form a new group, or formed it without this rank.
    #[error("could not regroup: {reason}")]
    #[non_exhaustive]
    Regroup {
        /// Why regrouping failed.
        reason: String,
    },

    /// A rank that the call needs has left, died, stopped answering, panicked or aborted.
    #[error("rank {rank} {cause}")]
    #[non_exhaustive]
    RankLost {
        /// The rank that was lost.
        rank: usize,
        /// How the rank was lost, as far as that is known.
        cause: Departure,
    },

    /// A blocking call was made on a thread that must not block: a rank's own event-loop thread, its *arbiter*, where
    /// `Session::spawn` runs code, or the thread of `Simulation::run`. Await the call's async form instead.
    #[error(
        "a blocking call was made on a rank's own arbiter or in `Simulation::run`; await its async form \
         if it has one, or else make it on a thread that may block, as under `Simulation::run_blocking`"
    )]
    BlockingOnArbiter,

    /// This rank's session was shut down before the call was made or had finished.
    #[error("the session is closed")]
    Closed,

    /// A simulation failed because a rank's code panicked, awaited something outside the simulation, or was still
    /// waiting at `sim.time_limit`.
    #[error("the simulation failed, and seed {seed} replays it: {reason}")]
    #[non_exhaustive]
    Simulation {
        /// The seed that replays the failed run.
        seed: u64,
        /// What went wrong, and the faults that happened before it.
        reason: String,
    },

    /// The operating system, a device or a back end's library reported a failure, or a peer broke the protocol.
    #[error("could not {action}: {reason}")]
    #[non_exhaustive]
    System {
        /// The action that failed, such as `start a thread`.
        action: String,
        /// Why the action failed.
        reason: String,
    },

    /// A request to an `ElasticSequencer` got no response, because its view failed or this rank stopped serving.
    #[error("the request {}: {cause}", if *may_have_run { "may have run" } else { "has not run" })]
    #[non_exhaustive]
    Interrupted {
        /// Whether any rank may have begun to run the request. If not, it is safe to submit it again elsewhere.
        may_have_run: bool,
        /// The error that interrupted the request.
        cause: Box<Error>,
    },
}

/// The way in which a rank was lost, as [`Error::RankLost`] reports it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Departure {
    /// The rank dropped the group or shut its session down.
    Left,
    /// The rank's connections closed without notice: its process ended, or its session had closed before it was
    /// contacted.
    Disconnected,
    /// The rank could not be reached, for the given reason. It may have ended, or have a wrong address.
    Unreachable(String),
    /// The rank has answered no heartbeat for the given time, so it is stopped or cut off.
    Silent(Duration),
    /// The rank's code, or one of its actors, panicked with the given message.
    Panicked(String),
    /// The rank aborted the group or its session, for the given reason.
    Aborted(String),
}

impl Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left => f.write_str("left the group without making this call"),
            Self::Disconnected => f.write_str("is gone: its process or its session ended"),
            Self::Unreachable(reason) => write!(f, "is gone or cannot be reached: {reason}"),
            Self::Silent(time) => {
                write!(f, "is stopped or cut off: it missed the heartbeat time-out of {time:?}")
            }
            Self::Panicked(message) => write!(f, "panicked: {message}"),
            Self::Aborted(reason) => write!(f, "aborted: {reason}"),
        }
    }
}

impl Departure {
    /// The departure of a rank that panicked with `payload`.
    #[doc(hidden)]
    pub fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::Panicked(text.unwrap_or("no message").to_owned())
    }
}

/// The most ranks that a message lists.
const SHOWN: usize = 16;

struct LastCalls<'a>(&'a [(usize, String)]);

impl Display for LastCalls<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().take(SHOWN).try_for_each(|(rank, last)| write!(f, "; rank {rank} {last}"))
    }
}

/// Prints as "rank 1" or "ranks 1, 3", shortened when there are many.
pub struct Ranks<'a>(pub &'a [usize]);

impl Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [] => f.write_str("earlier calls"),
            [rank] => write!(f, "rank {rank}"),
            [first, rest @ ..] => {
                write!(f, "ranks {first}")?;
                rest.iter().take(SHOWN - 1).try_for_each(|rank| write!(f, ", {rank}"))?;
                match self.0.len().saturating_sub(SHOWN) {
                    0 => Ok(()),
                    more => write!(f, " and {more} more"),
                }
            }
        }
    }
}

// The variants can grow fields, so other crates build them through these functions. They are free
// functions to stay out of the public API of `Error`.

/// An [`Error::Config`].
pub fn config(key: impl Display, origin: impl Display, problem: impl Display) -> Error {
    Error::Config { key: key.to_string(), origin: origin.to_string(), problem: problem.to_string() }
}

/// An [`Error::Strategy`] about the whole of a strategy.
pub fn strategy(problem: impl Display) -> Error {
    Error::Strategy { file: None, variable: None, problem: problem.to_string() }
}

/// An [`Error::Strategy`] about one variable.
pub fn variable(name: &str, problem: impl Display) -> Error {
    let variable = Some(name.chars().take(300).collect());
    Error::Strategy { file: None, variable, problem: problem.to_string() }
}

/// An [`Error::Checkpoint`].
pub fn checkpoint(file: &std::path::Path, problem: impl Display) -> Error {
    Error::Checkpoint { file: file.display().to_string(), problem: problem.to_string() }
}

/// An [`Error::Join`].
pub fn join(reason: impl Display) -> Error {
    Error::Join { reason: reason.to_string() }
}

/// An [`Error::Refused`].
pub fn refused(rank: usize, call: impl Display, reason: impl Display) -> Error {
    Error::Refused { rank, call: call.to_string(), reason: reason.to_string() }
}

/// An [`Error::QueueFull`].
pub fn queue_full(rank: usize, call: impl Display, limit: usize) -> Error {
    Error::QueueFull { rank, call: call.to_string(), limit }
}

/// An [`Error::Mismatch`] between two ranks, each with its value, in either order.
pub fn mismatch(call: impl Display, field: &str, mut sides: [(usize, String); 2]) -> Error {
    sides.sort_by_key(|(rank, _)| *rank);
    let [(low, low_value), (high, high_value)] = sides;
    Error::Mismatch {
        call: call.to_string(),
        field: field.to_owned(),
        ranks: [low, high],
        values: Box::new([low_value, high_value]),
    }
}

/// An [`Error::Timeout`]. Where some ranks have `last_calls`, those are the ones waited for.
pub fn timeout(
    rank: usize,
    call: impl Display,
    after: Duration,
    awaited: Vec<usize>,
    last_calls: Vec<(usize, String)>,
) -> Error {
    let absent: Vec<_> = last_calls.iter().map(|(rank, _)| *rank).collect();
    let waiting_for = if absent.is_empty() { awaited } else { absent };
    Error::Timeout { rank, call: call.to_string(), after, waiting_for, last_calls }
}

/// An [`Error::Regroup`].
pub fn regroup(reason: impl Display) -> Error {
    Error::Regroup { reason: reason.to_string() }
}

/// An [`Error::RankLost`].
pub fn rank_lost(rank: usize, cause: Departure) -> Error {
    Error::RankLost { rank, cause }
}

/// An [`Error::Interrupted`].
pub fn interrupted(may_have_run: bool, cause: Error) -> Error {
    Error::Interrupted { may_have_run, cause: Box::new(cause) }
}

/// An [`Error::Simulation`].
pub fn simulation(seed: u64, reason: impl Display) -> Error {
    Error::Simulation { seed, reason: reason.to_string() }
}

/// An error's text, followed by that of its causes.
pub fn with_sources(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// An [`Error::System`].
pub fn system(action: impl Display, reason: impl Display) -> Error {
    Error::System { action: action.to_string(), reason: reason.to_string() }
}
