//! The memory that calls read and write, and who owns it meanwhile.

mod job;
mod loan;
mod owned_slice;
mod region;
mod roles;
pub(crate) mod shared;

pub use job::{Job, JobFacts, Regions};
pub use loan::{Loan, lend, lend_copy};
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
}

/// Owned memory that an async call takes and gives back: a `Vec`, a boxed slice, an
/// [`OwnedSlice`], or a device's buffer or pinned buffer.
pub trait Buffer: sealed::Stable + Send + 'static {
    /// The type of its elements.
    type Element: Element;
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
