//! The one error type of sessions and calls. It is serializable, since ranks tell each other why
//! a group failed.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The result of a rankwise call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a session could not start or a call failed. Every rank in it is a rank of the whole job,
/// not of a sub-group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is unknown or has a bad value.
    #[error("{key} (from {origin}): {problem}")]
    #[non_exhaustive]
    Config {
        /// The setting, such as `cluster.timeout`.
        key: String,
        /// The file, variable or flag that gave it.
        origin: String,
        /// What is wrong, and what is allowed.
        problem: String,
    },

    /// A strategy cannot be read or written, or does not fit the model or the job.
    #[error(
        "strategy{}: {}{problem}",
        file.as_ref().map(|file| format!(" {file}")).unwrap_or_default(),
        variable.as_ref().map(|name| format!("variable {name:?}: ")).unwrap_or_default()
    )]
    #[non_exhaustive]
    Strategy {
        /// Its file, if one is known.
        file: Option<String>,
        /// The variable or the part of one, if one is at fault.
        variable: Option<String>,
        /// What is wrong.
        problem: String,
    },

    /// A checkpoint cannot be written or read, or does not fit the model.
    #[error("checkpoint {file}: {problem}")]
    #[non_exhaustive]
    Checkpoint {
        /// Its folder, or the file at fault.
        file: String,
        /// What is wrong.
        problem: String,
    },

    /// The ranks of a job could not find each other.
    #[error("could not join the job: {reason}")]
    #[non_exhaustive]
    Join {
        /// What stood in the way.
        reason: String,
    },

    /// A call's arguments make no sense, such as an average of bools.
    #[error("rank {rank} refused {call}: {reason}")]
    #[non_exhaustive]
    Refused {
        /// The rank that made the call.
        rank: usize,
        /// The call.
        call: String,
        /// What is wrong with it.
        reason: String,
    },

    /// An async call found its group's queue full.
    #[error(
        "rank {rank} refused {call}: its group's queue is at the limit of {limit} bytes; \
         await `Group::room` first, or raise collective.max_queued_bytes"
    )]
    #[non_exhaustive]
    QueueFull {
        /// The rank that made the call.
        rank: usize,
        /// The call.
        call: String,
        /// The limit in bytes.
        limit: usize,
    },

    /// Two ranks made different calls at the same place in a group's order.
    #[error(
        "ranks differ in the {field} of {call}: rank {} has {}, rank {} has {}",
        ranks[0], values[0], ranks[1], values[1]
    )]
    #[non_exhaustive]
    Mismatch {
        /// The call.
        call: String,
        /// What differs, such as `length` or `operator`.
        field: String,
        /// Two ranks that disagree, the lower first.
        ranks: [usize; 2],
        /// What each of them gave.
        values: Box<[String; 2]>,
    },

    /// A call did not finish in time.
    #[error(
        "{call} timed out on rank {rank} after {after:?}, waiting for {}{}",
        Ranks(waiting_for),
        LastCalls(last_calls)
    )]
    #[non_exhaustive]
    Timeout {
        /// The rank whose deadline passed first.
        rank: usize,
        /// The call.
        call: String,
        /// Its time-out.
        after: Duration,
        /// The ranks that never made the call, or else those that it was waiting for.
        waiting_for: Vec<usize>,
        /// For each rank that never made the call, what it did last in this group.
        last_calls: Vec<(usize, String)>,
    },

    /// The survivors of a group could not go on together, or went on without this rank.
    #[error("could not regroup: {reason}")]
    #[non_exhaustive]
    Regroup {
        /// What stood in the way.
        reason: String,
    },

    /// A rank that the call needs is no longer there.
    #[error("rank {rank} {cause}")]
    #[non_exhaustive]
    RankLost {
        /// The rank.
        rank: usize,
        /// What is known of its end.
        cause: Departure,
    },

    /// A blocking call was made on the thread that would have to serve it.
    #[error(
        "a blocking call was made on a rank's own arbiter or in `Simulation::run`; await its async form \
         if it has one, or else make it on a thread that may block, as under `Simulation::run_blocking`"
    )]
    BlockingOnArbiter,

    /// The session was shut down before the call finished.
    #[error("the session is closed")]
    Closed,

    /// A rank's code panicked in a simulation, or was still waiting at its time limit.
    #[error("the simulation failed, and seed {seed} replays it: {reason}")]
    #[non_exhaustive]
    Simulation {
        /// The seed.
        seed: u64,
        /// What happened, and the faults before it.
        reason: String,
    },

    /// The operating system refused something, or a peer broke the protocol.
    #[error("could not {action}: {reason}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: String,
        /// Why it failed.
        reason: String,
    },

    /// A sequencer's request got no answer.
    #[error("the request {}: {cause}", if *may_have_run { "may have run" } else { "has not run" })]
    #[non_exhaustive]
    Interrupted {
        /// Whether any rank may have begun it. If not, it is safe to submit it again elsewhere.
        may_have_run: bool,
        /// What interrupted it.
        cause: Box<Error>,
    },
}

/// How a lost rank went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Departure {
    /// It dropped the group or closed its session.
    Left,
    /// Its process ended, or it closed its session before it could be asked.
    Disconnected,
    /// It could never be reached, for this reason. It may have ended, or have a wrong address.
    Unreachable(String),
    /// It has answered no heartbeat for this long.
    Silent(Duration),
    /// Its code, or one of its actors, panicked with this message.
    Panicked(String),
    /// It gave up for this reason.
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
