//! Borrowed parts of a tensor, which is what kernels take.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use super::misfit;
use crate::Result;
use crate::element::{DType, Element};

/// Some rows and columns of a [`Tensor`](super::Tensor), or a slice of the host's.
#[derive(Clone, Copy)]
pub struct View<'a> {
    start: *mut u8,
    /// CUDA's number for its device.
    gpu: Option<usize>,
    dtype: DType,
    shape: [usize; 2],
    /// The values from one row's start to the next.
    stride: usize,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a view stands for a borrowed slice of plain numbers.
unsafe impl Send for View<'_> {}
// SAFETY: a shared view only reads.
unsafe impl Sync for View<'_> {}

/// A factor of a matrix product.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub(super) view: View<'a>,
    pub(super) is_transposed: bool,
}

impl Operand<'_> {
    /// Its rows and columns as a factor.
    pub fn shape(&self) -> [usize; 2] {
        let [rows, columns] = self.view.shape;
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }
}

impl<'a> From<View<'a>> for Operand<'a> {
    fn from(view: View<'a>) -> Self {
        Self { view, is_transposed: false }
    }
}

impl<'a> View<'a> {
    /// # Safety
    /// The values must be there for `'a`, and nothing may change them meanwhile.
    pub(super) unsafe fn new(
        start: *mut u8,
        gpu: Option<usize>,
        dtype: DType,
        shape: [usize; 2],
    ) -> Self {
        Self { start, gpu, dtype, shape, stride: shape[1], borrow: PhantomData }
    }

    /// Its element type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// Its rows and columns.
    pub fn shape(self) -> [usize; 2] {
        self.shape
    }

    /// The number of its values.
    pub fn len(self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Whether it is in a GPU's memory.
    pub fn is_on_gpu(self) -> bool {
        self.gpu.is_some()
    }

    pub(super) fn stride(self) -> usize {
        self.stride
    }

    pub(super) fn is_contiguous(self) -> bool {
        self.stride == self.shape[1] || self.shape[0] <= 1
    }

    /// Those of `rows` that it has.
    pub fn rows(self, rows: Range<usize>) -> Self {
        self.part(0, rows, self.stride)
    }

    /// Those of `columns` that it has.
    pub fn columns(self, columns: Range<usize>) -> Self {
        self.part(1, columns, 1)
    }

    fn part(mut self, axis: usize, range: Range<usize>, step: usize) -> Self {
        let end = range.end.min(self.shape[axis]);
        let start = range.start.min(end);
        self.start = self.start.wrapping_add(start * step * self.dtype.size());
        self.shape[axis] = end - start;
        self
    }

    /// Its transpose, as a factor.
    pub fn t(self) -> Operand<'a> {
        Operand { view: self, is_transposed: true }
    }

    /// Contiguous values in another shape of the same size.
    pub fn reshape(self, shape: [usize; 2]) -> Result<Self> {
        let view = self.prefix_as(self.dtype, shape)?;
        if view.len() == self.len() { Ok(view) } else { Err(self.is_not(self.dtype, shape)) }
    }

    /// Contiguous values as one row.
    pub fn flat(self) -> Result<Self> {
        self.reshape([1, self.len()])
    }

    /// The first of its contiguous bytes, read as a matrix of a type that is no wider.
    pub fn prefix_as(self, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len));
        let fits = bytes.is_some_and(|bytes| bytes <= self.len() * self.dtype.size());
        match fits && self.is_contiguous() && dtype.size() <= self.dtype.size() {
            true => Ok(Self { dtype, shape, stride: shape[1], ..self }),
            false => Err(self.is_not(dtype, shape)),
        }
    }

    /// Itself, if it has this type and shape.
    pub(super) fn having(self, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        if (self.dtype, self.shape) == (dtype, shape) {
            Ok(self)
        } else {
            Err(self.is_not(dtype, shape))
        }
    }

    fn is_not(self, dtype: DType, shape: [usize; 2]) -> crate::Error {
        misfit(format!("{self:?} cannot serve as {shape:?} of {dtype}"))
    }

    /// Its address on the GPU of this number.
    #[cfg(feature = "cuda")]
    pub(super) fn address(self, gpu: Option<usize>) -> Result<*mut u8> {
        (self.gpu == gpu)
            .then_some(self.start)
            .ok_or_else(|| misfit(format!("{self:?} is elsewhere")))
    }

    /// The bytes from its first value to its last on the host, with what lies between its rows.
    fn span(self) -> Result<*mut [u8]> {
        let len =
            if self.is_empty() { 0 } else { (self.shape[0] - 1) * self.stride + self.shape[1] };
        match self.gpu {
            None => Ok(std::ptr::slice_from_raw_parts_mut(self.start, len * self.dtype.size())),
            Some(_) => Err(misfit(format!("{self:?} is not on the host"))),
        }
    }

    pub(super) fn bytes(self) -> Result<&'a [u8]> {
        // SAFETY: they lie within what the view was cut from, which is borrowed for `'a`.
        self.span().map(|span| unsafe { &*span })
    }

    /// Its values on the host, from the first to the last, with what lies between its rows.
    pub fn host<T: Element + Pod>(self) -> Result<&'a [T]> {
        let bytes = self.having(T::DTYPE, self.shape)?.bytes()?;
        bytemuck::try_cast_slice(bytes).map_err(misfit)
    }

    /// Its one `f64` on the host, which may be aligned only as an `f32` is.
    pub fn to_f64(self) -> Result<f64> {
        Ok(bytemuck::pod_read_unaligned(self.having(DType::F64, [1, 1])?.bytes()?))
    }
}

/// One row.
impl<'a, T: Element + Pod> From<&'a [T]> for View<'a> {
    fn from(values: &'a [T]) -> Self {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::new(values.as_ptr().cast_mut().cast(), None, T::DTYPE, [1, values.len()]) }
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.gpu.map_or("the host".to_owned(), |gpu| format!("GPU {gpu}"));
        write!(f, "{:?} of {} on {place}", self.shape, self.dtype)
    }
}

/// A [`View`] whose values may be changed.
pub struct ViewMut<'a>(View<'a>);

impl<'a> ViewMut<'a> {
    /// # Safety
    /// The values must be writable, and borrowed exclusively for `'a`.
    pub(super) unsafe fn new(view: View<'a>) -> Self {
        Self(view)
    }

    /// One row over the host's bytes. Their alignment is checked when they are used.
    pub(super) fn of_bytes(bytes: &'a mut [u8], dtype: DType) -> Self {
        let shape = [1, bytes.len() / dtype.size()];
        // SAFETY: the bytes are borrowed exclusively for `'a`, and the shape lies within them.
        Self(unsafe { View::new(bytes.as_mut_ptr(), None, dtype, shape) })
    }

    /// Its values, to be read.
    pub fn view(&self) -> View<'_> {
        self.0
    }

    /// Lends it for a while.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }

    /// Those of `rows` that it has.
    pub fn rows(self, rows: Range<usize>) -> Self {
        Self(self.0.rows(rows))
    }

    /// Those of `columns` that it has.
    pub fn columns(self, columns: Range<usize>) -> Self {
        Self(self.0.columns(columns))
    }

    /// Contiguous values in another shape of the same size.
    pub fn reshape(self, shape: [usize; 2]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }

    /// The first of its contiguous bytes, as a matrix of a type that is no wider.
    pub fn prefix_as(self, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        self.0.prefix_as(dtype, shape).map(Self)
    }

    pub(super) fn bytes(self) -> Result<&'a mut [u8]> {
        // SAFETY: they lie within what the view was cut from. Cutting gives up the whole, so no other
        // view reaches what lies between the rows.
        self.0.span().map(|span| unsafe { &mut *span })
    }

    /// Its values on the host, from the first to the last, with what lies between its rows.
    pub fn host<T: Element + Pod>(self) -> Result<&'a mut [T]> {
        self.0.having(T::DTYPE, self.0.shape)?;
        bytemuck::try_cast_slice_mut(self.bytes()?).map_err(misfit)
    }
}

/// One row.
impl<'a, T: Element + Pod> From<&'a mut [T]> for ViewMut<'a> {
    fn from(values: &'a mut [T]) -> Self {
        // SAFETY: the slice is borrowed exclusively for `'a`, and any bits are values of it.
        Self(unsafe { View::new(values.as_mut_ptr().cast(), None, T::DTYPE, [1, values.len()]) })
    }
}
