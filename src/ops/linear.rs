//! Linear layers: whole, or divided by their outputs or their inputs as in Megatron-LM.

use std::ops::Range;

use rankwise_engine::compute::Target;

use super::exchange::{Collective, Exchange, Mapping, Transfer, Values};
use super::{Adapter, Context, Op, Param, Result, Tensor, View, bail};

/// Tensor cores are fastest on rows of a multiple of this many values.
const ALIGNED_COLUMNS: usize = 8;

/// Multiplies each row by the transpose of each weight, and puts the results side by side.
pub(crate) struct Linear {
    /// The weights, then the biases, and then the adapters' factors.
    parameters: Vec<Param>,
    pub(crate) weights: usize,
    biases: usize,
    adapted: Vec<Adapted>,
    pub(crate) exchange: Exchange,
    pub(crate) before: Mapping,
    pub(crate) after: Mapping,
    /// Whether ranks that hold the same weights use them for different results.
    pub(crate) is_partial: bool,
    /// At level 0, the gathered input.
    gathered: Option<Tensor>,
}

/// The use of one weight's adapter.
struct Adapted {
    adapter: Adapter,
    /// That weight's columns of the output.
    columns: Range<usize>,
    /// What the forward pass has projected down.
    low: Tensor,
}

impl Linear {
    /// For this rank's `rows`, with weights that all ranks hold.
    pub(crate) fn replicated(context: &Context, rows: usize, weights: &[Param]) -> Result<Self> {
        if let Some(sliced) = weights.iter().find(|it| it.variable().slice().is_some()) {
            bail!("{sliced:?} is a slice, which needs a column or a row layer");
        }
        let layer = Self::new(weights, &[], context.exchange(Collective::Identity, rows)?);
        Ok(Self { is_partial: context.mesh().divides_tokens(), ..layer })
    }

    /// With weights whose outputs the ranks divide, and a bias for each or for none.
    pub(crate) fn column(
        context: &Context,
        rows: usize,
        weights: &[Param],
        biases: &[Param],
    ) -> Result<Self> {
        let before = Mapping::into_layer(context.mesh());
        Ok(Self {
            before,
            is_partial: true,
            ..Self::new(weights, biases, context.exchange(before.forward, rows)?)
        })
    }

    /// With a weight whose inputs the ranks divide.
    pub(crate) fn row(context: &Context, rows: usize, weight: &Param) -> Result<Self> {
        weight.range_of(1)?;
        let after = Mapping::out_of_layer(context.mesh());
        Ok(Self {
            after,
            ..Self::new(std::slice::from_ref(weight), &[], context.exchange(after.forward, rows)?)
        })
    }

    fn new(weights: &[Param], biases: &[Param], exchange: Exchange) -> Self {
        Self {
            parameters: [weights, biases].concat(),
            weights: weights.len(),
            biases: biases.len(),
            adapted: Vec::new(),
            exchange,
            before: Mapping::IDENTITY,
            after: Mapping::IDENTITY,
            is_partial: false,
            gathered: None,
        }
    }

    /// Gives each weight its adapter, if it has one.
    #[cfg(feature = "train")]
    pub(crate) fn with_adapters(mut self, adapters: &[Option<Adapter>]) -> Self {
        let adapted = self.parts().zip(adapters).filter_map(|((.., columns), adapter)| {
            Some(Adapted { adapter: adapter.clone()?, columns, low: Tensor::default() })
        });
        self.adapted = adapted.collect();
        self.parameters
            .extend(adapters.iter().flatten().flat_map(|it| [it.a.clone(), it.b.clone()]));
        self
    }

    fn weights_and_biases(&self) -> (&[Param], &[Param]) {
        self.parameters[..self.weights + self.biases].split_at(self.weights)
    }

    /// Each weight, with its bias and its columns of the output.
    fn parts(&self) -> impl Iterator<Item = (&Param, Option<&Param>, Range<usize>)> {
        let ((weights, biases), mut end) = (self.weights_and_biases(), 0);
        weights.iter().enumerate().map(move |(place, weight)| {
            end += weight.shape()[0];
            (weight, biases.get(place), end - weight.shape()[0]..end)
        })
    }

    /// A row layer whose first half of the outputs is summed while the second is computed.
    fn forward_in_halves(&mut self, context: &Context, input: View<'_>) -> crate::Result<Tensor> {
        for Adapted { adapter, low, .. } in &mut self.adapted {
            *low = adapter.project_down(context, input)?;
        }
        let (kernels, weight) = (context.kernels(), self.parameters[0].unshard_stored()?);
        let (rows, outputs) = (input.shape()[0], self.parameters[0].shape()[0]);
        let middle = (outputs / 2).next_multiple_of(ALIGNED_COLUMNS).min(outputs);
        let mut sums = Vec::new();
        for columns in [0..middle, middle..outputs].into_iter().filter(|it| !it.is_empty()) {
            let mut half = kernels.empty(input.dtype(), [rows, columns.len()])?;
            context.linear(input, weight.view()?.rows(columns.clone()), half.view_mut())?;
            for Adapted { adapter, low, .. } in &self.adapted {
                adapter.project_up(context, low, columns.start, half.view_mut())?;
            }
            sums.push((
                columns,
                self.exchange.start(context.compute(), self.after.forward, Values::Owned(half))?,
            ));
        }
        let shape = [self.exchange.rows_after(self.after.forward, rows), outputs];
        let mut output = kernels.empty(input.dtype(), shape)?;
        for (columns, sum) in sums {
            kernels.copy(sum.wait()?.view(), output.view_mut().columns(columns))?;
        }
        Ok(output)
    }

    /// Whether a gradient needs the whole input.
    fn trains_a_weight(&self) -> bool {
        let factors = self.adapted.iter().map(|it| &it.adapter.a);
        self.parameters[..self.weights].iter().chain(factors).any(Param::requires_grad)
    }
}

impl Op for Linear {
    fn parameters(&self) -> &[Param] {
        &self.parameters
    }

    fn check(&self, [_, width]: [usize; 2]) -> Result<()> {
        let (weights, biases) = self.weights_and_biases();
        if weights.is_empty() || !biases.is_empty() && biases.len() != weights.len() {
            bail!("a linear layer needs a weight, and a bias for each or for none");
        }
        weights.iter().try_for_each(|weight| weight.check_width(width))?;
        match weights.iter().zip(biases).find(|(weight, bias)| weight.shape()[..1] != *bias.shape())
        {
            Some((weight, bias)) => bail!("{bias:?} is no bias for {weight:?}"),
            None => Ok(()),
        }
    }

    fn forward(&mut self, context: &Context, input: View<'_>) -> Result<Tensor> {
        let kernels = context.kernels();
        if context.overlaps_forward() && self.after.forward != Collective::Identity {
            return Ok(self.forward_in_halves(context, input)?);
        }
        let rows = self.exchange.rows_after(self.before.forward, input.shape()[0]);
        let gather =
            self.exchange.start(context.compute(), self.before.forward, Values::Borrowed(input))?;
        let outputs = self.parts().map(|(.., columns)| columns.len()).sum();
        let mut output = kernels.empty(input.dtype(), [rows, outputs])?;
        // This rank has its own rows already, so their first product runs beside the gather.
        let (mut first, mut own) = (None, 0..0);
        if context.overlaps_forward() && self.before.forward == Collective::AllGather {
            own = self.exchange.own();
            let weight = first.insert(self.parameters[0].unshard_stored()?).view()?;
            context.linear(
                input,
                weight,
                output.view_mut().rows(own.clone()).columns(0..weight.shape()[0]),
            )?;
        }
        let whole = gather.wait()?;
        for (weight, bias, columns) in self.parts() {
            let mut part = output.view_mut().columns(columns);
            let weight = first.take().map_or_else(|| weight.unshard_stored(), Ok)?;
            let done = std::mem::take(&mut own);
            for rows in [0..done.start, done.end..rows].into_iter().filter(|it| !it.is_empty()) {
                context.linear(
                    whole.view().rows(rows.clone()),
                    weight.view()?,
                    part.reborrow().rows(rows),
                )?;
            }
            drop(weight);
            if let Some(bias) = bias {
                kernels.add(bias.unshard()?.view()?.flat()?, part)?;
            }
        }
        for Adapted { adapter, columns, low } in &mut self.adapted {
            *low = adapter.project_down(context, whole.view())?;
            adapter.project_up(context, low, 0, output.view_mut().columns(columns.clone()))?;
        }
        self.gathered =
            whole.owned().filter(|_| context.mesh().level() == 0 && self.trains_a_weight());
        Ok(self
            .exchange
            .run(context.compute(), self.after.forward, Values::Owned(output))?
            .into_tensor(kernels)?)
    }

    /// The input's gradient does not need the input, and the weights' do not need that gradient. So
    /// each of those travels during the other's products.
    fn backward(
        &mut self,
        context: &Context,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        let kernels = context.kernels();
        let upstream = self.exchange.run(
            context.compute(),
            self.after.backward,
            Values::Borrowed(upstream),
        )?;
        let upstream = upstream.view();
        let gather =
            if self.trains_a_weight() { self.before.forward } else { Collective::Identity };
        let whole = match self.gathered.take() {
            Some(gathered) => Transfer::Done(Values::Owned(gathered)),
            None => self.exchange.start(context.compute(), gather, Values::Borrowed(input))?,
        };
        let mut gradient = kernels.empty(input.dtype(), [upstream.shape()[0], input.shape()[1]])?;
        for (weight, _, columns) in self.parts() {
            let sum = Target { view: gradient.view_mut(), adds: columns.start > 0 };
            context.linear_backward(
                upstream.columns(columns),
                weight.unshard_stored()?.view()?,
                sum,
            )?;
        }
        let of_products = self.adapted.iter().map(|Adapted { adapter, columns, .. }| {
            adapter.input_backward(context, upstream.columns(columns.clone()), gradient.view_mut())
        });
        let of_products = of_products.collect::<crate::Result<Vec<_>>>()?;
        let whole = whole.wait()?;
        let gradient = self.exchange.start(
            context.compute(),
            self.before.backward,
            Values::Owned(gradient),
        )?;
        for (weight, bias, columns) in self.parts() {
            let upstream = upstream.columns(columns);
            context.gradient(weight, self.is_partial, |sum| {
                context.matmul(upstream.t(), whole.view(), sum)
            })?;
            if let Some(bias) = bias {
                context.gradient(bias, self.is_partial, |sum| kernels.sum_rows(upstream, sum))?;
            }
        }
        for (Adapted { adapter, columns, low }, of_product) in
            self.adapted.iter().zip(of_products).rev()
        {
            let gradients = [of_product.view(), upstream.columns(columns.clone())];
            adapter.weights_backward(context, [whole.view(), low.view()], gradients)?;
        }
        Ok(gradient.wait()?.into_tensor(kernels)?)
    }
}
