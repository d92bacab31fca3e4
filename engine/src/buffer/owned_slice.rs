//! A range of a vector that can be owned apart from the rest.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::shared::{Allocation, SharedMemory};
use crate::element::Element;
use crate::{error, host};

/// An owned range of a `Vec`, or of a buffer from `Session::shared_buffer`. Ranges of one allocation never overlap, so
/// each can go into a call of its own with no copy. The memory is freed when its last range is dropped.
///
/// ```
/// # use rankwise_engine::buffer::OwnedSlice;
/// let mut front = OwnedSlice::from(vec![1, 2, 3, 4]);
/// let mut back = front.split_off(2).unwrap();
/// back.fill(0);
/// front.join(back).unwrap();
/// assert_eq!(front.into_vec(), [1, 2, 0, 0]);
/// ```
pub struct OwnedSlice<T> {
    /// Never read or written through: the elements are reached only through `start`.
    owner: Option<Arc<Owner<T>>>,
    start: *mut T,
    len: usize,
}

enum Owner<T> {
    Heap(Vec<T>),
    Shared(#[expect(dead_code, reason = "it only needs to be held")] Allocation),
}

// SAFETY: a slice is the only way to its range, as a `Box<[T]>` is.
unsafe impl<T: Element> Send for OwnedSlice<T> {}
// SAFETY: as above; a shared slice only reads.
unsafe impl<T: Element> Sync for OwnedSlice<T> {}

impl<T: Element> OwnedSlice<T> {
    /// Zeros in `shared`, or with none on the heap.
    pub(crate) fn zeros(shared: Option<&Arc<SharedMemory>>, len: usize) -> crate::Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let too_many =
            || error::system(format!("allocate {len} values"), "there is not enough memory");
        let Some(shared) = shared else {
            let zeros = bytemuck::allocation::try_zeroed_vec(len);
            return zeros.map(Self::from).map_err(|()| too_many());
        };
        // The system would grant any size, and kill the process when the pages are touched.
        if host::memory_limit().is_some_and(|limit| bytes as u64 > limit) {
            return Err(too_many());
        }
        let allocation = match shared.allocate(bytes) {
            Ok(allocation) => allocation,
            Err(error) => {
                tracing::warn!(%error, "a buffer cannot be shared, so peers will copy it");
                return Self::zeros(None, len);
            }
        };
        Ok(Self {
            start: allocation.start().cast(),
            len,
            owner: Some(Arc::new(Owner::Shared(allocation))),
        })
    }

    /// Splits the slice in two with no copy: it keeps the elements before `at`, and returns the rest. It returns `None`
    /// if `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Option<Self> {
        let len = self.len.checked_sub(at)?;
        self.len = at;
        Some(Self { owner: self.owner.clone(), start: self.start.wrapping_add(at), len })
    }

    /// Appends `next` with no copy, which undoes [`split_off`](Self::split_off). It gives `next` back as the error
    /// unless that directly follows this range in the same allocation.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        let follows = self.start.wrapping_add(self.len) == next.start;
        if !follows || self.owner.as_ref().map(Arc::as_ptr) != next.owner.as_ref().map(Arc::as_ptr)
        {
            return Err(next);
        }
        self.len += next.len;
        Ok(())
    }

    /// Converts the slice into a `Vec`. It copies the elements unless this is the only range of a `Vec` and covers all
    /// of it.
    pub fn into_vec(mut self) -> Vec<T> {
        match self.owner.as_mut().and_then(Arc::get_mut) {
            Some(Owner::Heap(whole)) if whole.len() == self.len => std::mem::take(whole),
            _ => self.to_vec(),
        }
    }
}

impl<T: Element> Default for OwnedSlice<T> {
    /// Returns an empty slice, which allocates nothing.
    fn default() -> Self {
        Self { owner: None, start: std::ptr::dangling_mut(), len: 0 }
    }
}

impl<T: Element> From<Vec<T>> for OwnedSlice<T> {
    fn from(mut elements: Vec<T>) -> Self {
        Self {
            start: elements.as_mut_ptr(),
            len: elements.len(),
            owner: Some(Arc::new(Owner::Heap(elements))),
        }
    }
}

impl<T: Element> Deref for OwnedSlice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `owner` keeps the range alive, and no other slice covers it.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T: Element> DerefMut for OwnedSlice<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for OwnedSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
