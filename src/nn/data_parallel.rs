//! Data parallelism for a user's own candle model.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var, WithDType};
use candle_nn::VarMap;

use super::synchronized::by_name;
use super::{Result, interop};
use crate::sync::{Gradients, Strategy, Variable};
use crate::{Element, Group, ReduceOp};

/// Keeps the ranks' copies of a candle model equal by averaging their gradients, like PyTorch's
/// `DistributedDataParallel` (DDP). Unlike in DDP, the all-reduces start only after the backward pass has ended.
///
/// Call [`backward`](Self::backward) in place of `loss.backward()`, and pass its result to any candle optimizer.
/// `examples/data_parallel.rs` shows a whole training loop.
///
/// ```
/// use rankwise::nn::candle_core::{DType, Device};
/// use rankwise::nn::candle_nn::{Init, VarMap};
/// use rankwise::nn::{DataParallel, Result};
///
/// rankwise::run(&rankwise::Config::with_ranks(2), |session| -> Result<()> {
///     let variables = VarMap::new();
///     let weight = variables.get((), "weight", Init::Const(1.0), DType::F32, &Device::Cpu)?;
///     let mut parallel = DataParallel::new(session.world(), &variables)?;
///     let loss = (&weight * (1.0 + session.rank() as f64))?;
///     let gradients = parallel.backward(&loss)?;
///     assert_eq!(gradients.get(&weight).unwrap().to_scalar::<f32>()?, 1.5);
///     Ok(())
/// })?;
/// # Ok::<_, rankwise::nn::Error>(())
/// ```
#[derive(Debug)]
pub struct DataParallel {
    group: Group,
    variables: Vec<Var>,
    gradients: Gradients,
}

impl DataParallel {
    /// Sets up data parallelism over `group`, and broadcasts rank 0's values of `variables`, which are matched by name.
    /// This is a blocking collective. Call it after the model is built.
    pub fn new(group: &Group, variables: &VarMap) -> Result<Self> {
        let named = by_name(variables);
        // The buckets lie on a GPU if that has all variables.
        let first = named.first().map(|(_, variable)| variable.device());
        let device =
            first.filter(|first| named.iter().all(|(_, it)| it.device().same_device(first)));
        let compute = interop::compute_on(group, device.unwrap_or(&Device::Cpu));
        let describe = |(name, variable): &(String, Var)| {
            // A variable that does not fit the buckets takes up no room in them.
            let empty_axis = (!fits_f32(variable)).then_some(0);
            Variable::dense(name, Vec::from_iter(variable.dims().iter().copied().chain(empty_axis)))
        };
        let gradients = Gradients::on(
            group,
            &Vec::from_iter(named.iter().map(describe)),
            &Strategy::default(),
            compute.inspect_err(|error| group.abort(error))?,
        )?;
        Self::start(group, named, gradients)
    }

    /// Like [`new`](Self::new), but `strategy` chooses how each gradient is all-reduced, and gradients go through host
    /// memory. For the variables named in `sparse`, only the gradient's nonzero rows are sent.
    ///
    /// It fails if the strategy uses a parameter server, if `sparse` has an unknown name, or if a variable is not
    /// `f32`, `f16` or `bf16`.
    pub fn with_strategy(
        group: &Group,
        variables: &VarMap,
        sparse: &[&str],
        strategy: &Strategy,
    ) -> Result<Self> {
        let listed = super::variables(variables, sparse).inspect_err(|error| group.abort(error))?;
        Self::start(group, by_name(variables), Gradients::new(group, &listed, strategy)?)
    }

    fn start(group: &Group, named: Vec<(String, Var)>, gradients: Gradients) -> Result<Self> {
        share_first_values(group, &named)?;
        let variables = named.into_iter().map(|(_, variable)| variable).collect();
        Ok(Self { group: group.clone(), variables, gradients })
    }

    /// Returns the underlying [`Gradients`], through which the [residuals](Gradients::residuals) of gradient
    /// compression can be saved and restored. It indexes the variables sorted by name, as
    /// [`variables`](super::variables) lists them.
    pub fn gradients(&mut self) -> &mut Gradients {
        &mut self.gradients
    }

    /// Runs the backward pass of `loss`, and returns the gradients averaged over the ranks. This is a blocking
    /// collective.
    pub fn backward(&mut self, loss: &Tensor) -> Result<GradStore> {
        let mut store = loss.backward()?;
        self.average(&mut store)?;
        Ok(store)
    }

    /// Replaces each variable's gradient in `store` with its average over the ranks. This is a blocking collective.
    ///
    /// A rank that has no gradient for a variable contributes zeros, and a variable that no rank used gets no gradient.
    pub fn average(&mut self, store: &mut GradStore) -> Result<()> {
        // Buckets start from the last variable.
        for (index, variable) in self.variables.iter().enumerate().rev() {
            match store.get(variable) {
                Some(own) if fits_f32(variable) => {
                    interop::add_gradient(&mut self.gradients.0, index, own)?
                }
                Some(_) => self.gradients.add(index, &[])?,
                None => {}
            }
            self.gradients.ready(index);
        }
        self.gradients.finish()?;
        for (index, variable) in self.variables.iter().enumerate() {
            let reducer = &self.gradients.0;
            if !reducer.has_result(index) {
                continue;
            }
            let average = if fits_f32(variable) {
                let result =
                    reducer.result_in_place(index).or_else(|| reducer.get(index).map(Into::into));
                interop::to_tensor(reducer, result.ok_or(crate::Error::Closed)?, variable)?
            } else {
                let own = store.remove(variable).map_or_else(|| variable.zeros_like(), Ok)?;
                super::all_reduce::<f64>(&self.group, &[own], ReduceOp::Average)?
                    .swap_remove(0)
                    .to_dtype(variable.dtype())?
            };
            store.insert(variable, average);
        }
        Ok(self.gradients.clear()?)
    }
}

/// Gives all ranks the values of rank 0.
pub(super) fn share_first_values(group: &Group, named: &[(String, Var)]) -> Result<()> {
    for (name, variable) in named {
        let group = group.named(name.as_str());
        let blocking = group.blocking();
        variable.set(&if fits_f32(variable) {
            on_host::<f32>(variable, |values| blocking.broadcast(values, 0))?
        } else {
            on_host::<f64>(variable, |values| blocking.broadcast(values, 0))?
        })?;
    }
    Ok(())
}

pub(super) fn fits_f32(tensor: &Tensor) -> bool {
    matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16)
}

pub(super) fn to_host<T: WithDType>(tensor: &Tensor) -> candle_core::Result<Vec<T>> {
    tensor.to_dtype(T::DTYPE)?.flatten_all()?.to_vec1()
}

pub(super) fn shaped_like<T: WithDType>(
    tensor: &Tensor,
    values: Vec<T>,
) -> candle_core::Result<Tensor> {
    Tensor::from_vec(values, tensor.shape(), tensor.device())?.to_dtype(tensor.dtype())
}

/// A copy of `tensor` whose values have been through `call`.
fn on_host<T: WithDType + Element>(
    tensor: &Tensor,
    call: impl FnOnce(&mut [T]) -> crate::Result<()>,
) -> Result<Tensor> {
    let mut values = to_host(tensor)?;
    call(&mut values)?;
    Ok(shaped_like(tensor, values)?)
}
