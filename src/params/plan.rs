//! A strategy as a job runs it. The parts of a variable that go the same way are one *piece*.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rankwise_engine::error;

use super::cut::Cut;
use super::strategy::Assignment;
use super::{AllReduceSynchronizer, Strategy, Variable};
use crate::mesh::share;
use crate::{Axis, Mesh, Result};

/// When a server applies gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pace {
    /// Once a step, from all workers.
    Lockstep,
    /// On arrival, with this bound on a worker's lead.
    Stale(u64),
    /// On arrival.
    Free,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Serving {
    pub(crate) rank: usize,
    pub(crate) pace: Pace,
    pub(crate) is_replicated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Method {
    Reduced(AllReduceSynchronizer),
    Served(Serving),
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Serving { rank, pace, is_replicated } = match self {
            Self::Reduced(reduce) => return reduce.fmt(f),
            Self::Served(serving) => serving,
        };
        write!(f, "server on rank {rank}")?;
        match pace {
            Pace::Lockstep => Ok(()),
            Pace::Stale(bound) => write!(f, ", staleness {bound}"),
            Pace::Free => f.write_str(", asynchronous"),
        }?;
        f.write_str(if *is_replicated { ", replicated" } else { "" })
    }
}

#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) variable: usize,
    pub(crate) cut: Cut,
    pub(crate) method: Method,
    /// How many of the strategy's parts it joins.
    pub(crate) parts: usize,
}

impl Piece {
    pub(crate) fn serving(&self) -> Option<Serving> {
        if let Method::Served(serving) = self.method { Some(serving) } else { None }
    }
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// As this rank lists them.
    pub(crate) variables: Vec<Variable>,
    /// Their indices in the order that all ranks share.
    pub(crate) order: Vec<usize>,
    /// In that order.
    pub(crate) pieces: Vec<Piece>,
    /// Each variable's range of them.
    pub(crate) spans: Vec<Range<usize>>,
}

impl Plan {
    pub(crate) fn new(
        strategy: &Strategy,
        variables: &[Variable],
        order: Vec<usize>,
        ranks: usize,
    ) -> Result<Self> {
        check_sizes(variables)?;
        let assignments = strategy.assign(variables, ranks)?;
        Ok(Self::assigned(variables.to_vec(), order, |index| &assignments[index]))
    }

    /// The plan of ZeRO, in which each variable is one dense piece.
    pub(super) fn whole(variables: &[Variable], order: Vec<usize>) -> Self {
        let mut variables = variables.to_vec();
        variables.iter_mut().for_each(|variable| variable.is_sparse = false);
        let whole = Assignment { axis: 0, parts: vec![Method::Reduced(Default::default())] };
        Self::assigned(variables, order, |_| &whole)
    }

    fn assigned<'a>(
        variables: Vec<Variable>,
        order: Vec<usize>,
        assignment: impl Fn(usize) -> &'a Assignment,
    ) -> Self {
        let (mut pieces, mut spans) = (Vec::new(), vec![0..0; variables.len()]);
        for &index in &order {
            let (variable, start) = (&variables[index], pieces.len());
            let own = join_parts(index, variable, assignment(index));
            // A frozen variable goes nowhere, unless it is a table that workers are not to hold.
            let is_remote = variable.is_sparse && own.iter().any(|piece| piece.serving().is_some());
            let travels =
                |piece: &Piece| !variable.is_frozen || is_remote && piece.serving().is_some();
            pieces.extend(own.into_iter().filter(travels));
            spans[index] = start..pieces.len();
        }
        Self { variables, order, pieces, spans }
    }

    /// A variable's pieces, each with its number.
    pub(crate) fn pieces_of(&self, variable: usize) -> impl Iterator<Item = (usize, &Piece)> {
        self.spans[variable].clone().map(|number| (number, &self.pieces[number]))
    }

    /// Whether the ranks reduce any of the variable's gradient, and update that themselves.
    pub(crate) fn is_reduced(&self, variable: usize) -> bool {
        self.pieces_of(variable).any(|(_, piece)| piece.serving().is_none())
    }

    /// A variable's pieces that servers hold, each with its number.
    pub(super) fn served(&self, variable: usize) -> impl Iterator<Item = (usize, &Piece)> {
        self.pieces_of(variable).filter(|(_, piece)| piece.serving().is_some())
    }

    /// Whether the ranks hold any of the variable that no server does.
    pub(crate) fn is_local(&self, variable: usize) -> bool {
        let served: usize = self.served(variable).map(|(_, piece)| piece.cut.len()).sum();
        self.is_reduced(variable)
            || served < self.variables[variable].size()
            || self.spans[variable].is_empty()
    }

    /// Whether the variable's values stay on servers until they are asked for.
    pub(crate) fn is_remote(&self, variable: usize) -> bool {
        self.variables[variable].is_sparse && self.served(variable).next().is_some()
    }

    /// A job with no servers keeps in step by collectives even if it has no variables.
    pub(crate) fn has_collectives(&self) -> bool {
        self.pieces.is_empty() || self.pieces.iter().any(|piece| piece.serving().is_none())
    }

    /// Gradients that are applied on arrival would take the ranks that divide a pass different ways.
    pub(crate) fn check_lockstep(&self, mesh: &Mesh) -> Result<()> {
        let key = match (mesh.tensor(), mesh.group(Axis::Context)) {
            (Some(_), _) => "tensor_parallel.tp_size",
            (None, Some(_)) => "context_parallel.cp_size",
            (None, None) => return Ok(()),
        };
        let is_loose = |piece: &&Piece| piece.serving().is_some_and(|it| it.pace != Pace::Lockstep);
        self.pieces.iter().find(is_loose).map_or(Ok(()), |Piece { variable, method, .. }| {
            let name = &self.variables[*variable].name;
            let problem = format!("it needs steps in lockstep, and {name:?} has a {method}");
            Err(crate::config::refuse(key, problem))
        })
    }

    /// The numbers of the pieces on each rank that serves.
    pub(crate) fn servers(&self) -> BTreeMap<usize, Vec<usize>> {
        let mut servers = BTreeMap::<_, Vec<_>>::new();
        for (number, piece) in self.pieces.iter().enumerate() {
            if let Some(Serving { rank, .. }) = piece.serving() {
                servers.entry(rank).or_default().push(number);
            }
        }
        servers
    }
}

pub(super) fn check_sizes(variables: &[Variable]) -> Result<()> {
    let huge = variables.iter().find(|variable| !variable.is_possible());
    huge.map_or(Ok(()), |huge| Err(error::variable(&huge.name, "no buffer can be that large")))
}

fn join_parts(
    index: usize,
    variable: &Variable,
    Assignment { axis, parts }: &Assignment,
) -> Vec<Piece> {
    let len = variable.shape.get(*axis).copied().unwrap_or(1);
    let (mut places, mut joined) = (HashMap::new(), Vec::<(Method, Vec<_>)>::new());
    for (part, mut method) in parts.iter().cloned().enumerate() {
        // Rows are neither fused nor cached.
        match &mut method {
            Method::Reduced(reduce) if variable.is_sparse => reduce.group = 0,
            Method::Served(serving) if variable.is_sparse => serving.is_replicated = false,
            _ => {}
        }
        let place = *places.entry(method.clone()).or_insert_with(|| {
            joined.push((method, Vec::new()));
            joined.len() - 1
        });
        joined[place].1.push(share(len, parts.len(), part));
    }
    let is_whole = joined.len() == 1;
    let piece = |(method, slices): (Method, Vec<_>)| Piece {
        variable: index,
        parts: slices.len(),
        cut: Cut::new(variable, *axis, slices, is_whole),
        method,
    };
    joined.into_iter().map(piece).collect()
}

/// The workers of each host that gains from a copy of a server's variables: not the server's own,
/// and not one with a single worker.
pub(crate) fn cache_readers(server: usize, hosts: &[usize]) -> Vec<Arc<[usize]>> {
    let others = BTreeSet::from_iter(hosts.iter().filter(|&&host| host != hosts[server]));
    let readers = |&host| (0..hosts.len()).filter(|&rank| hosts[rank] == host).collect();
    others.into_iter().map(readers).filter(|readers: &Arc<[usize]>| readers.len() > 1).collect()
}
