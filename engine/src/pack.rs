//! How the buffers of a list are fused.

/// How many buffers of these lengths go into the first pack: as many neighbours as fit in `limit`,
/// and at least one if there is any.
pub fn first_pack(lens: impl IntoIterator<Item = usize>, limit: usize) -> usize {
    let mut total = 0_usize;
    let fits = |&(index, len): &(usize, usize)| {
        total = total.saturating_add(len);
        index == 0 || total <= limit
    };
    lens.into_iter().enumerate().take_while(fits).count()
}
