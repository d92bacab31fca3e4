//! Calls that are ordered by a device's streams, so that the host runs ahead of the device.

use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_engine::call::Mode;
use rankwise_engine::library::Turn;

use super::Group;
use crate::{Pending, Route};

impl Group {
    /// Returns a handle to the same group whose collectives on device buffers finish as soon as NCCL has queued them,
    /// as PyTorch's do, so that the host runs ahead of the GPU. A buffer's stream waits for the call from when the
    /// buffer is next used or dropped, and another call that takes the buffer runs after it.
    ///
    /// A time-out or a lost rank still fails the group and aborts its kernels. A call that has already returned may
    /// then have left wrong values, so [`confirm`](Self::confirm) before you rely on them. All members must make a
    /// given call through the same kind of handle. On back ends other than NCCL, it works as a plain handle does.
    ///
    /// ```
    /// use rankwise::{Config, ReduceOp};
    ///
    /// rankwise::run(&Config::with_ranks(2), |session| {
    ///     let group = session.world().stream_ordered().in_program_order();
    ///     let mut values = session.device()?.upload(vec![1_f32]).wait()?;
    ///     for _ in 0..3 {
    ///         values = group.all_reduce(values, ReduceOp::Sum).wait()?;
    ///         // Queue your own kernels on `values.stream()` here.
    ///     }
    ///     group.confirm().wait()?;
    ///     assert_eq!(values.download().wait()?.1, [8.0]);
    ///     Ok::<_, rankwise::Error>(())
    /// })?;
    /// # Ok::<_, rankwise::Error>(())
    /// ```
    #[must_use]
    pub fn stream_ordered(&self) -> Self {
        self.with_mode(Mode { is_stream_ordered: true, ..self.settings.options.mode })
    }

    /// Returns a handle to the same group with which you promise an order across groups: all ranks make any two
    /// collectives through such handles in the same order, even if those are on different groups.
    ///
    /// NCCL then launches them in that order, and may run those of different groups side by side. Without the promise,
    /// the ranks first vote on which call goes next, and that call runs alone. On back ends other than NCCL, it works
    /// as a plain handle does.
    #[must_use]
    pub fn in_program_order(&self) -> Self {
        self.with_mode(Mode { is_in_program_order: true, ..self.settings.options.mode })
    }

    /// Finishes once all members' earlier [`stream_ordered`](Self::stream_ordered) calls on this group have succeeded
    /// on their devices, and fails if one has not. This is a collective, so every member must call it.
    pub fn confirm(&self) -> Pending<()> {
        let skips_library = self.library() == Some(Route::Nccl);
        self.with_mode(Mode { skips_library, ..Mode::PLAIN }).named("confirm").barrier()
    }

    /// A handle for small values of the host's. They take no way through a GPU, and do not wait for one.
    pub(crate) fn between_hosts(&self) -> Self {
        let skips_library = self.library() == Some(Route::Nccl);
        self.with_mode(Mode { skips_library, is_stream_ordered: skips_library, ..Mode::PLAIN })
    }

    /// A stream-ordered handle whose next call has this place in the program order, although another
    /// thread may make it later.
    pub(crate) fn next_in_order(&self) -> Self {
        let group = self.stream_ordered().in_program_order();
        Self { turn: Some(Arc::new(Mutex::new(group.take_turn()))), ..group }
    }

    pub(super) fn take_turn(&self) -> Option<Turn> {
        let reserved = self.turn.as_ref().and_then(|turn| turn.lock().take());
        reserved.or_else(|| self.runtime().next_turn(self.settings.carrier))
    }

    fn with_mode(&self, mode: Mode) -> Self {
        let mut group = self.clone();
        group.settings.options.mode = mode;
        group
    }
}
