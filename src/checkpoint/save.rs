//! Each rank writes its part into a draft, and rank 0 makes that a checkpoint.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::select;
use rankwise_actors::lane::Lane;
use rankwise_engine::error;
use rankwise_engine::pending::Promise;

use super::check_in::CheckIn;
use super::manifest::{Manifest, Model};
use super::write::{Share, Values};
use super::{Checkpoints, Progress, folder};
use crate::group::agreement::private_group;
use crate::params::{ParamStore, Variable};
use crate::{Error, Group, Pending, Result};

pub(super) fn save(
    checkpoints: &Checkpoints,
    store: &mut ParamStore,
    progress: &Progress,
) -> Result<PathBuf> {
    Save::begin(checkpoints, store)?.finish(Ok(store), progress)
}

#[cfg(feature = "train")]
pub(super) fn save_in_turns(
    checkpoints: &Checkpoints,
    group: &Group,
    (optimizer, variables): ((&str, usize), &[&Variable]),
    state: impl FnMut(usize) -> crate::params::ParamState,
    progress: &Progress,
) -> Result<PathBuf> {
    let (model, share) =
        (model_of(optimizer, variables), Share::in_turns(group, optimizer.1, variables));
    let save = Save::open(checkpoints, group, group, (model, None), share)?;
    save.finish(Ok(&mut super::write::OnDemand(state)), progress)
}

fn model_of((optimizer, moments): (&str, usize), variables: &[&Variable]) -> Model {
    let shapes = variables.iter().map(|it| (it.name.clone(), it.whole_shape())).collect();
    Model { optimizer: optimizer.to_owned(), moments, shapes }
}

pub(super) fn async_save(
    checkpoints: &Checkpoints,
    store: &mut ParamStore,
    progress: &Progress,
) -> Result<Pending<PathBuf>> {
    let mut save = Save::begin(checkpoints, store)?;
    let own_group =
        store.save_group.take().map_or_else(|| private_group(&save.group, "checkpoints"), Ok)?;
    let (mut copies, progress) = (save.share.copy(store), progress.clone());
    if store.has_servers() {
        // No worker may change what another is still copying.
        save.group.named("a checkpoint is copied").blocking().barrier()?;
    }
    let group = store.save_group.insert(own_group).between_hosts();
    let training = std::mem::replace(&mut save.group, group.clone());

    let waiting = group.runtime().waiting();
    let ((outcome, written), (end, ended)) = (Promise::new(waiting), Promise::new(waiting));
    store.saving = Some(ended);
    let write =
        move || outcome.resolve(save.finish(copies.as_mut().map_err(|it| it.clone()), &progress));
    // A thread would take a simulation out of its seed's order, and writing takes no virtual time.
    if group.runtime().machine().is_simulated() {
        write();
    } else if let Err(cause) =
        std::thread::Builder::new().name("checkpoint".to_owned()).spawn(write)
    {
        return store.or_fail(Err(error::system("start a thread for a checkpoint", cause)));
    }
    Ok(Lane::new(group.runtime()).run(async move || {
        let saved = select(written, pin!(timed_out(&group))).await.factor_first().0;
        // The stalled thread may wake, and write into the draft of a later save.
        if let Err(error @ Error::Timeout { .. }) = &saved {
            training.fail(error.clone());
        }
        end.resolve(Ok(()));
        saved
    }))
}

/// Ends the wait for this rank's own thread, if the others give up on it. Awaiting [`Group::failed`] would fail
/// the save's last call when a rank that is through with it shuts down.
async fn timed_out(group: &Group) -> Result<PathBuf> {
    loop {
        group.runtime().machine().sleep(Duration::from_secs(1)).await;
        if let Some(error @ Error::Timeout { .. }) = group.failure() {
            return Err(error);
        }
    }
}

/// A save that all ranks have begun.
struct Save {
    checkpoints: Checkpoints,
    /// The folder that it will have.
    checkpoint: PathBuf,
    group: Group,
    model: Model,
    tp_size: Option<usize>,
    share: Share,
}

impl Save {
    fn begin(checkpoints: &Checkpoints, store: &mut ParamStore) -> Result<Self> {
        let (group, variables) = super::begin(store)?;
        // This also waits for all workers' steps, so that the servers stand still. One may be far behind.
        let meeting = if store.has_servers() { group.with_timeout(None) } else { group.clone() };
        let model = model_of(store.optimizer(), &super::of_all_stages(store, &variables));
        let (tp_size, share) = (
            store.slicing.mesh.tensor().map(Group::size),
            Share::new(store, group.rank(), &variables),
        );
        Self::open(checkpoints, &group, &meeting, (model, tp_size), share)
    }

    /// Has rank 0 make the draft. `meeting` is a handle to `group`.
    fn open(
        checkpoints: &Checkpoints,
        group: &Group,
        meeting: &Group,
        (model, tp_size): (Model, Option<usize>),
        share: Share,
    ) -> Result<Self> {
        let mut check_in = CheckIn::new(meeting, "a checkpoint is begun");
        let number = match group.rank() {
            0 => folder::begin(&checkpoints.folder, checkpoints.epoch, || drop(check_in.if_due())),
            _ => Ok(0),
        };
        let checkpoint = checkpoints.folder.join(folder::name(check_in.finish(number)?[0]));
        let (checkpoints, group) = (checkpoints.clone(), group.clone());
        Ok(Self { checkpoints, checkpoint, group, model, tp_size, share })
    }

    fn finish(self, values: Result<&mut impl Values>, progress: &Progress) -> Result<PathBuf> {
        let Self { checkpoints, checkpoint, group, model, tp_size, share } = self;
        let (draft, is_first) =
            (folder::draft_of(&checkpoint, checkpoints.epoch), group.rank() == 0);
        let mut check_in = CheckIn::new(&group, "a checkpoint is written");
        let own = values.and_then(|values| share.write(&draft, values, progress, &mut check_in));
        let own = own.and_then(|record| record.write(&draft, group.rank()));
        let committed = check_in.finish(own).and_then(|ranks| {
            let mut check_in = CheckIn::new(&group, "a checkpoint is whole");
            let commit = || {
                let Checkpoints { folder, kept, spared, .. } = &checkpoints;
                Manifest::of_draft(&draft, model, tp_size, ranks)?.write(&draft)?;
                check_in.if_due()?;
                folder::commit(&draft, &checkpoint, folder)?;
                folder::prune(folder, *kept, spared.as_deref(), || drop(check_in.if_due()))
            };
            let own = if is_first { commit() } else { Ok(()) };
            check_in.finish(own)
        });
        if is_first && committed.is_err() {
            // The disk may be full of it. If this fails, the next save clears it away.
            let _ = std::fs::remove_dir_all(draft);
        }
        committed.map(|_| checkpoint)
    }
}
