//! Where a strategy puts each variable, and what that costs each rank.

use std::fmt;

use bytesize::ByteSize;
use rankwise_engine::kernel::compress::packed_len;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::{Compressor, Strategy, Variable};
use crate::Result;
use crate::config::OptimizerConfig;
use crate::params::plan::{Method, Piece, Plan, cache_readers};
use crate::params::strategy::first_ranks;

const VALUE: u64 = size_of::<f32>() as u64;
const ROW_NUMBER: u64 = size_of::<u64>() as u64;
/// The table shows this many of a variable's places.
const SHOWN: usize = 4;

/// Where a strategy places each variable, and the memory and traffic that this costs each rank. [`Strategy::overview`]
/// computes it, and `Display` prints it as two tables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// The placement of each variable, in the order in which the variables were given.
    pub variables: Vec<VariablePlaces>,
    /// The memory and traffic of each rank, in rank order.
    pub ranks: Vec<RankBytes>,
}

/// Where a strategy places one variable: in all-reduces or on parameter servers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VariablePlaces {
    /// The variable that is placed.
    #[serde(flatten, serialize_with = "documented_fields")]
    pub variable: Variable,
    /// A description of each all-reduce or server that the variable goes to, with the number of the variable's parts
    /// that go there. It is empty for a frozen variable.
    pub places: Vec<(String, usize)>,
}

/// A variable's own form has private fields, which must not become part of the program's output.
fn documented_fields<S: Serializer>(variable: &Variable, to: S) -> Result<S::Ok, S::Error> {
    let mut fields = to.serialize_map(Some(3))?;
    fields.serialize_entry("name", &variable.name)?;
    fields.serialize_entry("shape", &variable.shape)?;
    fields.serialize_entry("is_sparse", &variable.is_sparse)?;
    fields.end()
}

/// An estimate of the bytes that one rank holds in memory, and sends and receives in each step. Message headers are not
/// counted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RankBytes {
    /// The bytes that the rank holds as a worker: weights, gradients, optimizer state and error-feedback residuals.
    pub worker: u64,
    /// The bytes that the rank holds as a parameter server: weights, one step's summed gradients, optimizer state, and
    /// its host's cache of weights.
    pub server: u64,
    /// The bytes that the rank sends to other ranks in each step.
    pub sent: u64,
    /// The bytes that the rank receives from other ranks in each step.
    pub received: u64,
}

struct Count<'a> {
    ranks: Vec<RankBytes>,
    hosts: &'a [usize],
    moments: u64,
}

impl Count<'_> {
    /// Has every worker hold `bytes` more.
    fn holds(&mut self, bytes: u64) {
        self.ranks.iter_mut().for_each(|rank| rank.worker += bytes);
    }

    fn moves(&mut self, from: usize, to: usize, bytes: u64) {
        if from != to {
            self.ranks[from].sent += bytes;
            self.ranks[to].received += bytes;
        }
    }

    /// `touched` is the number of its rows that a worker uses in a step, if it is sparse.
    fn add(&mut self, Piece { cut, method, .. }: &Piece, touched: Option<usize>) {
        let (count, whole) = (self.ranks.len() as u64, cut.len() as u64 * VALUE);
        let values = touched.map_or(cut.len(), |rows| rows * cut.width);
        let (used, numbers) = (values as u64 * VALUE, touched.unwrap_or(0) as u64 * ROW_NUMBER);
        let serving = match method {
            Method::Served(serving) => serving,
            Method::Reduced(reduce) => {
                let (bytes, residuals) = match reduce.compressor {
                    Compressor::NoneCompressor => (used, 0),
                    Compressor::HorovodCompressor => (packed_len(values) as u64 * 2, 0),
                    Compressor::HorovodCompressorEF => {
                        (packed_len(values) as u64 * 2, whole + whole / count)
                    }
                };
                let moved = match touched {
                    Some(_) => (bytes + numbers) * (count - 1),
                    None => 2 * (bytes - bytes / count),
                };
                for rank in &mut self.ranks {
                    rank.worker += whole * (1 + self.moments) + used + residuals;
                    (rank.sent, rank.received) = (rank.sent + moved, rank.received + moved);
                }
                return;
            }
        };
        self.ranks[serving.rank].server += whole * (1 + self.moments) + whole.min(used * count);
        let mut sources = vec![serving.rank; self.ranks.len()];
        for readers in
            cache_readers(serving.rank, self.hosts).iter().filter(|_| serving.is_replicated)
        {
            self.ranks[readers[0]].server += whole;
            readers[1..].iter().for_each(|&reader| sources[reader] = readers[0]);
        }
        for (worker, source) in sources.into_iter().enumerate() {
            self.ranks[worker].worker += 2 * used;
            self.moves(worker, serving.rank, used + 2 * numbers);
            self.moves(source, worker, used);
        }
    }
}

impl Strategy {
    /// Computes where this strategy places each variable in a job of `ranks` ranks, and estimates each rank's memory
    /// and traffic. It does not communicate.
    ///
    /// The ranks' hosts come from the strategy's `replicas`, and without those all ranks count as one host. Each worker
    /// is assumed to touch `rows_per_step` distinct rows of each sparse variable in a step.
    pub fn overview(
        &self,
        variables: &[Variable],
        ranks: usize,
        optimizer: &OptimizerConfig,
        rows_per_step: usize,
    ) -> Result<Overview> {
        let plan = Plan::new(self, variables, (0..variables.len()).collect(), ranks.max(1))?;
        let mut hosts =
            Vec::from_iter(first_ranks(&self.replicas)?.into_iter().map(|(_, first)| first));
        hosts.resize(ranks.max(1), 0);
        let moments = optimizer.method().moments() as u64;
        let mut count =
            Count { ranks: vec![RankBytes::default(); hosts.len()], hosts: &hosts, moments };
        for piece in &plan.pieces {
            let variable = &variables[piece.variable];
            let share = piece.cut.height as f64 / variable.rows().max(1) as f64;
            let touched = (rows_per_step.min(variable.rows()) as f64 * share).round() as usize;
            count.add(piece, variable.is_sparse.then_some(touched));
            if piece.serving().is_some() && plan.is_reduced(piece.variable) {
                // Workers keep the moments of all of a variable that they update any of.
                count.holds(piece.cut.len() as u64 * VALUE * moments);
            }
        }
        let frozen = variables.iter().zip(&plan.spans).filter(|(_, pieces)| pieces.is_empty());
        let bytes =
            |it: &Variable| it.size() as u64 * it.pretrained.map_or(VALUE, |it| it.size() as u64);
        count.holds(frozen.map(|(variable, _)| bytes(variable)).sum());
        let places = |(index, variable): (usize, &Variable)| VariablePlaces {
            variable: variable.clone(),
            places: plan
                .pieces_of(index)
                .map(|(_, it)| (it.method.to_string(), it.parts))
                .collect(),
        };
        Ok(Overview {
            variables: variables.iter().enumerate().map(places).collect(),
            ranks: count.ranks,
        })
    }
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(
            self.variables.iter().map(|it| it.variable.name.escape_debug().to_string()),
        );
        let width = names.iter().map(String::len).max().unwrap_or(0).clamp(8, 200);
        writeln!(f, "{:width$}  {:22}  goes to", "variable", "shape")?;
        for (name, VariablePlaces { variable, places }) in names.iter().zip(&self.variables) {
            let shape =
                format!("{:?}{}", variable.shape, if variable.is_sparse { " sparse" } else { "" });
            let mut shown =
                Vec::from_iter(places.iter().take(SHOWN).map(|(place, parts)| match parts {
                    1 if places.len() == 1 => place.clone(),
                    1 => format!("1 part: {place}"),
                    _ => format!("{parts} parts: {place}"),
                }));
            shown.extend(
                (places.len() > SHOWN).then(|| format!("and {} more", places.len() - SHOWN)),
            );
            writeln!(f, "{name:width$}  {shape:22}  {}", shown.join("; "))?;
        }
        write!(
            f,
            "\nrank  {:>16}  {:>16}  {:>16}  {:>16}",
            "holds as worker", "holds as server", "sends a step", "receives a step"
        )?;
        for (rank, RankBytes { worker, server, sent, received }) in self.ranks.iter().enumerate() {
            write!(f, "\n{rank:>4}")?;
            for bytes in [worker, server, sent, received] {
                write!(f, "  {:>16}", ByteSize(*bytes).to_string())?;
            }
        }
        Ok(())
    }
}
