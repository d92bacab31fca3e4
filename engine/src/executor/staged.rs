//! Takes a call on device buffers to the host and back, for links that carry only the host's memory.

use std::sync::Arc;

use crate::buffer::Job;
use crate::device::{Access, Staged};
use crate::library::Launched;
use crate::work::Work;
use crate::{Error, Result, error};

fn not_placed() -> Error {
    error::system("stage a call", "its buffers are not all on one device")
}

pub(super) fn fetch(job: &mut Job, access: Access) -> Result<Work<Arc<Staged>>> {
    let owner = job.placed().ok_or_else(not_placed)?.device.owner();
    job.send_work(owner, async move |regions, placed, _| {
        // SAFETY: the work has the job's memory.
        Ok(Arc::new(
            unsafe { Staged::fetch(placed.ok_or_else(not_placed)?, regions, access) }.await?,
        ))
    })
}

/// A job for the copy. It must have ended before [`store`] is called.
pub(super) fn twin(staged: &Arc<Staged>) -> Job {
    let held = staged.clone();
    // SAFETY: the job keeps the copy alive, and it is the only user until it has ended.
    unsafe { Job::borrowing(staged.regions.clone(), |_| drop(held)) }
}

pub(super) fn store(job: &mut Job, staged: Arc<Staged>, access: Access) -> Result<Work<Launched>> {
    let owner = job.placed().ok_or_else(not_placed)?.device.owner();
    job.send_work(owner, async move |regions, placed, _| {
        // SAFETY: the work has the job's memory, and the twin has ended.
        unsafe { staged.store(placed.ok_or_else(not_placed)?, regions, access) }.await?;
        Ok(Launched::default())
    })
}
