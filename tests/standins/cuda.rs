//! The driver's functions.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use crate::kernels::Kernel;
use crate::memory::{self, POISON, Span};
use crate::module::{Module, number_after};
use crate::{broken, counters, require, setting, streams};

const OUT_OF_MEMORY: i32 = 2;
const NO_DEVICE: i32 = 100;
const NO_BINARY_FOR_GPU: i32 = 209;
const UNSUPPORTED_PTX_VERSION: i32 = 222;
const NOT_FOUND: i32 = 500;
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
    setting("STANDIN_GPUS", 8) as i32
}

fn capability() -> i32 {
    setting("STANDIN_CAPABILITY", 80) as i32
}

fn driver_version() -> i32 {
    setting("STANDIN_DRIVER", 13_000) as i32
}

fn text(start: &c_char) -> &str {
    // SAFETY: the caller gives a C string, as CUDA demands.
    unsafe { CStr::from_ptr(start) }.to_str().unwrap()
}

macro_rules! functions {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: $type),*) -> i32 {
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
        let text: &CStr = match code {
            OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
            NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
            NO_BINARY_FOR_GPU => c"CUDA_ERROR_NO_BINARY_FOR_GPU",
            UNSUPPORTED_PTX_VERSION => c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
            _ => c"CUDA_ERROR_NOT_FOUND",
        };
        *name = text.as_ptr();
    }
    fn cuDriverGetVersion(version: &mut i32) { *version = driver_version() }
    fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, _: i32) {
        *value = match attribute {
            // With one multiprocessor, grids are small enough that kernels have to loop.
            16 => 1,
            75 => capability() / 10,
            76 => capability() % 10,
            _ => broken("an attribute is not known"),
        };
    }
    fn cuDeviceGetCount(gpus: &mut i32) { *gpus = count() }
    fn cuDeviceGet(device: &mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetName(name: &mut [u8; 9], _: i32, _: i32) { *name = *b"stand-in\0" }
    fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32) { *uuid = [device as u8; 16] }
    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) { *context = device as usize + 1 }
    fn cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|all| all.push(context)) }
    fn cuCtxPopCurrent_v2(context: &mut usize) { *context = CONTEXTS.with_borrow_mut(Vec::pop).unwrap() }

    fn cuMemAlloc_v2(address: &mut usize, size: usize) { allocate(Some(current()), size, address) }
    fn cuMemHostAlloc(address: &mut usize, size: usize, flags: u32) {
        require(flags & WRITE_COMBINED == 0, "pinned memory that the host reads is write-combined");
        allocate(None, size, address)
    }
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) { (*free, *total) = (memory::free_bytes(current()), memory::capacity()) }
    fn cuMemFree_v2(address: usize) { memory::free(address) }
    fn cuMemFreeHost(address: usize) { memory::free(address) }

    fn cuStreamCreateWithPriority(stream: &mut usize, flags: u32, _: i32) {
        require(flags == 1, "a stream would wait for the default stream");
        *stream = streams::new_stream(current());
    }
    fn cuStreamDestroy_v2(stream: usize) { streams::drop_stream(stream) }
    fn cuStreamSynchronize(stream: usize) { streams::wait_for(stream) }
    fn cuStreamWaitEvent(stream: usize, event: usize, _: u32) { streams::hold(current(), stream, event) }
    fn cuEventCreate(event: &mut usize, _: u32) { *event = streams::new_event() }
    fn cuEventRecord(event: usize, stream: usize) { streams::record(event, stream) }
    fn cuEventQuery(event: usize) { if streams::is_done(event) { 0 } else { NOT_READY } }
    fn cuEventDestroy_v2(event: usize) { streams::drop_event(event) }

    fn cuModuleLoadData(module: &mut usize, ptx: &c_char) {
        // PTX 8.0 came with CUDA 12.0, and 9.0 with 13.0.
        let newest = (driver_version() / 1000 - 4) * 10 + driver_version() % 1000 / 10;
        if number_after(text(ptx), ".version ") > newest {
            return UNSUPPORTED_PTX_VERSION;
        }
        if number_after(text(ptx), ".target sm_") > capability() {
            return NO_BINARY_FOR_GPU;
        }
        streams::synchronize(Some(current()));
        *module = Box::into_raw(Box::new(Module::load(text(ptx)))) as usize;
    }
    fn cuModuleGetFunction(function: &mut Option<&'static Kernel>, module: &'static Module, name: &c_char) {
        *function = module.kernel(text(name));
        if function.is_some() { 0 } else { NOT_FOUND }
    }
    fn cuLaunchKernel(
        kernel: &'static Kernel, blocks: u32, grid_y: u32, grid_z: u32, threads: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: usize, parameters: usize, extra: usize
    ) {
        require([grid_y, grid_z, block_y, block_z] == [1; 4] && shared_bytes == 0 && extra == 0, "a launch is not supported");
        require((1..1 << 31).contains(&blocks), "a grid is empty or too large");
        require(threads.is_multiple_of(32) && (1..=kernel.most_threads).contains(&threads), "a block has a wrong size");
        let read = |(place, &size): (usize, &usize)| {
            let mut bytes = [0; 8];
            // SAFETY: the caller gives a pointer to each of the kernel's parameters, as CUDA demands.
            unsafe { (*(parameters as *const *const u8).add(place)).copy_to(bytes.as_mut_ptr(), size) };
            u64::from_ne_bytes(bytes)
        };
        let mut slots = Vec::from_iter(kernel.sizes.iter().enumerate().map(read));
        let arrays = kernel.arrays(current(), &mut slots);
        streams::enqueue_kernel(current(), stream, &[], move || kernel.run(blocks, threads, &slots, arrays));
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (from, to) = (Span::of(from, len, None), Span::of(to, len, Some(current())));
        counters::count(current(), |it| it.uploaded += len);
        // A copy that is still to write the source changes it with a right to.
        let queued = (!streams::is_being_written(from)).then(|| from.read());
        streams::enqueue(current(), stream, &[(from, false), (to, true)], move || {
            let values = from.read();
            require(queued.is_none_or(|it| it == values), "the host changed a buffer before its event");
            to.write(&values);
        });
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (from, to) = (Span::of(from, len, Some(current())), Span::of(to, len, None));
        counters::count(current(), |it| it.downloaded += len);
        // An earlier copy may still need what is there.
        let poison = (!streams::is_in_use(to)).then(|| vec![POISON; len]);
        poison.iter().for_each(|poison| to.write(poison));
        streams::enqueue(current(), stream, &[(from, false), (to, true)], move || {
            require(poison.is_none_or(|it| it == to.read()), "the host changed a buffer before its event");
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
