//! Tells a rank that writes slowly from one that has stalled.
//!
//! Ranks that are done wait for the others in one call after another, each with the usual time-out. A rank that
//! is still writing joins such a call now and then, so only its silence is timed.

use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::group::agreement::all_gather_in_time;
use crate::{Error, Group, Result};

/// So a single write or flush has at least three quarters of the time-out.
const CHECK_INS_IN_A_TIMEOUT: u32 = 4;

/// MessagePack would not tell `Some(())` from `None`.
#[derive(Serialize, Deserialize)]
enum Status<T> {
    Busy,
    Done(T),
}

pub(super) struct CheckIn {
    group: Group,
    call: &'static str,
    due: Option<Duration>,
    /// What a check-in has ended the save with, on all ranks.
    failure: Option<Error>,
}

fn next_due(group: &Group) -> Option<Duration> {
    group.timeout().map(|it| group.runtime().machine().after(it / CHECK_INS_IN_A_TIMEOUT))
}

impl CheckIn {
    pub(super) fn new(group: &Group, call: &'static str) -> Self {
        Self { group: group.clone(), call, due: next_due(group), failure: None }
    }

    /// Says that this rank is still writing, if it is time to. It fails once any rank has, and
    /// [`finish`](Self::finish) then gives that error too.
    pub(super) fn if_due(&mut self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if self.due.is_some_and(|due| due <= self.group.runtime().machine().now()) {
            let all = all_gather_in_time::<Status<IgnoredAny>>(
                &self.group,
                self.call,
                Ok(Status::<()>::Busy),
            );
            all.inspect_err(|error| self.failure = Some(error.clone()))?;
            self.due = next_due(&self.group);
        }
        Ok(())
    }

    /// All ranks' results once all are done, or else the first error.
    pub(super) fn finish<T: Serialize + DeserializeOwned>(self, own: Result<T>) -> Result<Vec<T>> {
        self.failure.map_or(Ok(()), Err)?;
        loop {
            let own = own.as_ref().map(Status::Done).map_err(Error::clone);
            let all = all_gather_in_time::<Status<T>>(&self.group, self.call, own)?;
            let done = |status| if let Status::Done(result) = status { Some(result) } else { None };
            if let Some(results) = all.into_iter().map(done).collect() {
                return Ok(results);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rankwise_engine::error;

    use super::CheckIn;
    use crate::sim::Simulation;
    use crate::{Config, Error, Result};

    /// Rank 1 makes ten writes of so many `seconds`, and rank 2 half as many. The time-out is a minute.
    fn save(seconds: u64, of_rank_0: Result<()>) -> Vec<Result<Vec<usize>>> {
        let mut config = Config::with_ranks(3);
        config.cluster.timeout = Some(Duration::from_secs(60));
        let report = Simulation::from_config(&config).run_blocking(|session| {
            let mut check_in = CheckIn::new(session.world(), "written");
            let written = (0..[0, 10, 5][session.rank()]).try_for_each(|_| {
                session.sleep(Duration::from_secs(seconds)).wait()?;
                check_in.if_due()
            });
            let own = if session.rank() == 0 { of_rank_0.clone() } else { written };
            check_in.finish(own.map(|()| session.rank()))
        });
        report.unwrap().results().map(|(_, outcome)| outcome.clone()).collect()
    }

    #[test]
    fn a_slow_rank_has_all_the_time_that_it_needs_and_a_silent_one_is_named() {
        assert_eq!(save(40, Ok(())), vec![Ok(vec![0, 1, 2]); 3]);
        for outcome in save(70, Ok(())) {
            let Err(Error::Timeout { waiting_for, .. }) = outcome else { panic!("{outcome:?}") };
            assert_eq!(waiting_for, [1, 2]);
        }
    }

    #[test]
    fn an_error_reaches_the_ranks_that_are_still_writing() {
        let full = error::system("write", "the disk is full");
        assert_eq!(save(40, Err(full.clone())), vec![Err(full); 3]);
    }
}
