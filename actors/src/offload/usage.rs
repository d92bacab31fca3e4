//! How much each tier holds, and the device's hard limit.

use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_engine::{Result, error};

use super::Tier;
use crate::stats::Ledger;

pub(super) struct Usage {
    pub(super) rank: usize,
    budget: usize,
    pub(super) ledger: Arc<Ledger>,
    /// For each tier, its bytes now and at most.
    bytes: Mutex<[[usize; 2]; 3]>,
}

/// Room for some values in a tier, until it is dropped.
pub(super) struct Lease {
    usage: Arc<Usage>,
    tier: Tier,
    pub(super) len: usize,
    /// What it counts in its tier.
    bytes: usize,
}

impl Usage {
    pub(super) fn new(rank: usize, budget: Option<usize>, ledger: Arc<Ledger>) -> Arc<Self> {
        Arc::new(Self {
            rank,
            budget: budget.unwrap_or(usize::MAX),
            ledger,
            bytes: Mutex::default(),
        })
    }

    pub(super) fn take(self: &Arc<Self>, tier: Tier, len: usize) -> Result<Lease> {
        let mut tiers = self.bytes.lock();
        let ([used, peak], bytes) =
            (&mut tiers[tier as usize], len.saturating_mul(size_of::<f32>()));
        let limit = if tier == Tier::Device { self.budget } else { usize::MAX };
        if bytes > (limit - *used).min(isize::MAX as usize) {
            let reason = format!("{used} are in use, and offload.device_budget is {}", self.budget);
            return Err(error::refused(
                self.rank,
                format!("{bytes} bytes on the {}", tier.name()),
                reason,
            ));
        }
        *used += bytes;
        if *used > *peak {
            *peak = *used;
            self.ledger.raise_peak(tier, *peak);
        }
        Ok(Lease { usage: self.clone(), tier, len, bytes })
    }

    /// Room on the device that is outside its budget.
    pub(super) fn uncounted(self: &Arc<Self>, len: usize) -> Lease {
        Lease { usage: self.clone(), tier: Tier::Device, len, bytes: 0 }
    }

    pub(super) fn has_budget(&self) -> bool {
        self.budget < usize::MAX
    }

    pub(super) fn room(&self) -> usize {
        self.budget - self.bytes.lock()[Tier::Device as usize][0]
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.usage.bytes.lock()[self.tier as usize][0] -= self.bytes;
    }
}
