//! Lets a task that awaits another task of its own thread do that one's work itself.
//!
//! That spares two trips through the scheduler, which take longer than a small call. The helped
//! task stays a task of its own, so it goes on when nobody awaits it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

/// Names a task among those of its thread.
pub type TaskKey = std::num::NonZeroUsize;

/// A task that takes help.
pub trait Helped {
    /// Does the work that is due, if it may be done now.
    fn help(&self);
}

thread_local! {
    static TASKS: RefCell<BTreeMap<TaskKey, Rc<dyn Helped>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Lets this thread's other tasks help one, until it is dropped.
pub struct Listing {
    key: TaskKey,
    /// Keeps the listing on its thread, and the task from being dropped inside the list.
    _task: Rc<dyn Helped>,
}

impl Listing {
    /// Lists `task` under `key`.
    pub fn new(key: TaskKey, task: Rc<dyn Helped>) -> Self {
        TASKS.with_borrow_mut(|tasks| tasks.insert(key, task.clone()));
        Self { key, _task: task }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let _ = TASKS.try_with(|tasks| tasks.borrow_mut().remove(&self.key));
    }
}

/// Helps the task once, if it is this thread's.
pub(crate) fn help(key: TaskKey) {
    if let Ok(Some(task)) = TASKS.try_with(|tasks| tasks.borrow().get(&key).cloned()) {
        task.help();
    }
}
