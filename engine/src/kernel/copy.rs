//! Copies, through the caches and past them.

use super::vectorized;

const LINE: usize = 64;
/// The processor's own prefetcher stops at each page, and is slow to start on another core's lines.
const PREFETCH_DISTANCE: usize = 1024;
/// Below this, choosing the vector code and aligning to lines cost more than the copy.
const SHORT_BYTES: usize = 256;

/// Asks for the lines that lie a little way after those of `values`.
#[inline(always)]
pub(super) fn prefetch_after<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of_val(values)).step_by(LINE) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let line = values.as_ptr().cast::<i8>().wrapping_add(offset + PREFETCH_DISTANCE);
        // SAFETY: every x86-64 has SSE, and a prefetch of any address changes nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (values, PREFETCH_DISTANCE);
}

/// Asks for the first lines of the `len` bytes at `start`, which [`prefetch_after`] never reaches.
#[inline(always)]
pub(crate) fn prefetch_start(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..len.min(PREFETCH_DISTANCE).div_ceil(LINE) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 has SSE, and a prefetch of any address changes nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(line * LINE).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}

/// Copies between slices of one length.
///
/// For long copies the C library uses `rep movsb`, which on AMD's Zen is several times slower when
/// the target lies a few bytes past the source within its page, as a large `Vec` does past a window.
#[inline]
pub(crate) fn copy(from: &[u8], into: &mut [u8]) {
    if from.len() < SHORT_BYTES { into.copy_from_slice(from) } else { copy_lines(from, into) }
}

fn copy_lines(from: &[u8], into: &mut [u8]) {
    let (from, into) = copy_ends(from, into);
    vectorized(
        #[inline(always)]
        || {
            for (from, into) in from.iter().zip(into) {
                prefetch_after(from);
                *into = *from;
            }
        },
    );
}

/// Copies what lies outside the whole cache lines of `into`, and gives the rest of both.
fn copy_ends<'a>(from: &'a [u8], into: &'a mut [u8]) -> (&'a [[u8; LINE]], &'a mut [[u8; LINE]]) {
    let head = (into.as_ptr().addr().wrapping_neg() % LINE).min(into.len());
    let ((from_head, from), (into_head, into)) = (from.split_at(head), into.split_at_mut(head));
    let ((from, from_tail), (into, into_tail)) = (from.as_chunks(), into.as_chunks_mut());
    into_head.copy_from_slice(from_head);
    into_tail.copy_from_slice(from_tail);
    (from, into)
}

/// Copies a piece of a transfer of which `left` bytes remain, this piece included. What the
/// rest would push out of the cache goes straight to memory, which spares reading it first.
#[inline]
pub(crate) fn copy_piece(from: &[u8], into: &mut [u8], left: usize) {
    const CACHED_BYTES: usize = 2 << 20;
    if left > CACHED_BYTES { copy_past_caches(from, into) } else { copy(from, into) }
}

/// Copies between slices of one length, with stores that go to main memory.
#[cfg(target_arch = "x86_64")]
pub(crate) fn copy_past_caches(from: &[u8], into: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let (from, into) = copy_ends(from, into);
    for (from, into) in from.iter().zip(into) {
        prefetch_after(from);
        for (place, quarter) in bytemuck::cast::<_, [__m128i; 4]>(*from).into_iter().enumerate() {
            // SAFETY: every x86-64 has SSE2. The line is aligned and ours, and nothing uses it
            // before the fence.
            unsafe { _mm_stream_si128(into.as_mut_ptr().cast::<__m128i>().add(place), quarter) };
        }
    }
    // SAFETY: every x86-64 has SSE. Without this, later stores could overtake those above.
    unsafe { _mm_sfence() };
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use copy as copy_past_caches;

#[cfg(test)]
mod tests {
    #[test]
    fn copies_write_just_their_bytes_at_any_alignment() {
        let from = Vec::from_iter(1..=255);
        for (start, len) in (0..65).flat_map(|at| [0, 1, 63, 64, 65, 255].map(|len| (at, len))) {
            for copy in [super::copy_lines, super::copy_past_caches] {
                let (mut into, mut expected) = ([0; 330], [0; 330]);
                copy(&from[..len], &mut into[start..][..len]);
                expected[start..][..len].copy_from_slice(&from[..len]);
                assert_eq!(into, expected);
            }
        }
    }
}
