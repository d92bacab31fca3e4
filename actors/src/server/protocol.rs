//! What workers and servers say to each other.
//!
//! A worker sends its requests in batches. Only the last of a batch may be one that has a reply,
//! and the worker sends no more until that has come.

use actix::Message;
use rankwise_engine::gradient::Gradient;
use rankwise_engine::pending::Promise;
use rankwise_engine::{Error, Result, error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Numbers that travel beside a message, as they are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Payload {
    pub(super) len: usize,
    /// The numbers.
    #[serde(skip)]
    pub values: Vec<f32>,
}

impl From<Vec<f32>> for Payload {
    fn from(values: Vec<f32>) -> Self {
        Self { len: values.len(), values }
    }
}

/// A piece by its number on its server, and some of its rows or else all.
pub type Selection = (usize, Option<Vec<usize>>);

/// How new a copy of a server's values is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stamp {
    /// It grows with every step of any worker.
    pub version: u64,
    /// The copy has all workers' updates up to this step.
    pub floor: u64,
}

impl Stamp {
    /// Only the values after all workers have left are this new.
    pub const FINAL: Self = Self { version: 0, floor: u64::MAX };

    pub(super) fn satisfies(self, wanted: Self) -> bool {
        self.version >= wanted.version && self.floor >= wanted.floor
    }
}

/// A sum of losses, and the count that it is to be divided by.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LossSum {
    /// The sum of the examples' losses.
    pub sum: f64,
    /// How many examples it covers.
    pub count: f64,
}

impl std::ops::Add for LossSum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, count: self.count + other.count }
    }
}

/// What a worker tells of its step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Figures {
    /// The learning rate.
    pub lr: f64,
    /// The loss of its own examples.
    pub loss: LossSum,
}

/// The figures of all workers that took part in a step.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// How many they are.
    pub workers: usize,
    /// Their common learning rate.
    pub lr: f64,
    /// The loss of all their examples.
    pub loss: LossSum,
}

impl Tally {
    /// Adds up the figures of ranks of the job, whatever their learning rates.
    pub(super) fn of(figures: &[(usize, Figures)]) -> Self {
        let loss = figures.iter().fold(LossSum::default(), |all, (_, one)| all + one.loss);
        let lr = figures.first().map_or(0.0, |(_, first)| first.lr);
        Self { workers: figures.len(), lr, loss }
    }

    /// Adds up the figures of ranks of the job that share one update.
    pub fn of_round(step: u64, figures: &[(usize, Figures)]) -> Result<Self> {
        let tally = Self::of(figures);
        let Some((rank, other)) = figures.iter().find(|(_, one)| one.lr != tally.lr) else {
            return Ok(tally);
        };
        let sides = [(figures[0].0, tally.lr.to_string()), (*rank, other.lr.to_string())];
        Err(error::mismatch(format!("step {step}"), "learning rate", sides))
    }
}

/// What a worker asks of a server.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// A piece's first values.
    Load(usize, Payload),
    /// Replaces a piece's state with one that [`Save`](Self::Save) gave.
    Restore(usize, u64, Vec<Payload>),
    /// The reply is the piece's [`Reply::State`].
    Save(usize),
    /// This step's gradient for a piece.
    Push(Selection, Payload),
    /// Ends a step's pushes. The reply is a [`Receipt`], once the worker may go on.
    Commit {
        /// `None` from a worker that only keeps pace with the others.
        figures: Option<Figures>,
        /// Multiplies the gradients that are applied on arrival. With `None` they are dropped.
        scale: Option<f64>,
    },
    /// Applies a lockstep step's sums, unless another worker has had that done.
    Apply {
        /// The step, from 1.
        step: u64,
        /// Multiplies the sums. With `None` they are dropped.
        scale: Option<f64>,
    },
    /// The worker has its new values, so its step counts as completed.
    Complete,
    /// The reply has the values, once they are at least this new.
    Pull(Vec<Selection>, Stamp),
    /// The worker takes no more steps. The reply is a [`Receipt`], once all have left.
    Leave,
    /// Nothing more will be asked.
    Goodbye,
}

impl Request {
    /// Pushes `gradient` for a piece.
    pub fn push(piece: usize, Gradient { rows, values }: Gradient) -> Self {
        Self::Push((piece, rows), values.into())
    }

    pub(super) fn has_reply(&self) -> bool {
        !matches!(self, Self::Push(..) | Self::Apply { .. } | Self::Complete | Self::Goodbye)
    }
}

/// How things stand on a server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    /// Of this step in lockstep, and otherwise of each worker's latest.
    pub tally: Tally,
    /// The sum of the squares of its lockstep pieces' summed gradients.
    pub squares: f64,
    /// How many steps this worker is ahead of the slowest.
    pub lead: u64,
    /// The ranks of the job that it goes on without, each with the cause.
    pub lost: Vec<(usize, Error)>,
}

/// What a server answers.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The requests need no other answer.
    Done,
    /// To [`Request::Commit`] and [`Request::Leave`].
    Receipt(Receipt),
    /// To [`Request::Pull`], in the order asked for.
    Values(Vec<Payload>, Stamp),
    /// A piece's count of updates, and its values followed by its moments.
    State(u64, Vec<Payload>),
}

/// A message whose payloads are sent apart from it.
pub(super) trait WithPayloads: Serialize + DeserializeOwned {
    fn payloads(&mut self) -> Vec<&mut Payload>;
}

impl WithPayloads for Vec<Request> {
    fn payloads(&mut self) -> Vec<&mut Payload> {
        let payloads = self.iter_mut().flat_map(|request| match request {
            Request::Load(_, payload) | Request::Push(_, payload) => std::slice::from_mut(payload),
            Request::Restore(_, _, payloads) => payloads,
            _ => &mut [],
        });
        payloads.collect()
    }
}

impl WithPayloads for Reply {
    fn payloads(&mut self) -> Vec<&mut Payload> {
        if let Self::Values(payloads, _) | Self::State(_, payloads) = self {
            payloads.iter_mut().collect()
        } else {
            Vec::new()
        }
    }
}

/// What reaches the mailbox of a server or a cache.
pub(super) struct Incoming {
    /// A worker's rank in the group, or past those the number of a cache.
    pub(super) sender: usize,
    /// A batch, or why no more will come.
    pub(super) requests: Result<Vec<Request>>,
    pub(super) reply: Option<Promise<Reply>>,
}

impl Message for Incoming {
    type Result = ();
}

/// The error for a message that no correct peer sends.
pub fn violation(what: &str) -> Error {
    error::system("follow the parameter server's protocol", what)
}
