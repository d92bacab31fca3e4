//! Activation checkpointing: a chain of blocks keeps only their inputs, and runs each again for its
//! backward pass.

use std::sync::atomic::Ordering::Relaxed;

use rankwise_actors::offload::{Handle, OnDevice, Stored, Storing, Urgency, tensor_mut};

use super::{Error, Tensor};
use crate::{Mesh, Pending};

/// A block's input, which at level 3 waits in the host's memory or on the disk.
pub(crate) trait Activation: Sized {
    /// What is needed beside its words to make it again.
    type Form;
    type Error: From<Error>;

    /// A copy of its values, if they can be offloaded.
    fn export(&self) -> Result<Option<Exported<Self::Form>>, Self::Error>;

    fn import(words: Tensor, form: Self::Form) -> Result<Self, Self::Error>;
}

pub(crate) struct Exported<F> {
    /// On the device of the offload actor.
    pub(crate) words: Tensor,
    pub(crate) form: F,
    pub(crate) is_from_gpu: bool,
}

enum Input<A: Activation> {
    Here(A),
    Away { place: Stored, form: A::Form, coming: Option<Pending<OnDevice>> },
}

/// The blocks that are yet to run backward. At level 3, one input is on its way out or in while a block runs.
pub(crate) struct Recompute<A: Activation> {
    mesh: Mesh,
    offload: Option<Handle>,
    /// Each with how many dropout masks had been drawn before its block.
    inputs: Vec<(Input<A>, u64)>,
    count: usize,
}

impl<A: Activation + Clone> Recompute<A> {
    /// Runs `count` blocks in turn. `block` must keep nothing for a backward pass. Values that stay on a
    /// device when they are exported need the offload actor `of_device`.
    pub(crate) fn forward(
        mesh: &Mesh,
        of_device: Option<&Handle>,
        mut value: A,
        count: usize,
        mut block: impl FnMut(usize, A) -> Result<A, A::Error>,
    ) -> Result<(A, Self), A::Error> {
        let offload = mesh.offload().map(|of_host| of_device.unwrap_or(of_host));
        let (mut inputs, mut leaving) = (Vec::new(), None);
        let finish = |storing: Option<Storing>| {
            offload
                .zip(storing)
                .map_or(Ok(()), |(offload, it)| offload.finish(it))
                .map_err(Error::from)
        };
        for index in 0..count {
            let mut input = Input::Here(value.clone());
            // The caller may hold the first input anyway.
            if let Some(offload) = offload.filter(|_| index > 0)
                && let Some(Exported { words, form, is_from_gpu }) = value.export()?
            {
                finish(leaving.take())?;
                let tier = mesh.activation_tiers().activations_tier(is_from_gpu);
                let place = offload.reserve(words.len(), tier).map_err(Error::from)?;
                let words = offload.hold(words.len(), || Ok(words)).map_err(Error::from)?;
                leaving = Some(offload.store(&place, words));
                input = Input::Away { place, form, coming: None };
            }
            inputs.push((input, mesh.draws().load(Relaxed)));
            value = block(index, value)?;
        }
        finish(leaving)?;
        Ok((value, Self { mesh: mesh.clone(), offload: offload.cloned(), inputs, count }))
    }

    /// From the last block to the first, lets `block` turn its input and its output's gradient into its
    /// input's gradient. Dropouts draw the masks again that they drew there.
    pub(crate) fn backward<G>(
        &mut self,
        mut gradient: G,
        mut block: impl FnMut(usize, A, G) -> Result<G, A::Error>,
    ) -> Result<G, A::Error> {
        for index in (0..self.count).rev() {
            let (input, draws) = self.pop()?;
            let latest = self.mesh.draws().swap(draws, Relaxed);
            let outcome = block(index, input, gradient);
            self.mesh.draws().store(latest, Relaxed);
            gradient = outcome?;
        }
        Ok(gradient)
    }

    fn pop(&mut self) -> Result<(A, u64), A::Error> {
        match (self.inputs.pop(), &self.offload) {
            (Some((Input::Here(input), draws)), _) => Ok((input, draws)),
            (Some((Input::Away { place, form, coming }, draws)), Some(offload)) => {
                let fetch = |place: &Stored| {
                    offload.prefetch(place, Urgency::needed()).map_err(Error::from)
                };
                let coming = coming.map_or_else(|| fetch(&place), Ok)?;
                if let Some((Input::Away { place, coming, .. }, _)) = self.inputs.last_mut() {
                    *coming = Some(fetch(place)?);
                }
                let mut words = offload.wait(coming).map_err(Error::from)?;
                Ok((A::import(std::mem::take(tensor_mut(&mut words)), form)?, draws))
            }
            _ => {
                Err(Error::Argument("recomputed blocks can run backward only once".to_owned())
                    .into())
            }
        }
    }
}
