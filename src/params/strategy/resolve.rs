//! Checks a strategy against a model and a job, and finds each variable's node.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_engine::error;

use super::{MAX_NAME, MAX_PARTS, Node, PSSynchronizer, Strategy, Synchronizer, bare, part_name};
use crate::Result;
use crate::params::Variable;
use crate::params::plan::{Method, Pace, Serving};

/// One variable's methods: one for the whole, or one for each part along `axis`.
pub(in crate::params) struct Assignment {
    pub(in crate::params) axis: usize,
    pub(in crate::params) parts: Vec<Method>,
}

pub(super) fn is_pattern(name: &str) -> bool {
    name.contains('*')
}

/// A `*` in the pattern stands for any text.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let mut literals = bare(pattern).split('*');
    let (first, last) = (literals.next().unwrap_or(""), literals.next_back().unwrap_or(""));
    let middle = bare(name).strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let skip = |rest: &str, literal: &str| Some(rest.find(literal)? + literal.len());
    middle
        .and_then(|middle| {
            literals.try_fold(middle, |rest, literal| Some(&rest[skip(rest, literal)?..]))
        })
        .is_some()
}

/// The host of a device that is written as `HOST:CPU:0` or `HOST:GPU:1`.
fn host_of(device: &str) -> Option<&str> {
    let mut words = device.rsplitn(3, ':');
    let (index, kind, host) = (words.next()?, words.next()?, words.next()?);
    let is_kind = ["CPU", "GPU"].iter().any(|known| known.eq_ignore_ascii_case(kind));
    (is_kind && index.parse::<u32>().is_ok() && !host.is_empty()).then_some(host)
}

/// For each replica, its host and the first rank on that host.
pub(crate) fn first_ranks(replicas: &[String]) -> Result<Vec<(&str, usize)>> {
    let (mut firsts, mut found) = (BTreeMap::new(), Vec::new());
    for (rank, replica) in replicas.iter().enumerate() {
        let host = host_of(replica).ok_or_else(|| {
            error::strategy(format!(
                "the replica {replica:.100?} is not a device such as \"node-a:GPU:0\""
            ))
        })?;
        found.push((host, *firsts.entry(host).or_insert(rank)));
    }
    Ok(found)
}

struct Job<'a> {
    ranks: usize,
    first_ranks: BTreeMap<&'a str, usize>,
}

impl Job<'_> {
    fn server(&self, destination: &str) -> Result<usize, String> {
        let found = match (destination.parse::<usize>(), host_of(destination)) {
            (Ok(rank), _) if rank < self.ranks => Ok(rank),
            (Ok(_), _) => Err(format!("is not a rank of a job of {}", self.ranks)),
            (_, Some(host)) => {
                self.first_ranks.get(host).copied().ok_or("is on no replica's host".into())
            }
            (_, None) => Err("is neither a rank nor a device such as \"node-a:CPU:0\"".into()),
        };
        found.map_err(|problem| format!("its reduction_destination {destination:.100?} {problem}"))
    }

    fn method(&self, synchronizer: Option<&Synchronizer>) -> Result<Method, String> {
        let PSSynchronizer { reduction_destination, local_replication, sync, staleness } =
            match synchronizer.ok_or("it has no synchronizer")? {
                Synchronizer::AllReduce(reduce) => return Ok(Method::Reduced(reduce.clone())),
                Synchronizer::PS(server) => server,
            };
        let pace = match (sync, *staleness) {
            (_, ..0) => return Err(format!("its staleness is negative: {staleness}")),
            (true, 0) => Pace::Lockstep,
            (true, bound) => Pace::Stale(bound as u64),
            (false, 0) => Pace::Free,
            (false, _) => return Err(format!("its staleness of {staleness} needs sync = true")),
        };
        let rank = self.server(reduction_destination)?;
        Ok(Method::Served(Serving { rank, pace, is_replicated: *local_replication }))
    }

    fn assign(&self, variable: &Variable, node: &Node) -> Result<Assignment> {
        let refuse = |problem: String| error::variable(&variable.name, problem);
        let Node { synchronizer, partitioner, part_config: parts, .. } = node;
        let (axis, count) = axis_and_count(partitioner, &variable.shape)
            .map_err(|problem| refuse(format!("its partitioner {partitioner:.100?} {problem}")))?;
        if parts.is_empty() {
            return Ok(Assignment {
                axis,
                parts: vec![self.method(synchronizer.as_ref()).map_err(refuse)?; count],
            });
        }
        if partitioner.is_empty() || parts.len() != count {
            let listed = parts.len();
            return Err(refuse(format!(
                "it lists {listed} parts, which its partitioner {partitioner:?} does not make"
            )));
        }
        if synchronizer.is_some() {
            return Err(refuse("it has both parts and a synchronizer of its own".to_owned()));
        }
        let method = |(index, part): (usize, &Node)| {
            let name = part_name(&variable.name, index);
            let method = if bare(&part.var_name) != bare(&part_name(&node.var_name, index)) {
                Err(format!("{:.100?} is listed in its place", part.var_name))
            } else if !part.partitioner.is_empty() || !part.part_config.is_empty() {
                Err("a part cannot have parts".to_owned())
            } else {
                self.method(part.synchronizer.as_ref())
            };
            method.map_err(|problem| error::variable(bare(&name), problem))
        };
        Ok(Assignment { axis, parts: parts.iter().enumerate().map(method).collect::<Result<_>>()? })
    }
}

fn axis_and_count(partitioner: &str, shape: &[usize]) -> Result<(usize, usize), String> {
    if partitioner.is_empty() {
        return Ok((0, 1));
    }
    let counts = partitioner.split(',').map(|count| count.trim().parse().ok().filter(|&n| n > 0));
    let counts: Vec<usize> =
        counts.collect::<Option<_>>().ok_or("is not a list of counts from 1 up, as in \"1,3\"")?;
    if counts.len() != shape.len() {
        return Err(format!("needs one count for each axis of {shape:?}"));
    }
    let mut cuts = counts.into_iter().enumerate().filter(|&(_, count)| count > 1);
    match (cuts.next(), cuts.next()) {
        (Some((_, count)), None) if count > MAX_PARTS => {
            Err(format!("makes more than {MAX_PARTS} parts"))
        }
        (Some((axis, count)), None) if count <= shape[axis] => Ok((axis, count)),
        (Some((axis, _)), None) => {
            Err(format!("has more parts than axis {axis} of {shape:?} has slices"))
        }
        _ => Err("must cut exactly one axis".to_owned()),
    }
}

impl Strategy {
    /// The node of each variable, or `None` for the default.
    fn nodes(&self, variables: &[Variable]) -> Result<Vec<Option<&Node>>> {
        let mut known = BTreeSet::new();
        if let Some(twin) = variables.iter().find(|variable| !known.insert(bare(&variable.name))) {
            return Err(error::variable(&twin.name, "the model lists it twice"));
        }
        let (mut named, mut by_pattern) = (BTreeMap::new(), BTreeMap::new());
        for node in &self.node_config {
            let name = bare(&node.var_name);
            if name.len() > MAX_NAME {
                return Err(error::variable(name, format!("its name is over {MAX_NAME} bytes")));
            }
            if named.insert(name, node).is_some() {
                return Err(error::variable(name, "it is listed twice"));
            }
            if known.contains(name) {
                continue;
            }
            let matched =
                Vec::from_iter(known.iter().filter(|it| is_pattern(name) && matches(name, it)));
            if matched.is_empty() {
                let nearest = known.iter().min_by_key(|known| strsim::levenshtein(known, name));
                let hint = nearest.map(|nearest| format!("; the nearest is {nearest:?}"));
                let problem = format!("the model has no such variable{}", hint.unwrap_or_default());
                return Err(error::variable(name, problem));
            }
            if matched.iter().all(|&it| by_pattern.contains_key(it)) {
                return Err(error::variable(name, "patterns before it take all that it matches"));
            }
            for &variable in matched {
                by_pattern.entry(variable).or_insert(node);
            }
        }
        let find = |Variable { name, .. }: &Variable| {
            let node = named.get(bare(name)).or_else(|| by_pattern.get(bare(name))).copied();
            match node.is_some() || self.default.is_some() {
                true => Ok(node),
                false => Err(error::variable(name, "it is missing from the strategy")),
            }
        };
        variables.iter().map(find).collect()
    }

    pub(in crate::params) fn assign(
        &self,
        variables: &[Variable],
        ranks: usize,
    ) -> Result<Vec<Assignment>> {
        let replicas = self.replicas.len();
        if replicas > 0 && replicas != ranks {
            return Err(error::strategy(format!(
                "it has {replicas} replicas, but the world size is {ranks}"
            )));
        }
        let job = Job { ranks, first_ranks: first_ranks(&self.replicas)?.into_iter().collect() };
        let default = Node {
            var_name: "*".to_owned(),
            synchronizer: self.default.clone(),
            ..Node::default()
        };
        let nodes = variables.iter().zip(self.nodes(variables)?);
        let assignments =
            nodes.map(|(variable, node)| job.assign(variable, node.unwrap_or(&default)));
        let assignments = assignments.collect::<Result<_>>()?;
        // A pattern or the default may have been left with no variable.
        for node in self.node_config.iter().chain([&default]).filter(|it| it.synchronizer.is_some())
        {
            job.method(node.synchronizer.as_ref())
                .map_err(|problem| error::variable(&node.var_name, problem))?;
        }
        Ok(assignments)
    }

    /// Expands this strategy for a job of `ranks` ranks into the explicit form that [`encode`](Self::encode) needs. The
    /// result lists the replicas, has a node for each variable and each part, and has no patterns or default.
    pub fn spelled_out(&self, variables: &[Variable], ranks: usize) -> Result<Self> {
        let assignments = self.assign(variables, ranks)?;
        let spell = |((variable, node), assigned): ((&Variable, Option<&Node>), Assignment)| {
            let own_name = node.map(|node| &node.var_name).filter(|name| !is_pattern(name));
            let var_name =
                own_name.cloned().unwrap_or_else(|| format!("{}:0", bare(&variable.name)));
            let Some(node) = node.filter(|node| !node.partitioner.is_empty()) else {
                let synchronizer = node.map_or(&self.default, |node| &node.synchronizer).clone();
                return Node { var_name, synchronizer, ..Node::default() };
            };
            let part = |index| node.part_config.get(index).unwrap_or(node).synchronizer.clone();
            Node::partitioned(
                var_name,
                &node.partitioner,
                (0..assigned.parts.len()).filter_map(part),
            )
        };
        let node_config =
            variables.iter().zip(self.nodes(variables)?).zip(assignments).map(spell).collect();
        let replicas = match self.replicas.is_empty() {
            true => super::builders::name_replicas(&vec![0; ranks]),
            false => self.replicas.clone(),
        };
        Ok(Self {
            id: self.id.clone(),
            path: self.path.clone(),
            node_config,
            default: None,
            replicas,
        })
    }
}
