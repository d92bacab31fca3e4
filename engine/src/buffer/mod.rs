//! The memory that calls read and write, and who owns it meanwhile.

mod job;
mod owned_slice;
mod region;

pub use job::{Buffers, Job, Regions, lend};
pub use owned_slice::OwnedSlice;
pub use region::{Region, Scratch};

use crate::element::Element;

mod sealed {
    /// Implemented only for owners whose elements stay in place when the owner moves.
    pub trait Stable {
        fn region(&mut self) -> super::Region;
    }
}

/// Owned memory that an async call takes and gives back: a `Vec`, a boxed slice or an
/// [`OwnedSlice`].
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
