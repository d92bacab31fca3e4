//! What the ops of one pass share: their device, and the way of their gradients to the store.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_engine::compute::cpu::Cpu;
use rankwise_engine::compute::{Kernels, Operand, Target, ViewMut};

use super::exchange::{Collective, Exchange, Transfer, Values};
use super::{Op, Param, Params, Result, Tensor, View, bail};
use crate::params::{Compute, Reducer};
use crate::{DType, Mesh};

/// About so many values of a narrow weight are widened at once, in a multiple of so many rows.
const TILE: usize = 2 << 20;
const TILE_ROWS: usize = 256;

pub(crate) struct Context {
    pub(crate) params: Arc<Params>,
    /// The tokens of the pass, if all ranks know them. They then need not tell each other their shares.
    tokens: Option<usize>,
    /// What the pass's dropout masks follow from, unless it drops nothing.
    pub(crate) dropout_key: Option<u64>,
    uses: Mutex<Uses>,
    /// Partial gradients that the tensor-parallel ranks are summing, oldest first.
    sums: Mutex<Vec<(Param, Transfer<'static>)>>,
}

#[derive(Default)]
struct Uses {
    /// For each parameter that has any, the ops that have used it and have not yet run backward.
    open: BTreeMap<usize, usize>,
    /// Whether a gradient travels after its last use in this pass.
    is_reduced: bool,
}

impl Context {
    pub(crate) fn new(params: Arc<Params>, tokens: Option<usize>) -> Self {
        Self { params, tokens, dropout_key: None, uses: Mutex::default(), sums: Mutex::default() }
    }

    pub(crate) fn kernels(&self) -> &dyn Kernels {
        &*self.params.compute.kernels
    }

    pub(super) fn compute(&self) -> &Compute {
        &self.params.compute
    }

    /// Whether a forward pass divides products so that its collectives run beside them. A host's cores
    /// would only take turns at the two.
    pub(super) fn overlaps_forward(&self) -> bool {
        self.compute().has_streams
            && self.mesh().tensor().is_some()
            && self.mesh().config().async_communication
    }

    pub(crate) fn mesh(&self) -> &Mesh {
        &self.params.slicing.mesh
    }

    /// For `collective` on this rank's `rows` of the pass's tokens.
    pub(super) fn exchange(&self, collective: Collective, rows: usize) -> Result<Exchange> {
        match self.tokens.filter(|_| collective == Collective::AllGather) {
            Some(all) => Exchange::before(Collective::Split, self.mesh(), all),
            None => Exchange::before(collective, self.mesh(), rows),
        }
    }

    /// A linear layer's product, which takes its time in a simulation too.
    pub(super) fn matmul<'a>(
        &self,
        left: impl Into<Operand<'a>>,
        right: impl Into<Operand<'a>>,
        product: impl Into<Target<'a>>,
    ) -> crate::Result<()> {
        let (left, right) = (left.into(), right.into());
        self.kernels().matmul(left, right, product.into())?;
        self.mesh().charge_product([left.shape()[0], left.shape()[1], right.shape()[1]])
    }

    /// `input` times the transpose of `weight`.
    pub(super) fn linear(
        &self,
        input: View<'_>,
        weight: View<'_>,
        mut output: ViewMut<'_>,
    ) -> crate::Result<()> {
        if input.shape()[0] == 1 && weight.dtype() == DType::BF16 && !self.compute().has_streams {
            self.compute().host.row_by_bf16(input, weight, output)?;
            return self.mesh().charge_product([1, weight.shape()[1], weight.shape()[0]]);
        }
        self.in_tiles(weight, input.dtype(), |rows, tile| {
            self.matmul(input, tile.t(), output.reborrow().columns(rows))
        })
    }

    /// This rank's logits for the last row of `input`, on the host.
    #[cfg(feature = "train")]
    pub(crate) fn last_logits(&self, input: View<'_>, head: &Param) -> Result<Vec<f32>> {
        let mut logits = self.kernels().empty(DType::F32, [1, head.shape()[0]])?;
        let last = input.rows(input.shape()[0].saturating_sub(1)..usize::MAX);
        self.linear(last, head.unshard_stored()?.view()?, logits.view_mut())?;
        Ok(self.compute().take_vec(logits)?)
    }

    /// The gradient of the input of [`linear`](Self::linear).
    pub(super) fn linear_backward(
        &self,
        upstream: View<'_>,
        weight: View<'_>,
        gradient: Target<'_>,
    ) -> crate::Result<()> {
        let Target { mut view, adds } = gradient;
        self.in_tiles(weight, upstream.dtype(), |rows, tile| {
            let sum = Target { view: view.reborrow(), adds: adds || rows.start > 0 };
            self.matmul(upstream.columns(rows), tile, sum)
        })
    }

    /// Gives `each` the rows of `weight` in `dtype`. A narrow weight is widened a few rows at a time, so
    /// that no whole copy undoes what it saves.
    fn in_tiles(
        &self,
        weight: View<'_>,
        dtype: DType,
        mut each: impl FnMut(Range<usize>, View<'_>) -> crate::Result<()>,
    ) -> crate::Result<()> {
        let [rows, width] = weight.shape();
        let is_read = !weight.is_on_gpu() && Cpu::reads_weight_as_stored(dtype, weight.dtype());
        if weight.dtype() == dtype || is_read {
            return each(0..rows, weight);
        }
        let step = (TILE / width.max(1)).max(1).next_multiple_of(TILE_ROWS);
        (0..rows).step_by(step).map(|start| start..rows.min(start + step)).try_for_each(|rows| {
            each(rows.clone(), self.kernels().cast(weight.rows(rows), dtype)?.view())
        })
    }

    /// Refuses parameters of another store.
    pub(crate) fn check_owner(&self, parameters: &[Param]) -> Result<()> {
        match parameters.iter().find(|it| !Arc::ptr_eq(&it.params, &self.params)) {
            Some(foreign) => bail!("{foreign:?} belongs to another model"),
            None => Ok(()),
        }
    }

    /// Counts a use of each, which the backward pass is to end.
    pub(crate) fn open_uses(&self, parameters: &[Param]) {
        let mut uses = self.uses.lock();
        parameters.iter().for_each(|parameter| *uses.open.entry(parameter.index).or_default() += 1);
    }

    /// Ends a pass that has no backward pass.
    pub(crate) fn discard(&self) -> crate::Result<()> {
        self.uses.lock().open.clear();
        self.params.store().forget_pass()
    }

    /// Runs the backward pass of a whole model, and ends its micro-batch unless that is the step's last.
    pub(crate) fn backward<E: From<crate::Error>>(
        &self,
        is_last: bool,
        run: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        self.backward_of(0..self.params.variables.len(), is_last, run)?;
        Ok(if is_last { Ok(()) } else { self.params.store().next_micro_batch() }?)
    }

    /// Runs the backward pass of a stage that has these `variables`. Each gradient travels after its last use,
    /// if this is the step's last micro-batch or the store reduces each.
    pub(crate) fn backward_of<E: From<crate::Error>>(
        &self,
        variables: Range<usize>,
        is_last: bool,
        run: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut store, mut uses) = (self.params.store(), self.uses.lock());
        uses.is_reduced = is_last || store.reduces_each_pass();
        if store.reduces_each_pass() {
            let of_other_stages =
                (0..self.params.variables.len()).filter(|index| !variables.contains(index));
            store.with_reducer(|reducer| {
                of_other_stages.for_each(|index| reducer.leave_out(index));
                Ok(())
            })?;
        }
        // Parameters that the pass does not use must not hold up those behind them.
        let mut unused = variables.filter(|it| uses.is_reduced && !uses.open.contains_key(it));
        unused.try_for_each(|index| store.grad_ready(index))?;
        drop((store, uses));
        run()?;
        Ok(self.finish_sums(std::mem::take(&mut *self.sums.lock()))?)
    }

    /// Runs an op backward while the sums of earlier ones go on, and then takes their results.
    pub(crate) fn op_backward(
        &self,
        op: &mut dyn Op,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        let earlier = std::mem::take(&mut *self.sums.lock());
        let gradient = op.backward(self, input, upstream)?;
        self.finish_sums(earlier)?;
        Ok(gradient)
    }

    fn finish_sums(&self, sums: Vec<(Param, Transfer<'static>)>) -> crate::Result<()> {
        for (parameter, sum) in sums {
            let whole = sum.wait()?;
            let own = whole.view().columns(parameter.variable().window().columns());
            self.close_use(&parameter, |reducer| reducer.add(parameter.index, own))?;
        }
        Ok(())
    }

    /// Lets `write` store a gradient for `parameter`, or add to the one there, unless it is frozen.
    pub(super) fn write(
        &self,
        parameter: &Param,
        write: impl FnOnce(Target<'_>) -> crate::Result<()>,
    ) -> crate::Result<()> {
        self.params.store().with_reducer(|reducer| reducer.write(parameter.index, write))
    }

    /// Ends one use of `parameter` with the gradient that `write` stores. If that `is_partial`, the ranks
    /// that hold the same slice sum it first.
    pub(super) fn gradient(
        &self,
        parameter: &Param,
        is_partial: bool,
        write: impl FnOnce(Target<'_>) -> crate::Result<()>,
    ) -> crate::Result<()> {
        if !is_partial || !parameter.requires_grad() || !parameter.has_copies() {
            return self.close_use(parameter, |reducer| reducer.write(parameter.index, write));
        }
        let (kernels, window) = (self.kernels(), parameter.variable().window());
        let mut own = kernels.empty(DType::F32, parameter.variable().matrix())?;
        write(own.view_mut().into())?;
        let mut whole = kernels.zeros(DType::F32, window.whole())?;
        let place = whole.view_mut().columns(window.columns());
        kernels.copy(own.view().reshape(place.view().shape())?, place)?;
        let exchange = Exchange::undivided(self.mesh());
        let sum = exchange.start(self.compute(), Collective::AllReduce, Values::Owned(whole))?;
        self.sums.lock().push((parameter.clone(), sum));
        Ok(())
    }

    /// Ends one use of `parameter` after `add`. A tied one travels only once all its uses have ended.
    pub(crate) fn close_use(
        &self,
        parameter: &Param,
        add: impl FnOnce(&mut Reducer) -> crate::Result<()>,
    ) -> crate::Result<()> {
        let (mut store, mut uses) = (self.params.store(), self.uses.lock());
        store.with_reducer(add)?;
        match uses.open.remove(&parameter.index) {
            Some(count @ 2..) => _ = uses.open.insert(parameter.index, count - 1),
            _ if uses.is_reduced => store.grad_ready(parameter.index)?,
            _ => {}
        }
        if uses.open.is_empty() {
            // An empty map keeps a node, and a step holds a context for each of its passes.
            uses.open.clear();
        }
        Ok(())
    }
}
