//! The ranks of a group as a grid with named axes.

mod slice;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rankwise_actors::offload::Handle;
use rankwise_actors::rank::Carrier;
pub use slice::Slice;
pub(crate) use slice::Window;

use crate::config::{OffloadConfig, TensorParallelConfig, refuse};
use crate::group::agreement::agree_on;
use crate::{CommunicationBackend, Config, Error, Group, Result, Route, Session};

/// A direction in which the ranks of a [`Mesh`] divide the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Axis {
    /// The ranks see different data. They replicate the model's state, or with ZeRO shard it.
    Data,
    /// The ranks divide each layer. They are adjacent, since they talk the most.
    Tensor,
}

/// One rank's place in a grid of ranks with named [axes](Axis). It is cheap to clone.
///
/// A [`Group`] converts into a mesh whose ranks divide only the data.
///
/// ```
/// let mut config = rankwise::Config::with_ranks(6);
/// config.tensor_parallel.tp_size = 2;
/// let groups = rankwise::run(&config, |session| {
///     let mesh = rankwise::Mesh::new(&session, &config)?;
///     Ok::<_, rankwise::Error>((mesh.data().members().to_vec(), mesh.share(7)))
/// })?;
/// assert_eq!(groups[3], (vec![1, 3, 5], 4..7));
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Clone)]
pub struct Mesh(Arc<Grid>);

struct Grid {
    /// The ranks that differ from this one only along the data axis.
    data: Group,
    /// Those along each other axis that has several.
    others: Vec<(Axis, Group)>,
    /// All ranks, if there are other axes.
    everyone: Option<Group>,
    config: TensorParallelConfig,
    /// Where the blocks' inputs may go.
    tiers: OffloadConfig,
    /// At level 3, what takes them from the host's memory.
    #[cfg_attr(not(feature = "candle"), expect(dead_code, reason = "only blocks have inputs"))]
    offload: Option<Handle>,
    /// How many dropout masks have been drawn.
    #[cfg_attr(not(feature = "candle"), expect(dead_code, reason = "only layers draw"))]
    draws: AtomicU64,
}

impl Grid {
    fn of(data: &Group) -> Self {
        let config = TensorParallelConfig::default();
        Self {
            data: data.clone(),
            others: Vec::new(),
            everyone: None,
            config,
            tiers: OffloadConfig::default(),
            offload: None,
            draws: 0.into(),
        }
    }
}

/// Part number `part` of `len` things in `parts` parts. The first parts have one more.
pub(crate) fn share(len: usize, parts: usize, part: usize) -> Range<usize> {
    let edge = |part: usize| part * (len / parts) + part.min(len % parts);
    edge(part)..edge(part + 1)
}

impl Mesh {
    /// The mesh [`over`](Self::over) all ranks of the job.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        Self::over(session.world(), config)
    }

    /// Arranges the ranks of `group`, with `tensor_parallel` and `offload` from `config`. This is a
    /// collective on that group, and it blocks. It fails on all ranks unless they have the same
    /// `[tensor_parallel]`.
    pub fn over(group: &Group, config: &Config) -> Result<Self> {
        // A group that has failed already only says who the ranks are.
        match group.handle().failure() {
            Some(_) => Self::arrange(group, None, config),
            None => Self::built_on(group, config),
        }
    }

    /// One that fails whenever `group` does.
    pub(crate) fn built_on(group: &Group, config: &Config) -> Result<Self> {
        Self::arrange(group, Some(group), config)
    }

    fn arrange(group: &Group, parent: Option<&Group>, config: &Config) -> Result<Self> {
        let part = |members: &[usize], carrier| {
            let part = group.part(members, carrier)?;
            Ok(parent.into_iter().fold(part, Group::built_on))
        };
        let everyone = part(group.members(), Carrier::Session)?;
        everyone.set_label("mesh");
        let settings = config.validate().map(|()| format!("{:?}", config.tensor_parallel));
        agree_on(&everyone, "their mesh", "[tensor_parallel]", settings)?;
        let mesh = Self::build(group, config, &everyone, &part)
            .inspect_err(|error| everyone.pass_on(error))?;
        everyone.blocking().barrier().map(|()| mesh)
    }

    fn build(
        group: &Group,
        config: &Config,
        everyone: &Group,
        part: &MakePart<'_>,
    ) -> Result<Self> {
        let section = &config.tensor_parallel;
        check_size(section.tp_size, group.size())?;
        let tiers = OffloadConfig { device_budget: None, ..config.offload.clone() };
        let start =
            || crate::offload::start(group, &tiers, &group.session_config().sim, None, false);
        let offload = (section.memory_optimization_level == 3).then(|| start().outside_budget());
        if let Some(offload) = &offload {
            // A folder that cannot be written shows now, and not in the first pass.
            offload.reserve(0, tiers.activations_tier(group.runtime().gpu().is_some()))?;
        }
        let mut grid = Grid { config: section.clone(), tiers, offload, ..Grid::of(group) };
        if section.tp_size > 1 {
            let data = members_along(group, group.size() / section.tp_size, section.tp_size);
            grid.data = part(&data, Carrier::Session)?;
            grid.data.set_label("data parallel");
            let tensor =
                tensor_group(group, config, &members_along(group, section.tp_size, 1), part)?;
            grid.others.push((Axis::Tensor, tensor));
            grid.everyone = Some(everyone.clone());
        }
        Ok(Self(Arc::new(grid)))
    }

    /// The ranks that differ from this one only along `axis`. An axis other than [`Axis::Data`] has
    /// none if it has only one rank.
    pub fn group(&self, axis: Axis) -> Option<&Group> {
        let others =
            || self.0.others.iter().find(|(other, _)| *other == axis).map(|(_, group)| group);
        if axis == Axis::Data { Some(&self.0.data) } else { others() }
    }

    /// The number of ranks along `axis`.
    pub fn size(&self, axis: Axis) -> usize {
        self.group(axis).map_or(1, Group::size)
    }

    /// This rank's place along `axis`.
    pub fn rank(&self, axis: Axis) -> usize {
        self.group(axis).map_or(0, Group::rank)
    }

    /// The ranks that hold the same slices as this one, and see other data.
    pub fn data(&self) -> &Group {
        &self.0.data
    }

    /// The ranks that divide the layers with this one, unless `tp_size` is 1.
    pub fn tensor(&self) -> Option<&Group> {
        self.group(Axis::Tensor)
    }

    /// This rank's place among those.
    pub fn tp_rank(&self) -> usize {
        self.rank(Axis::Tensor)
    }

    /// Their number, `tp_size`.
    pub fn tp_size(&self) -> usize {
        self.size(Axis::Tensor)
    }

    /// Its settings.
    pub fn config(&self) -> &TensorParallelConfig {
        &self.0.config
    }

    /// This rank's share of `len` things that those ranks divide. The first ranks have one more.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.tp_size(), self.tp_rank())
    }

    /// Fails its groups on all their members, with an error that gives `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.wider().chain([self.data()]).for_each(|group| group.abort(&reason));
    }

    pub(crate) fn activation_tiers(&self) -> &OffloadConfig {
        &self.0.tiers
    }

    /// All its ranks, if they are more than those that divide the data.
    pub(crate) fn everyone(&self) -> Option<&Group> {
        self.0.everyone.as_ref()
    }

    /// Passes a failure on to the ranks that hold other parts of the model.
    pub(crate) fn pass_on(&self, error: &Error) {
        self.wider().for_each(|group| group.pass_on(error));
    }

    /// Its groups but that of the data axis.
    fn wider(&self) -> impl Iterator<Item = &Group> {
        self.0.others.iter().map(|(_, group)| group).chain(self.everyone())
    }
}

#[cfg(feature = "candle")]
impl Mesh {
    pub(crate) fn divides_tokens(&self) -> bool {
        self.config().sequence_parallel && self.tp_size() > 1
    }

    pub(crate) fn level(&self) -> u8 {
        self.config().memory_optimization_level
    }

    pub(crate) fn offload(&self) -> Option<&Handle> {
        self.0.offload.as_ref()
    }

    pub(crate) fn draws(&self) -> &AtomicU64 {
        &self.0.draws
    }

    /// In a simulation, lets the time pass that `sim.flops` gives a product of these three sizes.
    pub(crate) fn charge_product(&self, sizes: [usize; 3]) -> Result<()> {
        let Some(flops) = self.data().session_config().sim.flops else { return Ok(()) };
        self.data()
            .runtime()
            .charge(sizes.iter().fold(2.0 / flops, |time, &size| time * size as f64))
    }
}

pub(crate) fn check_size(tp_size: usize, ranks: usize) -> Result<()> {
    match ranks.is_multiple_of(tp_size) {
        true => Ok(()),
        false => Err(refuse(
            "tensor_parallel.tp_size",
            format!("it is {tp_size}, which does not divide the world size {ranks}"),
        )),
    }
}

/// The job's ranks along an axis of `size` whose neighbours are `stride` apart in `group`.
fn members_along(group: &Group, size: usize, stride: usize) -> Vec<usize> {
    let first = group.rank() - group.rank() / stride % size * stride;
    (0..size).map(|place| group.members()[first + place * stride]).collect()
}

/// Makes the group of these of the job's ranks.
type MakePart<'a> = dyn Fn(&[usize], Carrier) -> Result<Group> + 'a;

fn tensor_group(
    parent: &Group,
    config: &Config,
    members: &[usize],
    part: &MakePart<'_>,
) -> Result<Group> {
    let refuse = |problem| refuse("tensor_parallel.communication_backend", problem);
    let mut wanted = parent.session_config().clone();
    wanted.tensor_parallel = config.tensor_parallel.clone();
    let is_prepared = wanted.second_backend() == parent.session_config().second_backend();
    let carrier = match wanted.second_backend() {
        None => Carrier::Session,
        Some(CommunicationBackend::TCP) => Carrier::OwnLinks,
        Some(CommunicationBackend::InMemory) if is_prepared || wanted.cluster.shared_memory => {
            Carrier::Memory
        }
        Some(_) if is_prepared => Carrier::SecondLibrary,
        Some(_) => return Err(refuse("the session must be started with it".to_owned())),
    };
    let group = part(members, carrier)?;
    group.set_label("tensor parallel");
    let hosts = group.hosts();
    let is_apart = |&peer: &usize| {
        hosts[peer] != hosts[group.rank()] || group.route_to(peer) == Some(Route::Tcp)
    };
    match (0..group.size()).find(is_apart).filter(|_| carrier == Carrier::Memory) {
        Some(peer) => Err(refuse(format!(
            "in-memory needs one host, and ranks {} and {} are on two",
            parent.job_rank(),
            members[peer]
        ))),
        None => Ok(group),
    }
}

impl From<&Group> for Mesh {
    fn from(group: &Group) -> Self {
        Self(Arc::new(Grid::of(group)))
    }
}

impl From<&Self> for Mesh {
    fn from(mesh: &Self) -> Self {
        mesh.clone()
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mesh").field("data", self.data()).field("tensor", &self.tensor()).finish()
    }
}
