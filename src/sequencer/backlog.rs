//! The requests that wait for a sequencer, and their limit.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};

use rankwise_engine::error;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Group, Result};

/// What a queued request is taken to cost beside its bytes.
const REQUEST_OVERHEAD: usize = 512;

pub(super) struct Backlog {
    rank: usize,
    limit: usize,
    max_request_bytes: usize,
    bytes: AtomicUsize,
}

impl Backlog {
    pub(super) fn new(group: &Group, max_request_bytes: usize) -> Self {
        Self {
            rank: group.job_rank(),
            limit: group.config().max_queued_bytes,
            max_request_bytes,
            bytes: 0.into(),
        }
    }

    /// Takes room for a request. It gives it encoded, and as the other ranks will decode it.
    pub(super) fn admit<R: Serialize + DeserializeOwned>(
        &self,
        request: &R,
    ) -> Result<(R, Vec<u8>)> {
        let encoded = rmp_serde::to_vec_named(request).map_err(|error| self.unusable(error))?;
        let (len, most) = (encoded.len(), self.max_request_bytes);
        if len > most {
            return Err(self.unusable(format!(
                "it has {len} bytes, and collective.max_object_bytes is {most}"
            )));
        }
        let request = rmp_serde::from_slice(&encoded).map_err(|error| self.unusable(error))?;
        let add =
            |queued| (queued < self.limit).then_some(queued + encoded.len() + REQUEST_OVERHEAD);
        match self.bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add) {
            Ok(_) => Ok((request, encoded)),
            Err(_) => Err(error::queue_full(self.rank, "a request", self.limit)),
        }
    }

    pub(super) fn release(&self, encoded: &[u8]) {
        self.bytes.fetch_sub(encoded.len() + REQUEST_OVERHEAD, Ordering::Relaxed);
    }

    pub(super) fn unusable(&self, reason: impl fmt::Display) -> Error {
        error::refused(self.rank, "a request", reason)
    }
}
