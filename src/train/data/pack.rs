//! Puts short rows end to end, as documents that do not attend to each other.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Row;

/// Longest first, each row goes where it leaves the least room (best-fit decreasing). None is divided.
pub(super) fn pack(mut rows: Vec<Row>, seq_len: usize) -> Vec<Row> {
    rows.retain(|row| row.predicted() > 0);
    rows.sort_by_key(|row| Reverse(row.tokens.len()));
    // Each packed row's room, and its place.
    let (mut packed, mut rooms) = (Vec::<Row>::new(), BTreeSet::new());
    for mut row in rows {
        let fit = rooms.range((row.tokens.len(), 0)..).next().copied();
        let Some(fit @ (room, place)) = fit else {
            rooms.insert((seq_len - row.tokens.len(), packed.len()));
            packed.push(row);
            continue;
        };
        rooms.remove(&fit);
        rooms.insert((room - row.tokens.len(), place));
        let (into, start) = (&mut packed[place], seq_len - room);
        into.document_starts.extend([0].iter().chain(&row.document_starts).map(|it| start + it));
        row.is_target[0] = false;
        into.tokens.append(&mut row.tokens);
        into.is_target.append(&mut row.is_target);
    }
    packed
}
