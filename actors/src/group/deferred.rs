//! A collective that takes its place in the order now, and gets its buffers only when its turn comes. An earlier
//! call can thus tell it their sizes.

use rankwise_engine::buffer::Job;
use rankwise_engine::call::CallKind;
use rankwise_engine::executor::{Collective, Counts, Request};
use rankwise_engine::{Result, error};

use super::mailbox::{Command, Posted};
use super::{Admission, Call, CallOptions, GroupHandle, GroupState, Ticket};

/// What a deferred call lacks until its turn.
pub struct Filled {
    /// Its buffers and its answer.
    pub job: Job,
    /// Each rank's count, for a call that has parts.
    pub counts: Option<Vec<usize>>,
}

pub(super) struct Deferred(Box<dyn FnOnce() -> Result<(Collective, Job)> + Send>);

impl GroupHandle {
    /// Queues a call that counts as `bytes` in the queue. `stand_in` has no buffers. It gets the error if the call
    /// never starts, and otherwise ends well as the job from `make` takes its place.
    pub fn submit_deferred(
        &self,
        (kind, root): (CallKind, Option<usize>),
        (stand_in, bytes): (Job, usize),
        (options, admission): (&CallOptions, Admission),
        make: impl FnOnce() -> Result<Filled> + Send + 'static,
    ) {
        let request = Request { kind, op: None, root, counts: Counts::Even };
        let mut info = self.begin(&Call::Collective(request), stand_in.regions(), options);
        info.bytes = bytes;
        let (own, communication) = (self.membership(), options.communication);
        let (place, job_rank) = ((own.rank, own.members.len()), own.members[own.rank]);
        let check = move |request: Request<'_>, job: &Job| {
            let checked = request.check(job.regions(), place, communication, None);
            checked.map_err(|reason| error::refused(job_rank, kind, reason))
        };
        let admitted = self
            .failure()
            .map_or(Ok(()), Err)
            .and_then(|()| Ok((check(request, &stand_in)?, self.admit(&info, admission, None)?)));
        let (call, (slot, mut ticket)) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return self.refuse_collective(&info, stand_in, error),
        };
        ticket.deferred = Some(Box::new(Deferred(Box::new(move || {
            let Filled { job, counts } = make()?;
            let counts = counts.as_deref().map_or(Counts::Even, Counts::Uneven);
            Ok((check(Request { counts, ..request }, &job)?, job))
        }))));
        self.post(slot, Command::Collective(Posted { call, job: stand_in, ticket }), false);
    }
}

impl GroupState {
    #[cold]
    pub(super) fn start_deferred(&mut self, stand_in: Job, mut ticket: Ticket) {
        let Some(deferred) = ticket.deferred.take() else { return };
        match deferred.0() {
            Ok((call, job)) => {
                stand_in.finish(Ok(()));
                self.start_made(Posted { call, job, ticket });
            }
            Err(error) => {
                self.fail(error.clone(), true);
                self.answer(stand_in, ticket, Err(error));
            }
        }
    }
}
