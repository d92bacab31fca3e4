//! A caller that drives the group itself, which spares two switches of thread or task.
//!
//! It steps and spins as the actor does. Whatever needs a timer or a sleep is handed to the actor.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rankwise_engine::buffer::Loan;
use rankwise_engine::executor::{Borrowed, Collective, Fault};
use rankwise_engine::pending::Driver;
use rankwise_engine::wait;

use super::budget::Room;
use super::drive::STEPS_PER_POLL;
use super::handle::CallInfo;
use super::meter::Meter;
use super::spin::{Waiter, busy_wait};
use super::{GroupState, Shared, Ticket};
use crate::rank::Services;
use crate::stats::{Ending, Place};

/// A task that is answered at once never yields. After this many, the arbiter's other tasks get a turn.
const DRIVES_IN_A_ROW: u32 = 64;

impl Driver for Shared {
    fn drive(&self) {
        let is_arbiter = wait::is_arbiter();
        let may_drive = |state: &mut Box<GroupState>| {
            state.drives_in_a_row += u32::from(is_arbiter);
            // A simulated fault that comes with a call must take effect before a task goes on with it.
            !is_arbiter
                || state.drives_in_a_row <= DRIVES_IN_A_ROW
                    && !state.services.machine.is_simulated()
        };
        if let Some(state) = self.mailbox.take_if(may_drive) {
            self.drive_queued(state, !is_arbiter);
        }
    }
}

impl Shared {
    /// Moves the queued calls on, until they have ended or stand still.
    #[inline]
    pub(super) fn drive_queued(&self, mut state: Box<GroupState>, blocks: bool) {
        // Answering runs other tasks' wakers. Their panic drops the state and so fails the group, as on the actor.
        let _ = catch_unwind(AssertUnwindSafe(move || {
            if blocks {
                state.stop_watching_links();
            }
            state.read_mail();
            state.move_calls(blocks, None);
            state.fail_if_due();
            let needs_actor = state.is_busy() || state.is_closing;
            self.mailbox.give_back(state, needs_actor);
        }));
    }
}

/// A collective on its caller's thread.
struct OwnCall<'a, 'b> {
    call: &'a mut Borrowed<'b>,
    meter: &'a mut Meter,
    services: &'a Services,
    members: &'a [usize],
    fault: &'a mut Option<Fault>,
}

impl Waiter for OwnCall<'_, '_> {
    #[inline]
    fn services(&self) -> &Services {
        self.services
    }

    #[inline(always)]
    fn look(&mut self) -> bool {
        let has_moved = self.call.step().unwrap_or_else(|fault| {
            *self.fault = Some(fault);
            true
        });
        if has_moved && self.meter.is_waiting() {
            self.meter.end(self.services, None, false);
        }
        has_moved
    }

    #[inline]
    fn is_away(&self) -> bool {
        false
    }

    #[inline]
    fn take_has_woken_peer(&mut self) -> bool {
        self.call.take_has_woken_peer()
    }

    fn wait_from(&mut self, since: Duration) {
        self.meter.begin(since, self.members, self.call.waits(), std::iter::empty());
    }
}

impl GroupState {
    #[inline]
    fn stop_watching_links(&mut self) {
        if std::mem::take(&mut self.is_watching_links) {
            self.collectives.links().stop_watching();
            self.tagged.links().stop_watching();
        }
    }

    /// Runs the collective of this number on an idle group, and says whether it has ended. Otherwise it is now
    /// the actor's running call.
    #[inline(always)]
    pub(super) fn run_own_call(
        &mut self,
        (call, number): (Collective, u64),
        loan: Loan<'_>,
        info: &CallInfo<'_>,
        span: Option<Box<tracing::Span>>,
    ) -> bool {
        self.stop_watching_links();
        self.end_wait();
        let Self { collectives, meter, services, shared, backoff, sequence, .. } = self;
        let (started, waited_before) = (Some(info.made), meter.total);
        let new_call = || info.entry(Place::Number(number));
        // A short call enters the stats only at its end, which saves a lock.
        let (mut entry, mut fault) = (None, None);
        let is_finished = collectives.run_borrowed((call, *sequence), loan, |call| {
            let members = &shared.membership.members;
            let mut own = OwnCall { call, meter, services, members, fault: &mut fault };
            loop {
                for _ in 0..STEPS_PER_POLL {
                    if own.call.is_finished() || own.fault.is_some() {
                        return;
                    }
                    if !own.look() && !busy_wait(&mut own, backoff) {
                        return;
                    }
                }
                let entry = entry.get_or_insert_with(|| services.ledger.open(new_call()));
                own.meter.show(services, entry, started);
                let taken = services.machine.now().saturating_sub(info.made);
                if info.options.timeout.is_some_and(|it| it <= taken)
                    || shared.mailbox.has_commands()
                {
                    return;
                }
            }
        });
        if is_finished {
            *sequence += 1;
            let (waited, traffic) = (meter.total - waited_before, collectives.take_traffic());
            let ending =
                Ending { started, ended: services.machine.now(), waited, traffic, error: None };
            match entry {
                Some(entry) => services.ledger.close(entry, ending),
                None => services.ledger.record(new_call(), ending),
            }
        } else {
            let entry = entry.unwrap_or_else(|| services.ledger.open(new_call()));
            let ticket = info.ticket(Room::default(), span, entry);
            self.hand_over(Ticket { started, waited_before, ..ticket }, fault);
        }
        is_finished
    }

    #[cold]
    fn hand_over(&mut self, ticket: Ticket, fault: Option<Fault>) {
        self.note_new_call(&ticket);
        self.running = Some(ticket);
        self.show_running();
        self.on_start();
        if let Some(fault) = fault {
            self.watch.collective_is_blocked = true;
            self.on_fault(fault);
        }
    }
}
