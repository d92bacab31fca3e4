//! A matrix that owns its memory, on the host or on a GPU.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::{View, ViewMut, misfit};
use crate::buffer::sealed::Stable;
use crate::buffer::{Buffer, OwnedSlice, Region};
use crate::device::{Device, DeviceBuffer, PinnedBuffer, Residence, TransferDirection};
use crate::element::{DType, Element};
use crate::pending::Pending;
use crate::{Error, Result, error};

/// A shape and an element type over a range of one device's memory. Rows lie end to end.
pub struct Tensor {
    memory: Memory,
    dtype: DType,
    shape: [usize; 2],
}

/// Words of four bytes, so that a vector of `f32` becomes a tensor with no copy.
enum Memory {
    Host(Vec<f32>),
    /// The host's, which other ranks read in place.
    Shared(OwnedSlice<f32>),
    Gpu(DeviceBuffer<f32>),
}

/// The words of four bytes that `len` values take.
pub fn words(dtype: DType, len: usize) -> usize {
    len.saturating_mul(dtype.size()).div_ceil(size_of::<f32>())
}

fn words_of(dtype: DType, [rows, columns]: [usize; 2]) -> usize {
    words(dtype, rows.saturating_mul(columns))
}

/// Adds the remedy to an error that says that the device has no memory left.
pub(super) fn with_advice(cause: Error) -> Error {
    match cause {
        Error::System { action, reason, .. } if reason.contains("OUT_OF_MEMORY") => {
            let advice = "lower train.micro_batch or train.seq_len, raise zero.stage or \
                          tensor_parallel.memory_optimization_level, or end other programs on this GPU";
            error::system(action, format!("{reason}; {advice}"))
        }
        other => other,
    }
}

impl Tensor {
    /// Zeros on a GPU, or with none on the host.
    pub fn zeros(gpu: Option<&Device>, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        let len = words_of(dtype, shape);
        let too_many =
            |()| error::system(format!("allocate {len} values"), "there is not enough memory");
        let memory = match gpu {
            Some(gpu) => Memory::Gpu(gpu.zeros(len).map_err(with_advice)?),
            None => Memory::Host(bytemuck::allocation::try_zeroed_vec(len).map_err(too_many)?),
        };
        Ok(Self { memory, dtype, shape })
    }

    /// Memory of a GPU that holds whatever its last user left.
    pub fn empty_on(gpu: &Device, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        Ok(Self {
            memory: Memory::Gpu(gpu.empty(words_of(dtype, shape)).map_err(with_advice)?),
            dtype,
            shape,
        })
    }

    /// One row over a GPU's buffer. Kernels run on the device's own stream, so the buffer moves there.
    pub fn from_gpu(values: DeviceBuffer<f32>) -> Result<Self> {
        let shape = [1, values.len()];
        Ok(Self { memory: Memory::Gpu(values.handed_over()?), dtype: DType::F32, shape })
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The number of its values.
    pub fn len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its values in another shape of the same size.
    pub fn reshape(self, shape: [usize; 2]) -> Result<Self> {
        if shape[0].checked_mul(shape[1]) != Some(self.len()) {
            return Err(misfit(format!("{self:?} cannot serve as {shape:?}")));
        }
        Ok(Self { shape, ..self })
    }

    /// Its memory as values of another type and shape, which take as many words.
    pub fn reinterpret(self, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        if words_of(dtype, shape) != words_of(self.dtype, self.shape) {
            return Err(misfit(format!("{self:?} cannot serve as {shape:?} of {dtype}")));
        }
        Ok(Self { dtype, shape, ..self })
    }

    /// Its memory as one row of `f32`, which is how tiers keep values of any type.
    pub fn into_words(self) -> Self {
        Self { shape: [1, words_of(self.dtype, self.shape)], dtype: DType::F32, ..self }
    }

    /// Says that the kernels so far are all that its next call or copy has to wait for.
    pub fn mark_ready(&self) -> Result<()> {
        self.gpu_buffer().map_or(Ok(()), |words| words.place().mark_ready())
    }

    /// Queues a copy of a GPU's tensor from or to `pinned`. Either can be used again at once, and then
    /// waits for the copy. The result comes when that has ended.
    pub fn queue_copy(
        &mut self,
        direction: TransferDirection,
        pinned: &mut PinnedBuffer<f32>,
    ) -> Result<Pending<()>> {
        match &mut self.memory {
            Memory::Gpu(words) => words.queue_copy(direction, pinned),
            _ => Err(misfit("a tensor is not on a GPU")),
        }
    }

    /// All of it, to be read. On a GPU, later kernels wait for any call or copy that still has it.
    pub fn view(&self) -> View<'_> {
        let (start, gpu) = match &self.memory {
            Memory::Host(words) => (words.as_ptr().cast_mut(), None),
            Memory::Shared(words) => (words.as_ptr().cast_mut(), None),
            Memory::Gpu(words) => (words.as_ptr(), words.device().ordinal()),
        };
        // SAFETY: the memory has room for the shape, and is borrowed with `self`.
        unsafe { View::new(start.cast(), gpu, self.dtype, self.shape) }
    }

    /// All of it, to be changed.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let (start, gpu) = match &mut self.memory {
            Memory::Host(words) => (words.as_mut_ptr(), None),
            Memory::Shared(words) => (words.as_mut_ptr(), None),
            Memory::Gpu(words) => (words.as_ptr(), words.device().ordinal()),
        };
        // SAFETY: the memory has room for the shape, and is borrowed exclusively with `self`.
        unsafe { ViewMut::new(View::new(start.cast(), gpu, self.dtype, self.shape)) }
    }

    /// The values of an `f32` tensor on the host, with no copy unless they are in shared memory.
    pub fn into_vec(self) -> Result<Vec<f32>> {
        match self.memory {
            Memory::Host(values) if self.dtype == DType::F32 => Ok(values),
            Memory::Shared(values) if self.dtype == DType::F32 => Ok(values.into_vec()),
            _ => Err(misfit("a tensor is not f32 on the host")),
        }
    }

    /// Its words on a GPU, if that is where it is.
    pub fn gpu_buffer(&self) -> Option<&DeviceBuffer<f32>> {
        if let Memory::Gpu(words) = &self.memory { Some(words) } else { None }
    }

    /// Lends it to a collective or a copy, as elements of the type `T`.
    pub fn typed<T: Element + Pod>(self) -> Typed<T> {
        const { assert!(align_of::<T>() <= align_of::<f32>()) };
        Typed(self, PhantomData)
    }
}

impl Default for Tensor {
    fn default() -> Self {
        Vec::new().into()
    }
}

/// One row.
impl From<Vec<f32>> for Tensor {
    fn from(values: Vec<f32>) -> Self {
        Self { shape: [1, values.len()], memory: Memory::Host(values), dtype: DType::F32 }
    }
}

/// One row.
impl From<OwnedSlice<f32>> for Tensor {
    fn from(values: OwnedSlice<f32>) -> Self {
        Self { shape: [1, values.len()], memory: Memory::Shared(values), dtype: DType::F32 }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

/// A [`Tensor`] as a [`Buffer`].
pub struct Typed<T>(Tensor, PhantomData<T>);

impl<T> Typed<T> {
    /// The tensor again.
    pub fn tensor(self) -> Tensor {
        self.0
    }
}

impl<T: Element> Stable for Typed<T> {
    fn region(&mut self) -> Region {
        let bytes = self.0.len() * self.0.dtype.size() / size_of::<T>() * size_of::<T>();
        match &mut self.0.memory {
            Memory::Host(words) => words.region(),
            Memory::Shared(words) => words.region(),
            Memory::Gpu(words) => words.region(),
        }
        .part(0, bytes)
    }

    fn residence(&self) -> Option<Residence<'_>> {
        self.0.gpu_buffer()?.residence()
    }
}

impl<T: Element> Buffer for Typed<T> {
    type Element = T;
}
