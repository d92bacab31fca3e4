//! Runs a kernel with a fiber for each thread. Blocks, warps and lanes take turns in a changing order.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use parking_lot::Mutex;

use crate::memory::{self, Span};
use crate::{broken, require};

const WARP: usize = 32;
const STACK_BYTES: usize = 64 << 10;

pub struct Kernel {
    pub(crate) name: String,
    /// Of its parameters, as the PTX has them.
    pub(crate) sizes: Vec<usize>,
    /// As `letter_of` in runtime.h gives them.
    pub(crate) letters: &'static [u8],
    pub(crate) most_threads: u32,
    pub(crate) run: extern "C" fn(*const u64),
    pub(crate) begin_block: extern "C" fn(*mut Launch),
}

/// As in runtime.h.
#[repr(C)]
pub(crate) struct Array {
    start: usize,
    limit: usize,
    read_end: usize,
    written_end: usize,
    is_const: bool,
}

/// As in runtime.h.
#[repr(C)]
pub(crate) struct Launch {
    thread: Cell<u32>,
    block: u32,
    blocks: u32,
    barriers: Cell<u32>,
    arrays: *mut Array,
    array_count: usize,
    wait: extern "C" fn(bool),
    fail: extern "C" fn(*const c_char),
}

/// Where a thread has stopped.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Shuffle,
    Barrier,
    End,
}

type Fiber = Coroutine<(), Stop, (), DefaultStack>;

thread_local! {
    static YIELDER: Cell<*const Yielder<(), Stop>> = const { Cell::new(std::ptr::null()) };
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
    static RUNNING: Cell<&'static str> = const { Cell::new("") };
}

extern "C" fn wait(is_for_block: bool) {
    let yielder = YIELDER.get();
    // SAFETY: it is that of the running fiber, on whose stack it lives.
    unsafe { &*yielder }.suspend(if is_for_block { Stop::Barrier } else { Stop::Shuffle });
    YIELDER.set(yielder);
}

extern "C" fn fail(contract: *const c_char) {
    // SAFETY: runtime.cc gives only literals.
    let contract = unsafe { CStr::from_ptr(contract) }.to_string_lossy();
    // A fiber's stack is too small to print on.
    let text = format!("{contract}, in {}", RUNNING.get());
    let _ = std::thread::spawn(move || broken(&text)).join();
}

/// All numbers below `count`, in an order that follows from `seed`.
fn order(count: usize, seed: &mut u64) -> impl Iterator<Item = usize> + use<> {
    *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    let (first, is_reversed) = ((*seed >> 33) as usize, *seed >> 63 == 1);
    (0..count).map(move |turn| (first + if is_reversed { count - turn } else { turn }) % count)
}

impl Kernel {
    /// Turns the device addresses among `slots` into the host's, and gives their arrays.
    pub(crate) fn arrays(&self, gpu: usize, slots: &mut [u64]) -> Vec<Array> {
        let mut arrays = Vec::new();
        for (slot, letter) in slots
            .iter_mut()
            .zip(self.letters)
            .filter(|(slot, it)| **slot != 0 && b"rw".contains(it))
        {
            let Span { start, len } = memory::rest_of(*slot as usize, gpu);
            arrays.push(Array {
                start,
                limit: start + len,
                read_end: 0,
                written_end: 0,
                is_const: *letter == b'r',
            });
            *slot = start as u64;
        }
        arrays.sort_by_key(|array| (std::cmp::Reverse(array.start), array.is_const));
        arrays
    }

    /// It gives the memory that it has used, and whether it wrote there.
    pub(crate) fn run(
        &'static self,
        blocks: u32,
        threads: u32,
        slots: &[u64],
        mut arrays: Vec<Array>,
    ) -> Vec<(Span, bool)> {
        // Shared memory is static in the kernels' library, so launches take turns.
        static SEED: Mutex<u64> = Mutex::new(0);
        let mut seed = SEED.lock();
        RUNNING.set(&self.name);
        for block in order(blocks as usize, &mut seed) {
            let (thread, barriers, array_count) = (Cell::new(0), Cell::new(0), arrays.len());
            let launch = Launch {
                thread,
                block: block as u32,
                blocks,
                barriers,
                arrays: arrays.as_mut_ptr(),
                array_count,
                wait,
                fail,
            };
            (self.begin_block)(std::ptr::from_ref(&launch).cast_mut());
            self.run_block(&launch, threads as usize, slots.as_ptr(), &mut seed);
        }
        let uses = arrays
            .iter()
            .flat_map(|it| [(it.start, it.read_end, false), (it.start, it.written_end, true)]);
        uses.filter(|&(_, end, _)| end > 0)
            .map(|(start, end, is_write)| (Span { start, len: end - start }, is_write))
            .collect()
    }

    fn run_block(&self, launch: &Launch, threads: usize, slots: *const u64, seed: &mut u64) {
        let (run, mut stacks) = (self.run, STACKS.take());
        let fiber = |_| {
            let stack = stacks.pop().unwrap_or_else(|| DefaultStack::new(STACK_BYTES).unwrap());
            Fiber::with_stack(stack, move |yielder, ()| {
                YIELDER.set(yielder);
                run(slots);
            })
        };
        let mut fibers = Vec::from_iter((0..threads).map(fiber));
        let mut resume = |thread: usize| {
            launch.thread.set(thread as u32);
            if let CoroutineResult::Yield(stop) = fibers[thread].resume(()) {
                stop
            } else {
                Stop::End
            }
        };
        let together = |one: Stop, other: Stop| {
            require(one == other, "some threads skip a barrier or a shuffle");
            one
        };
        loop {
            let warps = order(threads / WARP, seed).map(|warp| {
                loop {
                    let stop =
                        order(WARP, seed).map(|lane| resume(warp * WARP + lane)).reduce(together);
                    if let Some(stop @ (Stop::Barrier | Stop::End)) = stop {
                        break stop;
                    }
                }
            });
            if warps.reduce(together) == Some(Stop::End) {
                break;
            }
            launch.barriers.set(launch.barriers.get() + 1);
        }
        stacks.extend(fibers.into_iter().map(Fiber::into_stack));
        STACKS.set(stacks);
    }
}
