//! The memory that calls read and write, and who owns it meanwhile.

mod foreign;
mod job;
mod loan;
mod owned_slice;
mod region;
mod roles;
pub(crate) mod shared;

use std::sync::Arc;

pub use foreign::{ForeignBuffer, ForeignInput};
pub use job::{Job, JobFacts, Regions};
pub use loan::{Check, Loan, lend, lend_copy};
pub use owned_slice::OwnedSlice;
pub use region::{Region, Scratch};
pub use roles::Buffers;
pub use shared::SharedMemory;

use crate::element::Element;

pub(crate) mod sealed {
    /// Implemented only for owners whose elements stay in place when the owner moves.
    pub trait Stable {
        #[doc(hidden)]
        fn region(&mut self) -> super::Region;

        /// `None` in the host's memory.
        #[doc(hidden)]
        fn residence(&self) -> Option<crate::device::Residence<'_>> {
            None
        }
    }

    /// Like [`Stable`], but its region must only be read.
    pub trait Readable {
        #[doc(hidden)]
        fn input_region(&mut self) -> super::Region;

        #[doc(hidden)]
        fn input_residence(&self) -> Option<crate::device::Residence<'_>> {
            None
        }
    }
}

/// Owned memory that an async call can read and write, and gives back when it finishes: a `Vec`, a boxed slice, an
/// [`OwnedSlice`], a `DeviceBuffer` or a `PinnedBuffer`. The trait is sealed, so wrap a type of your own in a
/// [`ForeignBuffer`].
pub trait Buffer: sealed::Stable + Send + 'static {
    /// The type of the buffer's elements.
    type Element: Element;
}

/// Memory that an async call only reads: any [`Buffer`], an `Arc<[T]>`, which many calls can read at once, or a
/// [`ForeignInput`].
pub trait Input: sealed::Readable + Send + 'static {
    /// The type of the input's elements.
    type Value: Element;
}

impl<B: Buffer> sealed::Readable for B {
    #[inline]
    fn input_region(&mut self) -> Region {
        self.region()
    }

    #[inline]
    fn input_residence(&self) -> Option<crate::device::Residence<'_>> {
        self.residence()
    }
}

impl<B: Buffer> Input for B {
    type Value = B::Element;
}

impl<T: Element> sealed::Readable for Arc<[T]> {
    fn input_region(&mut self) -> Region {
        Region::of(&self[..])
    }
}

impl<T: Element> Input for Arc<[T]> {
    type Value = T;
}

macro_rules! host_buffers {
    ($($owner:ty),*) => {$(
        impl<T: Element> sealed::Stable for $owner {
            fn region(&mut self) -> Region {
                Region::of_mut(&mut self[..])
            }
        }

        impl<T: Element> Buffer for $owner {
            type Element = T;
        }
    )*};
}

host_buffers!(Vec<T>, Box<[T]>, OwnedSlice<T>);
