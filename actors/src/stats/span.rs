//! Times compute and transfers.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rankwise_engine::device::{Device, observed};

use super::{Ledger, TransferDirection};

/// What a [`Span`] times.
#[derive(Debug)]
pub enum Activity {
    /// Compute of this name.
    Compute(String),
    /// A transfer of this many bytes.
    Transfer(TransferDirection, usize),
    /// A read of this many bytes from the disk.
    DiskRead(usize),
    /// A write of this many.
    DiskWrite(usize),
}

/// A timer from `Session::span` or `Session::transfer`. When it is dropped, it records the time since it was made in
/// the rank's stats and trace.
#[must_use = "it times the code that runs until it is dropped"]
pub struct Span {
    ledger: Arc<Ledger>,
    activity: Activity,
    start: Duration,
}

impl Ledger {
    /// A handle to `device` whose transfers are counted here.
    pub fn observe(self: &Arc<Self>, device: Device) -> Device {
        let ledger = self.clone();
        observed(
            device,
            Arc::new(move |direction, bytes| {
                Box::new(ledger.span(Activity::Transfer(direction, bytes)))
            }),
        )
    }

    /// Starts to time `activity`.
    pub fn span(self: &Arc<Self>, activity: Activity) -> Span {
        Span { ledger: self.clone(), activity, start: self.machine.now() }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let time = self.ledger.machine.now().saturating_sub(self.start);
        self.ledger.count_span(&self.activity, self.start, time);
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Span").field(&self.activity).finish()
    }
}
