//! The ranks of a group as a grid with named axes.

mod neighbours;
mod sizes;
mod slice;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(crate) use neighbours::{Direction, Neighbours, Pair};
use rankwise_actors::offload::Handle;
use rankwise_actors::rank::Carrier;
#[cfg(feature = "candle")]
use rankwise_engine::compute::cpu::Cpu;
pub(crate) use sizes::{Line, Sizes};
pub use slice::Slice;
pub(crate) use slice::Window;

use crate::config::{
    ContextParallelConfig, OffloadConfig, PipelineParallelConfig, TensorParallelConfig, refuse,
};
use crate::group::agreement::agree_on_each;
use crate::{CommunicationBackend, Config, Error, Group, Result, Route, Session};

/// An axis of a [`Mesh`], which stands for one kind of parallelism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Axis {
    /// Data parallelism: the ranks see different data. They replicate the model's state as in DDP, or shard it with
    /// ZeRO (FSDP).
    Data,
    /// Tensor parallelism: the ranks divide each layer's weights. Their rank numbers are adjacent, since they
    /// communicate the most.
    Tensor,
    /// Context parallelism: the ranks divide the tokens of each sequence. They replicate or shard the model's state
    /// together with the data axis.
    Context,
    /// Pipeline parallelism: the ranks hold different layers, and pass activations from stage to stage. Their rank
    /// numbers are the furthest apart.
    Pipeline,
}

/// One rank's view of a grid of ranks with named [axes](Axis), like PyTorch's `DeviceMesh`. It is cheap to clone.
///
/// A reference to a [`Group`] converts into a mesh that has only the data axis.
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
    /// Those along the data and the context axis, if the latter has several.
    data_and_context: Option<Group>,
    neighbours: Neighbours,
    /// All ranks, if there are other axes.
    everyone: Option<Group>,
    config: TensorParallelConfig,
    #[cfg_attr(not(feature = "candle"), expect(dead_code, reason = "only attention has a method"))]
    context: ContextParallelConfig,
    pipeline: PipelineParallelConfig,
    /// For the layers that have no store's kernels.
    #[cfg(feature = "candle")]
    host_kernels: std::sync::OnceLock<Result<Arc<Cpu>>>,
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
            data_and_context: None,
            neighbours: Neighbours::default(),
            everyone: None,
            config,
            context: ContextParallelConfig::default(),
            pipeline: PipelineParallelConfig::default(),
            #[cfg(feature = "candle")]
            host_kernels: Default::default(),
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
    /// Arranges all ranks of the job as a mesh, by calling [`over`](Self::over) on the world group. This is a blocking
    /// collective.
    pub fn new(session: &Session, config: &Config) -> Result<Self> {
        Self::over(session.world(), config)
    }

    /// Arranges the ranks of `group` as the `[tensor_parallel]`, `[context_parallel]` and `[pipeline_parallel]`
    /// sections of `config` say. The data axis has the size `group.size() / (tp_size * cp_size * pp_size)`.
    ///
    /// This is a blocking collective on `group`. It fails on all ranks if those sections differ between ranks, or if
    /// that division leaves a remainder.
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
        let sections = vec![
            ("[tensor_parallel]", format!("{:?}", config.tensor_parallel)),
            ("[context_parallel]", format!("{:?}", config.context_parallel)),
            ("[pipeline_parallel]", format!("{:?}", config.pipeline_parallel)),
        ];
        agree_on_each(&everyone, "their mesh", config.validate().map(|()| sections))?;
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
        let (section, sizes) = (&config.tensor_parallel, Sizes::of(config, group.size())?);
        let tiers = OffloadConfig { device_budget: None, ..config.offload.clone() };
        let start =
            || crate::offload::start(group, &tiers, &group.session_config().sim, None, false);
        let offload = (section.memory_optimization_level == 3).then(|| start().outside_budget());
        if let Some(offload) = &offload {
            // A folder that cannot be written shows now, and not in the first pass.
            offload.reserve(0, tiers.activations_tier(group.runtime().gpu().is_some()))?;
        }
        let mut grid = Grid {
            config: section.clone(),
            context: config.context_parallel.clone(),
            pipeline: config.pipeline_parallel.clone(),
            tiers,
            offload,
            ..Grid::of(group)
        };
        let members =
            |line: Line| Vec::from_iter(line.through(group.rank()).map(|it| group.members()[it]));
        let along =
            |line, label| part(&members(line), Carrier::Session).inspect(|it| it.set_label(label));
        if sizes.data < group.size() {
            grid.data = along(sizes.along(Axis::Data), "data parallel")?;
            grid.everyone = Some(everyone.clone());
        }
        if sizes.tensor > 1 {
            let tensor = tensor_group(group, config, &members(sizes.along(Axis::Tensor)), part)?;
            grid.others.push((Axis::Tensor, tensor));
        }
        if sizes.context > 1 {
            grid.others
                .push((Axis::Context, along(sizes.along(Axis::Context), "context parallel")?));
            grid.data_and_context =
                Some(along(sizes.data_and_context(), "data and context parallel")?);
        }
        if sizes.pipeline > 1 {
            let pipeline = along(sizes.along(Axis::Pipeline), "pipeline parallel")?;
            grid.neighbours =
                Neighbours::new(&pipeline, grid.pipeline.stages_per_rank() > 1, part)?;
            grid.others.push((Axis::Pipeline, pipeline));
        }
        Ok(Self(Arc::new(grid)))
    }

    /// Returns the group of ranks that differ from this one only along `axis`. It is `None` if the axis has size 1,
    /// except for [`Axis::Data`], which always has a group.
    pub fn group(&self, axis: Axis) -> Option<&Group> {
        let others =
            || self.0.others.iter().find(|(other, _)| *other == axis).map(|(_, group)| group);
        if axis == Axis::Data { Some(&self.0.data) } else { others() }
    }

    /// Returns the number of ranks along `axis`.
    pub fn size(&self, axis: Axis) -> usize {
        self.group(axis).map_or(1, Group::size)
    }

    /// Returns this rank's index along `axis`, from 0.
    pub fn rank(&self, axis: Axis) -> usize {
        self.group(axis).map_or(0, Group::rank)
    }

    /// Returns the data-parallel group: the ranks that hold the same part of the model as this one, and see different
    /// examples.
    pub fn data(&self) -> &Group {
        &self.0.data
    }

    /// Returns the group of all ranks that hold the same part of the model, which spans the data and context axes.
    /// Gradients are averaged over this group, and ZeRO shards over it.
    pub fn data_and_context(&self) -> &Group {
        self.0.data_and_context.as_ref().unwrap_or(self.data())
    }

    /// Returns this rank's part of one sequence under context parallelism: every `cp_size`-th item, starting at this
    /// rank's index on the context axis. The sequence is first padded with `padding` to a multiple of `cp_size`, so all
    /// ranks get the same number of items.
    ///
    /// Shard both the tokens and the targets in this way, and pad the targets with a value that the loss ignores.
    pub fn context_shard<T: Clone>(&self, sequence: &[T], padding: T) -> Vec<T> {
        let size = self.size(Axis::Context);
        let places =
            (self.rank(Axis::Context)..sequence.len().next_multiple_of(size)).step_by(size);
        places.map(|place| sequence.get(place).unwrap_or(&padding).clone()).collect()
    }

    /// Returns this rank's tensor-parallel group, or `None` if `tp_size` is 1.
    pub fn tensor(&self) -> Option<&Group> {
        self.group(Axis::Tensor)
    }

    /// Returns this rank's index in its tensor-parallel group.
    pub fn tp_rank(&self) -> usize {
        self.rank(Axis::Tensor)
    }

    /// Returns the number of ranks in a tensor-parallel group.
    pub fn tp_size(&self) -> usize {
        self.size(Axis::Tensor)
    }

    /// Returns the mesh's `[tensor_parallel]` settings.
    pub fn config(&self) -> &TensorParallelConfig {
        &self.0.config
    }

    /// Returns this rank's range of `0..len` when `len` items, such as features or tokens, are divided among the
    /// tensor-parallel ranks. The first `len % tp_size` ranks get one more item than the others.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.tp_size(), self.tp_rank())
    }

    /// Fails this rank's groups of the mesh on all their members, with an error that gives `reason`.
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

    pub(crate) fn pipeline_config(&self) -> &PipelineParallelConfig {
        &self.0.pipeline
    }

    pub(crate) fn neighbours(&self) -> &Neighbours {
        &self.0.neighbours
    }

    /// The groups that carry activations and their gradients.
    pub(crate) fn groups_of_passes(&self) -> impl Iterator<Item = &Group> {
        let of_layers =
            [Axis::Tensor, Axis::Context].into_iter().filter_map(|axis| self.group(axis));
        of_layers.chain(self.neighbours().pairs().map(|pair| &pair.group))
    }

    /// Its groups but that of the data axis.
    fn wider(&self) -> impl Iterator<Item = &Group> {
        let rest = [self.group(Axis::Pipeline), self.0.data_and_context.as_ref(), self.everyone()];
        self.groups_of_passes().chain(rest.into_iter().flatten())
    }
}

#[cfg(feature = "candle")]
impl Mesh {
    pub(crate) fn divides_tokens(&self) -> bool {
        self.config().sequence_parallel && self.tp_size() > 1
    }

    pub(crate) fn context_config(&self) -> &ContextParallelConfig {
        &self.0.context
    }

    /// The CPU's kernels, on `train.threads` or else on this rank's share of the cores.
    pub(crate) fn host_kernels(&self) -> Result<Arc<Cpu>> {
        let cores = self.data().runtime().fabric().cores;
        let threads = self.data().session_config().train.threads.unwrap_or(cores);
        self.0.host_kernels.get_or_init(|| Cpu::new(threads).map(Arc::new)).clone()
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
        f.debug_struct("Mesh").field("data", self.data()).field("others", &self.0.others).finish()
    }
}
