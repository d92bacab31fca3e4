//! The driver's functions. `STANDIN_GPUS` says how many GPUs there are.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use crate::memory::{self, POISON, Span};
use crate::{broken, require, streams};

const OUT_OF_MEMORY: i32 = 2;
const NO_DEVICE: i32 = 100;
const NOT_READY: i32 = 600;
const WRITE_COMBINED: u32 = 4;

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// The GPU of this thread's context.
pub(crate) fn current() -> usize {
    CONTEXTS
        .with_borrow(|contexts| contexts.last().map(|context| context - 1))
        .unwrap_or_else(|| broken("the thread has no context"))
}

fn count() -> i32 {
    std::env::var("STANDIN_GPUS").map_or(8, |count| count.parse().unwrap())
}

macro_rules! functions {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> i32 {
            Code::code($body)
        }
    )*};
}
pub(crate) use functions;

/// A body that gives nothing has succeeded.
pub(crate) trait Code {
    fn code(self) -> i32;
}

impl Code for () {
    fn code(self) -> i32 {
        0
    }
}

impl Code for i32 {
    fn code(self) -> i32 {
        self
    }
}

fn allocate(gpu: Option<usize>, size: usize, address: &mut usize) -> i32 {
    // CUDA allows itself that.
    streams::synchronize(Some(current()));
    memory::allocate(gpu, size).map(|start| *address = start).map_or(OUT_OF_MEMORY, |()| 0)
}

functions! {
    fn cuInit(_: u32) { if count() == 0 { NO_DEVICE } else { 0 } }
    fn cuGetErrorName(code: i32, name: &mut *const c_char) {
        let text: &CStr = if code == NO_DEVICE { c"CUDA_ERROR_NO_DEVICE" } else { c"CUDA_ERROR_OUT_OF_MEMORY" };
        *name = text.as_ptr();
    }
    fn cuDeviceGetCount(gpus: &mut i32) { *gpus = count() }
    fn cuDeviceGet(device: &mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetName(name: &mut [u8; 9], _: i32, _: i32) { *name = *b"stand-in\0" }
    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) { *context = device as usize + 1 }
    fn cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|all| all.push(context)) }
    fn cuCtxPopCurrent_v2(context: &mut usize) { *context = CONTEXTS.with_borrow_mut(Vec::pop).unwrap() }

    fn cuMemAlloc_v2(address: &mut usize, size: usize) { allocate(Some(current()), size, address) }
    fn cuMemHostAlloc(address: &mut usize, size: usize, flags: u32) {
        require(flags & WRITE_COMBINED == 0, "pinned memory that the host reads is write-combined");
        allocate(None, size, address)
    }
    fn cuMemFree_v2(address: usize) { memory::free(address) }
    fn cuMemFreeHost(address: usize) { memory::free(address) }

    fn cuStreamCreate(stream: &mut usize, flags: u32) {
        require(flags == 1, "a stream would wait for the default stream");
        *stream = streams::new_stream(current());
    }
    fn cuStreamDestroy_v2(stream: usize) { streams::drop_stream(stream) }
    fn cuStreamWaitEvent(stream: usize, event: usize, _: u32) { streams::hold(current(), stream, event) }
    fn cuEventCreate(event: &mut usize, _: u32) { *event = streams::new_event() }
    fn cuEventRecord(event: usize, stream: usize) { streams::record(event, stream) }
    fn cuEventQuery(event: usize) { if streams::is_done(event) { 0 } else { NOT_READY } }
    fn cuEventDestroy_v2(event: usize) { streams::drop_event(event) }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (from, to) = (Span::of(from, len, None), Span::of(to, len, Some(current())));
        let queued = from.read();
        streams::enqueue(current(), stream, &[(from, false), (to, true)], move || {
            require(from.read() == queued, "the host changed a buffer before its event");
            to.write(&queued);
        });
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (from, to) = (Span::of(from, len, Some(current())), Span::of(to, len, None));
        let poison = vec![POISON; len];
        to.write(&poison);
        streams::enqueue(current(), stream, &[(from, false), (to, true)], move || {
            require(to.read() == poison, "the host changed a buffer before its event");
            to.write(&from.read());
        });
    }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let [from, to] = [from, to].map(|address| Span::of(address, len, Some(current())));
        streams::enqueue(current(), stream, &[(from, false), (to, true)], move || to.write(&from.read()));
    }
    fn cuMemsetD8Async(to: usize, value: u8, len: usize, stream: usize) {
        let to = Span::of(to, len, Some(current()));
        streams::enqueue(current(), stream, &[(to, true)], move || {
            // It stands for a user's slow kernel, which calls must wait for.
            std::thread::sleep(std::time::Duration::from_micros(300));
            to.write(&vec![value; len]);
        });
    }
}
