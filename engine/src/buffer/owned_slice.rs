//! A range of a vector that can be owned apart from the rest.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::element::Element;

/// An owned range of a `Vec`. Ranges of one vector never overlap, so each can go into a call of
/// its own with no copy. The vector is freed with its last range.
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
    owner: Arc<Vec<T>>,
    start: *mut T,
    len: usize,
}

// SAFETY: a slice is the only way to its range, as a `Box<[T]>` is.
unsafe impl<T: Element> Send for OwnedSlice<T> {}
// SAFETY: as above; a shared slice only reads.
unsafe impl<T: Element> Sync for OwnedSlice<T> {}

impl<T: Element> OwnedSlice<T> {
    /// Keeps the elements before `at` and returns the rest, or `None` if `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Option<Self> {
        let len = self.len.checked_sub(at)?;
        self.len = at;
        Some(Self { owner: self.owner.clone(), start: self.start.wrapping_add(at), len })
    }

    /// Undoes [`split_off`](Self::split_off). Gives `next` back unless it is the range that
    /// follows this one in the same vector.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        let follows = self.start.wrapping_add(self.len) == next.start;
        if !follows || !Arc::ptr_eq(&self.owner, &next.owner) {
            return Err(next);
        }
        self.len += next.len;
        Ok(())
    }

    /// The vector itself if this range is all of it, and otherwise a copy of the range.
    pub fn into_vec(mut self) -> Vec<T> {
        match Arc::get_mut(&mut self.owner) {
            Some(whole) if whole.len() == self.len => std::mem::take(whole),
            _ => self.to_vec(),
        }
    }
}

impl<T: Element> From<Vec<T>> for OwnedSlice<T> {
    fn from(mut elements: Vec<T>) -> Self {
        Self { start: elements.as_mut_ptr(), len: elements.len(), owner: Arc::new(elements) }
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
