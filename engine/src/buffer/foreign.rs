//! Memory that a type of the user's owns.

use std::fmt;
use std::marker::PhantomData;

use super::{Buffer, Input, Region, sealed};
use crate::element::Element;

macro_rules! foreign_owner {
    ($(#[$doc:meta])* $name:ident, $access:ident, $locate:expr) => {
        $(#[$doc])*
        pub struct $name<O, T> {
            /// It has one entry, which may hold its elements inline. Unlike a box, a vector can move while
            /// pointers into it stay valid.
            owner: Vec<O>,
            /// Asked for only once, since safe code may give another slice each time.
            region: Region,
            elements: PhantomData<T>,
        }

        impl<O: $access<[T]>, T: Element> $name<O, T> {
            /// Wraps `owner` so that an async call can take it, without copying its elements.
            pub fn new(owner: O) -> Self {
                let mut owner = vec![owner];
                let locate: fn(&mut O) -> Region = $locate;
                Self { region: locate(&mut owner[0]), owner, elements: PhantomData }
            }

            /// Unwraps the value that was passed to `new`.
            pub fn into_inner(mut self) -> O {
                self.owner.swap_remove(0)
            }
        }

        impl<O, T> fmt::Debug for $name<O, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

foreign_owner! {
    /// A wrapper that makes any `AsMut<[T]>` a [`Buffer`] for async calls, such as an array, a `BytesMut` or a
    /// memory-mapped file.
    ForeignBuffer, AsMut, |owner| Region::of_mut::<T>(owner.as_mut())
}

foreign_owner! {
    /// A wrapper that makes any `AsRef<[T]>` a read-only [`Input`] for async calls, such as a `Bytes` or a `String`.
    ForeignInput, AsRef, |owner| Region::of::<T>((*owner).as_ref())
}

impl<O: AsMut<[T]>, T: Element> sealed::Stable for ForeignBuffer<O, T> {
    fn region(&mut self) -> Region {
        self.region
    }
}

impl<O: AsMut<[T]> + Send + 'static, T: Element> Buffer for ForeignBuffer<O, T> {
    type Element = T;
}

impl<O: AsRef<[T]>, T: Element> sealed::Readable for ForeignInput<O, T> {
    fn input_region(&mut self) -> Region {
        self.region
    }
}

impl<O: AsRef<[T]> + Send + 'static, T: Element> Input for ForeignInput<O, T> {
    type Value = T;
}
