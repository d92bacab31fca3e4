//! How a process that has been admitted to a running job gets its first group.

use rankwise_actors::rank::Change;
use rankwise_actors::rank::regroup::ChangeRequest;
use rankwise_engine::error;
use rankwise_engine::transport::mesh::Invitation;

use crate::{Error, Group, Result};

/// A joiner's part in the change that makes it a member. `provisional` only gives it its settings.
pub(super) async fn become_member(provisional: &Group, invitation: Invitation) -> Result<Group> {
    let Invitation { epoch, ranks, voters } = invitation;
    let change = Change::open(provisional.runtime(), epoch).ok_or(Error::Closed)?;
    let decided =
        change.vote((ranks, voters), ChangeRequest::default(), provisional.regroup_wait()).await;
    provisional.of_view(epoch, decided.map_err(error::join)?.members)
}
