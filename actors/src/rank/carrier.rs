//! What carries one group's data.

use std::sync::Arc;

use rankwise_engine::library::{Backend, Turn};
use rankwise_engine::transport::Route;

use super::{Rank, Services};

/// A group's choice among the ways that its rank has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// The rank's library if it has one, and else its own links.
    Session,
    /// Its own links, whatever the back end.
    OwnLinks,
    /// Its own links, through memory wherever they can.
    Memory,
    /// Its second library.
    SecondLibrary,
}

impl Services {
    pub(crate) fn carried_by(&self, carrier: Carrier) -> Self {
        let fabric =
            if carrier == Carrier::Memory { self.fabric.in_memory() } else { self.fabric.clone() };
        Self { fabric, backend: self.backend_of(carrier).cloned(), ..self.clone() }
    }

    #[inline]
    fn backend_of(&self, carrier: Carrier) -> Option<&Arc<Backend>> {
        match carrier {
            Carrier::Session => self.backend.as_ref(),
            Carrier::SecondLibrary => self.second_backend.as_ref(),
            Carrier::OwnLinks | Carrier::Memory => None,
        }
    }
}

impl Rank {
    /// The library that this carrier stands for, if it stands for one.
    #[inline]
    pub fn library(&self, carrier: Carrier) -> Option<Route> {
        self.services.backend_of(carrier).map(|backend| backend.route())
    }

    /// The next place in this rank's program order, if this carrier's library has a use for one.
    pub fn next_turn(&self, carrier: Carrier) -> Option<Turn> {
        self.services.backend_of(carrier)?.next_turn()
    }

    /// How this carrier reaches `peer`, which must be a rank of the job.
    pub fn route(&self, carrier: Carrier, peer: usize) -> Route {
        let own = || self.services.carried_by(carrier).fabric.connector.route(peer);
        self.library(carrier).unwrap_or_else(own)
    }
}
