//! Untyped views of memory that something else keeps alive.

use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable};

use crate::element::Element;

/// An address and a length in bytes. It borrows nothing, so using the bytes is `unsafe`.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    start: *mut u8,
    len: usize,
}

// SAFETY: a region is only an address; each access states its own conditions.
unsafe impl Send for Region {}

impl Region {
    /// No bytes, aligned for any element.
    pub const EMPTY: Self = Self { start: NonNull::<Line>::dangling().as_ptr().cast(), len: 0 };

    pub(crate) fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// A region that must only be read.
    pub(crate) fn of<T: Element>(elements: &[T]) -> Self {
        Self::new(elements.as_ptr().cast_mut().cast(), size_of_val(elements))
    }

    pub(crate) fn of_mut<T: Element>(elements: &mut [T]) -> Self {
        Self::new(elements.as_mut_ptr().cast(), size_of_val(elements))
    }

    /// The length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub(crate) fn start(self) -> *mut u8 {
        self.start
    }

    /// At most `len` bytes from `offset` on. The part never reaches outside `self`.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self::new(self.start.wrapping_add(offset), len.min(self.len - offset))
    }

    /// # Safety
    /// The memory must be alive for `'a`, and nothing may write to it meanwhile.
    pub(crate) unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise; elements have no padding, so every byte is initialized.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// The memory must be alive and writable for `'a`, and nothing else may use it meanwhile.
    pub(crate) unsafe fn bytes_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// Turns every byte into 0 or 1, which are the only valid bools.
    ///
    /// # Safety
    /// As for `bytes_mut`.
    pub(crate) unsafe fn make_bools(self) {
        // SAFETY: the caller's promise.
        unsafe { self.bytes_mut() }.iter_mut().for_each(|byte| *byte = (*byte).min(1));
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

// SAFETY: a line is 64 plain bytes with no padding.
unsafe impl Zeroable for Line {}
// SAFETY: as above, and any bit pattern is a valid line.
unsafe impl Pod for Line {}

/// Reusable working memory, aligned to cache lines. It grows and never shrinks.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// `len` bytes of it. Growing it invalidates regions taken earlier.
    pub(crate) fn bytes(&mut self, len: usize) -> &mut [u8] {
        let lines = len.div_ceil(size_of::<Line>());
        if self.0.len() < lines {
            self.0.resize(lines, Line::zeroed());
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }
}
