//! A tensor's memory, by its address. This is the module's only `unsafe`.

use std::marker::PhantomData;
use std::ptr::NonNull;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwise::Element;

/// An address and a number of elements.
pub(crate) type Span = (usize, usize);

/// Elements that Python has lent. Whoever passed the span keeps them allocated until the call has ended, and
/// passes no output that overlaps another span of the call. PyTorch's rules forbid any other use meanwhile.
pub(crate) struct Lent<T> {
    address: usize,
    len: usize,
    elements: PhantomData<T>,
}

impl<T: Element> Lent<T> {
    /// `T` must not be `bool`, the one element type that has invalid values.
    pub(crate) fn new((address, len): Span) -> PyResult<Self> {
        // An empty tensor may have any address.
        let address = if len == 0 { NonNull::<T>::dangling().as_ptr().addr() } else { address };
        match address != 0 && address.is_multiple_of(align_of::<T>()) {
            true => Ok(Self { address, len, elements: PhantomData }),
            false => Err(PyValueError::new_err("the tensor has no memory, or that is not aligned")),
        }
    }

    fn pointer(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

impl<T: Element> AsRef<[T]> for Lent<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: `new` has checked the address, and the lender vouches for the rest, as the type's comment says.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.len) }
    }
}

impl<T: Element> AsMut<[T]> for Lent<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and only outputs are asked for in this way.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.len) }
    }
}
