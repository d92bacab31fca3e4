//! Activation checkpointing: a chain of blocks keeps only their inputs, and runs each again for its
//! backward pass.

use std::sync::atomic::Ordering::Relaxed;

use rankwise_actors::offload::{HostBuffer, Stored};

use super::Error;
use crate::{Mesh, Pending};

/// A block's input, which at level 3 waits in the host's memory or on the disk.
pub(crate) trait Activation: Sized {
    /// What is needed beside its values to make it again.
    type Form;
    type Error: From<Error>;

    /// Its values, unless they do not fit `f32`.
    fn export(&self) -> Result<Option<Exported<Self::Form>>, Self::Error>;

    fn import(values: &[f32], form: Self::Form) -> Result<Self, Self::Error>;
}

pub(crate) struct Exported<F> {
    pub(crate) values: Vec<f32>,
    pub(crate) form: F,
    pub(crate) is_from_gpu: bool,
}

enum Input<A: Activation> {
    Here(A),
    Away { place: Stored, form: A::Form, coming: Option<Pending<HostBuffer>> },
}

/// The blocks that are yet to run backward. At level 3, one input is on its way out or in while a block runs.
pub(crate) struct Recompute<A: Activation> {
    mesh: Mesh,
    /// Each with how many dropout masks had been drawn before its block.
    inputs: Vec<(Input<A>, u64)>,
    count: usize,
}

impl<A: Activation + Clone> Recompute<A> {
    /// Runs `count` blocks in turn. `block` must keep nothing for a backward pass.
    pub(crate) fn forward(
        mesh: &Mesh,
        mut value: A,
        count: usize,
        mut block: impl FnMut(usize, A) -> Result<A, A::Error>,
    ) -> Result<(A, Self), A::Error> {
        let (mut inputs, mut leaving) = (Vec::new(), None);
        let finish = |writing: Option<Pending<()>>| {
            mesh.offload()
                .zip(writing)
                .map_or(Ok(()), |((offload, _), it)| offload.wait(it))
                .map_err(Error::from)
        };
        for index in 0..count {
            let mut input = Input::Here(value.clone());
            // The caller may hold the first input anyway.
            if let Some((offload, config)) = mesh.offload().filter(|_| index > 0)
                && let Some(Exported { values, form, is_from_gpu }) = value.export()?
            {
                finish(leaving.take())?;
                let place = offload
                    .reserve(values.len(), config.activations_tier(is_from_gpu))
                    .map_err(Error::from)?;
                let mut buffer = offload.host_buffer(values.len()).map_err(Error::from)?;
                buffer.copy_from_slice(&values);
                leaving = Some(offload.write(&place, buffer));
                input = Input::Away { place, form, coming: None };
            }
            inputs.push((input, mesh.draws().load(Relaxed)));
            value = block(index, value)?;
        }
        finish(leaving)?;
        Ok((value, Self { mesh: mesh.clone(), inputs, count }))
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
        match (self.inputs.pop(), self.mesh.offload()) {
            (Some((Input::Here(input), draws)), _) => Ok((input, draws)),
            (Some((Input::Away { place, form, coming }, draws)), Some((offload, _))) => {
                let coming = coming.unwrap_or_else(|| offload.read(&place, true));
                if let Some((Input::Away { place, coming, .. }, _)) = self.inputs.last_mut() {
                    *coming = Some(offload.read(place, true));
                }
                Ok((A::import(&offload.wait(coming).map_err(Error::from)?, form)?, draws))
            }
            _ => {
                Err(Error::Argument("recomputed blocks can run backward only once".to_owned())
                    .into())
            }
        }
    }
}
