//! What a rank tells `rankwise run --elastic`, so that it can end lost ranks and start new ones.

use std::path::PathBuf;

use serde_json::json;

use super::{Event, Subscribers};
use crate::Session;

/// A replacement is told of so many members.
const MAX_ADDRESSES: usize = 32;

/// The file in which an elastic launcher looks for this process's latest view.
pub(crate) fn path() -> Option<PathBuf> {
    std::env::var_os("RANKWISE_REPORT").filter(|it| !it.is_empty()).map(PathBuf::from)
}

/// Has each view written, if the launcher asks for that.
pub(super) fn subscribe(session: &Session, subscribers: &Subscribers) {
    let (rank, runtime) = (session.rank(), session.runtime());
    let Some(path) = path().filter(|_| !runtime.machine().is_simulated()) else { return };
    let joiners = runtime.fabric().joiners.clone();
    subscribers.add(Box::new(move |event| {
        if let Some(Event::Changed { epoch, members }) = event {
            let addresses = members.iter().filter_map(|&it| joiners.as_ref()?.address_of(it));
            let addresses = Vec::from_iter(addresses.take(MAX_ADDRESSES));
            let view =
                json!({"rank": rank, "epoch": epoch, "members": members, "addresses": addresses});
            let draft = path.with_extension("partial");
            let written = std::fs::write(&draft, view.to_string());
            if let Err(cause) = written.and_then(|()| std::fs::rename(draft, &path)) {
                tracing::warn!(rank, "could not tell the launcher of the members: {cause}");
            }
        }
        true
    }));
}
