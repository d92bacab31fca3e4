//! The groups over which a rank of a pipeline reaches those before and after it.

use rankwise_actors::lane::Lane;
use rankwise_actors::rank::Carrier;

use super::MakePart;
use crate::{Group, Result};

/// A group of a sender and a receiver. Unlike a send, its broadcasts can be stream-ordered.
pub(crate) struct Pair {
    pub(crate) group: Group,
    /// Makes its calls in order, so that a full queue never blocks the rank.
    pub(crate) lane: Lane,
}

/// The pairs of one direction. Each has a group of its own, so that no transfer waits behind another's.
#[derive(Default)]
pub(crate) struct Direction {
    pub(crate) incoming: Option<Pair>,
    pub(crate) outgoing: Option<Pair>,
}

#[derive(Default)]
pub(crate) struct Neighbours {
    pub(crate) activations: Direction,
    pub(crate) gradients: Direction,
}

impl Neighbours {
    /// If the pipeline `is_ring`, its last rank also passes activations to its first.
    pub(super) fn new(pipeline: &Group, is_ring: bool, part: &MakePart<'_>) -> Result<Self> {
        let (members, own) = (pipeline.members(), pipeline.rank());
        let direction = |label, is_backward| {
            let mut direction = Direction::default();
            for first in 0..members.len() - usize::from(!is_ring) {
                let mut ends = [first, (first + 1) % members.len()];
                if is_backward {
                    ends.reverse();
                }
                let Some(end) = ends.iter().position(|&it| it == own) else { continue };
                let group = part(&ends.map(|it| members[it]), Carrier::Session)?;
                group.set_label(label);
                let place =
                    if end == 0 { &mut direction.outgoing } else { &mut direction.incoming };
                *place = Some(Pair { lane: Lane::new(group.runtime()), group });
            }
            Ok::<_, crate::Error>(direction)
        };
        Ok(Self {
            activations: direction("pipeline activations", false)?,
            gradients: direction("pipeline gradients", true)?,
        })
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = &Pair> {
        [&self.activations, &self.gradients]
            .into_iter()
            .flat_map(|it| [&it.incoming, &it.outgoing])
            .flatten()
    }
}
