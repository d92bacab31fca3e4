//! Calls that are ordered by a device's streams, so that the host runs ahead of the device.

use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_engine::call::Mode;
use rankwise_engine::library::Turn;

use super::Group;
use crate::{Pending, Route};

impl Group {
    /// A handle to the same group whose collectives on device buffers give those back as soon as the
    /// ranks have compared the call and NCCL has queued it. A buffer's stream waits for the call from
    /// when the buffer is next used or dropped, and another call that takes the buffer runs behind it.
    ///
    /// A time-out or a lost rank still fails the group and aborts its kernels. A call that has been
    /// answered may then have left wrong values, so [`confirm`](Self::confirm) before you rely on them.
    /// All members must make a call in the same mode. On other back ends, calls end on the host as ever.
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

    /// A handle to the same group that declares a program order: any two collectives that are made through
    /// such handles, of whichever groups, are made in the same order by all ranks that make both.
    ///
    /// NCCL then launches them in that order, and runs those of different groups side by side. The ranks
    /// vote on the turn of any other call, which runs alone, at a moment when none of these does.
    #[must_use]
    pub fn in_program_order(&self) -> Self {
        self.with_mode(Mode { is_in_program_order: true, ..self.settings.options.mode })
    }

    /// Ends once all members' earlier [`stream_ordered`](Self::stream_ordered) calls have ended well on
    /// their devices. This is a collective.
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
