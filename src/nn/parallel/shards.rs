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

/// Stands in for a `VarBuilder`. Its clones share the list of weights that they have made.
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
    /// Opens a safetensors file, or a Hugging Face folder of them. Only this rank's slices are read.
    pub fn open(
        mesh: &Mesh,
        path: impl AsRef<Path>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let files = TensorFiles::open(path.as_ref()).map_err(Error::wrap)?;
        Ok(Self::of(mesh, Source::Files(files, dtype, device.clone())))
    }

    /// Cuts the slices from whole tensors. Those of the first tensor-parallel rank are sent to the others,
    /// since a `VarMap` draws its own on each, so making a layer is then a collective.
    /// The slices are copies: train and save [`var_map`](Self::var_map), and drop the builder's own.
    pub fn from_var_builder(mesh: &Mesh, builder: VarBuilder<'static>) -> Self {
        Self::of(mesh, Source::Builder(builder))
    }

    fn of(mesh: &Mesh, source: Source) -> Self {
        let (mesh, source) = (mesh.clone(), Arc::new(source));
        Self { mesh, source, prefix: String::new(), is_trainable: false, made: Arc::default() }
    }

    /// Has the weights that it makes be variables, which get gradients.
    #[must_use]
    pub fn trainable(self) -> Self {
        Self { is_trainable: true, ..self }
    }

    /// A handle for names that start with `prefix` and a dot.
    #[must_use]
    pub fn pp(&self, prefix: impl fmt::Display) -> Self {
        Self { prefix: format!("{}{prefix}.", self.prefix), ..self.clone() }
    }

    /// Its mesh.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// A weight for a layer of your own: all of it, or a range of one axis. `first` is for a source
    /// that draws fresh ones. Asking again gives the same tensor. If ranks use a whole weight on
    /// different values, as with `sequence_parallel`, pass it through [`copy`](mappings::copy) each time.
    pub fn get(
        &self,
        name: &str,
        shape: &[usize],
        slice: Option<(usize, Range<usize>)>,
        first: Init,
    ) -> Result<Tensor> {
        Ok(self.weight(name, shape, slice, first)?.tensor)
    }

    /// The trainable slices that have been made, for any candle optimizer and for
    /// [`DataParallel`](crate::nn::DataParallel) on the mesh's data group.
    pub fn var_map(&self) -> Result<VarMap> {
        let (map, trained) = (VarMap::new(), self.trained()?);
        let named = trained.into_iter().map(|(variable, var)| (variable.name, var));
        map.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner).extend(named);
        Ok(map)
    }

    /// What a store and a [`Strategy`](crate::sync::Strategy) know of those, in the order of their names.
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
