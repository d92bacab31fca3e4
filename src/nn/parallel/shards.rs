//! Where parallel layers get this rank's slices of their weights.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor, Var, bail};
use candle_nn::{Init, VarBuilder, VarMap};
use parking_lot::Mutex;

use super::mappings;
use crate::Mesh;
use crate::checkpoint::pretrained::TensorFiles;
use crate::nn::data_parallel::{fits_f32, to_host};
use crate::sync::Variable;

/// The source from which tensor-parallel layers load this rank's slices of their weights. It replaces candle's
/// `VarBuilder`, and its clones share one record of the weights that have been loaded.
///
/// ```
/// use rankwise::nn::candle_core::{DType, Device, Module, Tensor};
/// use rankwise::nn::candle_nn::VarBuilder;
/// use rankwise::nn::parallel::{ColumnLinear, RowLinear, Shards};
///
/// let mut config = rankwise::Config::with_ranks(2);
/// config.tensor_parallel.tp_size = 2;
/// rankwise::run(&config, |session| -> rankwise::nn::Result<()> {
///     let ones = |rows, columns| Tensor::ones((rows, columns), DType::F32, &Device::Cpu);
///     let weights = [("up.weight".into(), ones(6, 2)?), ("down.weight".into(), ones(1, 6)?)];
///     let builder = VarBuilder::from_tensors(weights.into(), DType::F32, &Device::Cpu);
///     let shards = Shards::from_var_builder(&rankwise::Mesh::new(&session, &config)?, builder);
///     let up = ColumnLinear::new(2, 6, false, &shards.pp("up"))?;
///     let down = RowLinear::new(6, 1, false, &shards.pp("down"))?;
///
///     let inner = up.forward(&ones(1, 2)?)?;
///     assert_eq!(inner.dims(), [1, 3]); // This rank's half.
///     assert_eq!(down.forward(&inner)?.to_vec2::<f32>()?, [[12.0]]);
///     Ok(())
/// })?;
/// # Ok::<_, rankwise::nn::Error>(())
/// ```
#[derive(Clone)]
pub struct Shards {
    mesh: Mesh,
    source: Arc<Source>,
    prefix: String,
    is_trainable: bool,
    made: Arc<Mutex<BTreeMap<String, Weight>>>,
}

enum Source {
    Files(TensorFiles, DType, Device),
    Builder(VarBuilder<'static>),
}

/// This rank's slice of a weight.
#[derive(Clone, Debug)]
pub(super) struct Weight {
    pub(super) mesh: Mesh,
    pub(super) tensor: Tensor,
    pub(super) variable: Variable,
}

impl Weight {
    pub(super) fn shared(&self, is_summed: bool) -> Result<Tensor> {
        mappings::shared(&self.mesh, &self.tensor, &self.variable, is_summed)
    }

    pub(super) fn first_row(&self) -> usize {
        self.variable.slice().map_or(0, |slice| slice.start)
    }
}

impl Shards {
    /// Opens a safetensors file, or a Hugging Face model folder of such files. Layers read only this rank's slices, and
    /// get them as `dtype` on `device`.
    pub fn open(
        mesh: &Mesh,
        path: impl AsRef<Path>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let files = TensorFiles::open(path.as_ref()).map_err(Error::wrap)?;
        Ok(Self::of(mesh, Source::Files(files, dtype, device.clone())))
    }

    /// Takes the slices from the whole tensors that `builder` provides. Creating a layer is then a collective: the
    /// first tensor-parallel rank broadcasts each tensor, since a `VarMap` initializes it differently on each rank.
    ///
    /// The slices are copies, so train and save [`var_map`](Self::var_map), and drop the builder's own `VarMap`.
    pub fn from_var_builder(mesh: &Mesh, builder: VarBuilder<'static>) -> Self {
        Self::of(mesh, Source::Builder(builder))
    }

    fn of(mesh: &Mesh, source: Source) -> Self {
        let (mesh, source) = (mesh.clone(), Arc::new(source));
        Self { mesh, source, prefix: String::new(), is_trainable: false, made: Arc::default() }
    }

    /// Returns a handle that loads weights as candle variables, which get gradients. By default, weights are frozen.
    #[must_use]
    pub fn trainable(self) -> Self {
        Self { is_trainable: true, ..self }
    }

    /// Returns a handle that puts `prefix` and a dot before each weight's name, like `VarBuilder::pp`.
    #[must_use]
    pub fn pp(&self, prefix: impl fmt::Display) -> Self {
        Self { prefix: format!("{}{prefix}.", self.prefix), ..self.clone() }
    }

    /// Returns the mesh over which the weights are divided.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// Loads a weight for a layer of your own. `shape` is the whole weight's shape, and `slice` is the axis and range
    /// that this rank holds, or `None` for all of it. `first` initializes the weight if the source creates new ones, as
    /// a `VarMap` does.
    ///
    /// Asking for the same name again returns the same tensor, and fails if the shape, the slice or the trainability
    /// differs. If the ranks apply an unsliced weight to different values, as with `sequence_parallel`, pass it through
    /// [`copy`](mappings::copy) on each use.
    pub fn get(
        &self,
        name: &str,
        shape: &[usize],
        slice: Option<(usize, Range<usize>)>,
        first: Init,
    ) -> Result<Tensor> {
        Ok(self.weight(name, shape, slice, first)?.tensor)
    }

    /// Returns the trainable weights that have been loaded so far, as this rank's slices. Give them to any candle
    /// optimizer, and to a [`DataParallel`](crate::nn::DataParallel) on the mesh's
    /// [`data_and_context`](Mesh::data_and_context) group.
    pub fn var_map(&self) -> Result<VarMap> {
        let (map, trained) = (VarMap::new(), self.trained()?);
        let named = trained.into_iter().map(|(variable, var)| (variable.name, var));
        map.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner).extend(named);
        Ok(map)
    }

    /// Describes the trainable weights that have been loaded so far, sorted by name, for example to build a
    /// [`Strategy`](crate::sync::Strategy).
    pub fn variables(&self) -> Result<Vec<Variable>> {
        Ok(self.trained()?.into_iter().map(|(variable, _)| variable).collect())
    }

    pub(in crate::nn) fn trained(&self) -> Result<Vec<(Variable, Var)>> {
        let made = self.made.lock();
        let trained = made.values().filter(|weight| weight.tensor.is_variable());
        trained.map(|it| Ok((it.variable.clone(), Var::from_tensor(&it.tensor)?))).collect()
    }

    pub(super) fn share(&self, len: usize) -> Result<Range<usize>> {
        if len < self.mesh.tp_size() {
            bail!("{}weight: {len} is too few for tp_size = {}", self.prefix, self.mesh.tp_size());
        }
        Ok(self.mesh.share(len))
    }

    pub(super) fn weight(
        &self,
        name: &str,
        shape: &[usize],
        slice: Option<(usize, Range<usize>)>,
        first: Init,
    ) -> Result<Weight> {
        let mut variable = Variable::dense(format!("{}{name}", self.prefix), shape);
        if let Some((axis, range)) = slice {
            if range.is_empty() || shape.get(axis).is_none_or(|&len| range.end > len) {
                bail!(
                    "{} of the shape {shape:?} has no slice {range:?} of axis {axis}",
                    variable.name
                );
            }
            variable = variable.sliced(axis, range);
        }
        match self.made.lock().get(&variable.name) {
            Some(made)
                if made.variable == variable && made.tensor.is_variable() == self.is_trainable =>
            {
                return Ok(made.clone());
            }
            Some(_) => bail!(
                "{} has been made with another shape or slice, or only once as trainable",
                variable.name
            ),
            None => {}
        }
        let (values, dtype, device) = self.read(&variable, first)?;
        let mut tensor =
            Tensor::from_vec(values, variable.shape.as_slice(), device)?.to_dtype(dtype)?;
        if !fits_f32(&tensor) {
            bail!("parallel layers take f32, f16 and bf16, not {dtype:?}");
        }
        if self.is_trainable {
            tensor = Var::from_tensor(&tensor)?.into_inner();
        }
        let weight = Weight { mesh: self.mesh.clone(), tensor, variable };
        self.made.lock().insert(weight.variable.name.clone(), weight.clone());
        Ok(weight)
    }

    fn read(&self, variable: &Variable, first: Init) -> Result<(Vec<f32>, DType, &Device)> {
        match &*self.source {
            Source::Files(files, dtype, device) => {
                Ok((files.read(variable, 0..variable.size()).map_err(Error::wrap)?, *dtype, device))
            }
            Source::Builder(builder) => {
                let mut whole = to_host(&builder.get_with_hints(
                    variable.whole_shape(),
                    &variable.name,
                    first,
                )?)?;
                if let Some(group) = self.mesh.tensor().map(|it| it.named(variable.name.as_str())) {
                    group.blocking().broadcast(&mut whole, 0).map_err(Error::wrap)?;
                }
                Ok((variable.window().take(&whole), builder.dtype(), builder.device()))
            }
        }
    }
}

impl fmt::Debug for Shards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shards").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
