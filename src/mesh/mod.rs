//! The ranks as a grid: adjacent ones divide each layer, and those groups divide the data.

mod division;
mod slice;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(crate) use division::Division;
use rankwise_actors::offload::Handle;
use rankwise_actors::rank::Carrier;
pub use slice::Slice;
pub(crate) use slice::Window;

use crate::config::{OffloadConfig, TensorParallelConfig, refuse};
use crate::sync::agreement::agree_on;
use crate::{CommunicationBackend, Config, Group, Result, Route, Session};

/// One rank's place in a job of data-parallel × `tp_size` ranks. It is cheap to clone.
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
    data: Group,
    /// With a `tp_size` above 1: the ranks that divide the layers, and all ranks.
    wider: Option<[Group; 2]>,
    config: TensorParallelConfig,
    /// At level 3, what takes the blocks' inputs.
    offload: Option<(Handle, OffloadConfig)>,
    /// How many dropout masks have been drawn.
    #[cfg_attr(not(feature = "candle"), expect(dead_code, reason = "only layers draw"))]
    draws: AtomicU64,
}

impl Grid {
    fn of(data: &Group) -> Self {
        let config = TensorParallelConfig::default();
        Self { data: data.clone(), wider: None, config, offload: None, draws: 0.into() }
    }
}

/// Part number `part` of `len` things in `parts` parts. The first parts have one more.
pub(crate) fn share(len: usize, parts: usize, part: usize) -> Range<usize> {
    let edge = |part: usize| part * (len / parts) + part.min(len % parts);
    edge(part)..edge(part + 1)
}

impl Mesh {
    /// Takes `tensor_parallel` and `offload` from `config`. This is a collective on the world, and it
    /// blocks. It fails on all ranks unless they have the same `[tensor_parallel]`.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        let everyone = session.group(session.world().members())?;
        everyone.set_label("mesh");
        let settings = config.validate().map(|()| format!("{:?}", config.tensor_parallel));
        agree_on(&everyone, "their mesh", "[tensor_parallel]", settings)?;
        let mesh =
            Self::build(session, config, &everyone).inspect_err(|error| everyone.pass_on(error))?;
        everyone.blocking().barrier().map(|()| mesh)
    }

    fn build(session: &Session, config: &Config, everyone: &Group) -> Result<Self> {
        let (section, world) = (&config.tensor_parallel, session.world());
        let (size, ranks, rank) = (section.tp_size, world.size(), world.rank());
        check_size(size, ranks)?;
        let offload = (section.memory_optimization_level == 3).then(|| {
            let tiers = OffloadConfig { device_budget: None, ..config.offload.clone() };
            (crate::offload::start(world.runtime(), &tiers, &session.config().sim, None), tiers)
        });
        let mut grid = Grid { config: section.clone(), offload, ..Grid::of(world) };
        if size > 1 {
            grid.data = session.group(&Vec::from_iter((rank % size..ranks).step_by(size)))?;
            grid.data.set_label("data parallel");
            let first = rank - rank % size;
            let tensor = tensor_group(session, config, &Vec::from_iter(first..first + size))?;
            grid.wider = Some([tensor, everyone.clone()]);
        }
        if let Some((offload, tiers)) = &grid.offload {
            // A folder that cannot be written shows now, and not in the first pass.
            offload.reserve(0, tiers.activations_tier(world.runtime().gpu().is_some()))?;
        }
        Ok(Self(Arc::new(grid)))
    }

    /// The ranks that hold the same slices as this one, and see other data.
    pub fn data(&self) -> &Group {
        &self.0.data
    }

    /// The ranks that divide the layers with this one, unless `tp_size` is 1.
    pub fn tensor(&self) -> Option<&Group> {
        self.0.wider.as_ref().map(|[tensor, _]| tensor)
    }

    /// This rank's place among those.
    pub fn tp_rank(&self) -> usize {
        self.tensor().map_or(0, Group::rank)
    }

    /// Their number, `tp_size`.
    pub fn tp_size(&self) -> usize {
        self.0.config.tp_size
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
        self.0.wider.iter().flatten().chain([self.data()]).for_each(|group| group.abort(&reason));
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

    pub(crate) fn offload(&self) -> Option<&(Handle, OffloadConfig)> {
        self.0.offload.as_ref()
    }

    pub(crate) fn draws(&self) -> &AtomicU64 {
        &self.0.draws
    }

    /// In a simulation, lets the time pass that `sim.flops` gives a product of these three sizes.
    pub(crate) fn charge_product(&self, sizes: [usize; 3]) -> Result<()> {
        use rankwise_engine::machine::Machine::Simulated;
        let (rank, flops) = (self.data().runtime(), self.data().session_config().sim.flops);
        let (Simulated(node), Some(flops)) = (rank.machine(), flops) else { return Ok(()) };
        let seconds = sizes.iter().fold(2.0 / flops, |time, &size| time * size as f64);
        let time =
            std::time::Duration::try_from_secs_f64(seconds).unwrap_or(std::time::Duration::MAX);
        rank.sleep(node.compute_time(time), ()).wait()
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

fn tensor_group(session: &Session, config: &Config, members: &[usize]) -> Result<Group> {
    let refuse = |problem| refuse("tensor_parallel.communication_backend", problem);
    let mut wanted = session.config().clone();
    wanted.tensor_parallel = config.tensor_parallel.clone();
    let is_prepared = wanted.second_backend() == session.config().second_backend();
    let carrier = match wanted.second_backend() {
        None => Carrier::Session,
        Some(CommunicationBackend::TCP) => Carrier::OwnLinks,
        Some(CommunicationBackend::InMemory) if is_prepared || wanted.cluster.shared_memory => {
            Carrier::Memory
        }
        Some(_) if is_prepared => Carrier::SecondLibrary,
        Some(_) => return Err(refuse("the session must be started with it".to_owned())),
    };
    let group = session.world().of_job_ranks(members, carrier)?;
    group.set_label("tensor parallel");
    let hosts = group.hosts();
    let is_apart = |&peer: &usize| {
        hosts[peer] != hosts[group.rank()] || group.route_to(peer) == Some(Route::Tcp)
    };
    match (0..group.size()).find(is_apart).filter(|_| carrier == Carrier::Memory) {
        Some(peer) => Err(refuse(format!(
            "in-memory needs one host, and ranks {} and {} are on two",
            session.rank(),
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
