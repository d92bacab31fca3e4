//! NCCL's functions, for non-blocking communicators.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::thread::ThreadId;

use half::{bf16, f16};
use parking_lot::Mutex;

use crate::cuda::{Code, current, functions};
use crate::memory::Span;
use crate::wire::Wire;
use crate::{broken, counters, require, streams};

const INVALID_USAGE: i32 = 5;
const IN_PROGRESS: i32 = 7;
const SIZES: [usize; 10] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2];

struct Comm {
    gpu: usize,
    size: usize,
    wire: Arc<Wire>,
    has_joined: bool,
    /// A call that has not reached its stream. It does so when the state is asked for a second time.
    launch: Option<(bool, Box<dyn FnOnce() + Send>)>,
}

#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

#[repr(C)]
pub(crate) struct Id([u8; 128]);

/// A send or a receive: the communicator, the stream, the peer, the memory, and whether it is written.
type Message = (usize, usize, usize, Span, bool);

static COMMS: Mutex<BTreeMap<usize, Comm>> = Mutex::new(BTreeMap::new());
static THREADS: Mutex<BTreeMap<usize, ThreadId>> = Mutex::new(BTreeMap::new());
/// For each GPU, what ends with the last kernel that was launched on it.
static LAST_KERNELS: Mutex<BTreeMap<usize, Receiver<()>>> = Mutex::new(BTreeMap::new());
static BUSY_GPUS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
static HANDLES: AtomicUsize = AtomicUsize::new(1);

thread_local! {
    static GROUP: RefCell<Option<Vec<Message>>> = const { RefCell::new(None) };
}

fn with_comm<R>(handle: usize, act: impl FnOnce(&mut Comm) -> R) -> R {
    let mut comms = COMMS.lock();
    let comm = comms.get_mut(&handle).unwrap_or_else(|| broken("a communicator does not exist"));
    let thread = std::thread::current().id();
    require(
        *THREADS.lock().entry(comm.gpu).or_insert(thread) == thread,
        "two threads use one GPU's communicators",
    );
    require(current() == comm.gpu, "a communicator is used in another GPU's context");
    act(comm)
}

fn launch(
    comm: usize,
    stream: usize,
    uses: Vec<(Span, bool)>,
    kernel: impl FnOnce(&Wire, usize) -> Option<()> + Send + 'static,
) -> i32 {
    with_comm(comm, |comm| {
        require(
            comm.has_joined && comm.launch.is_none(),
            "a call is made while another is in progress",
        );
        let (gpu, size, wire) = (comm.gpu, comm.size, comm.wire.clone());
        let enqueue = move || {
            // A GPU may have room for only one at a time, so ranks that start them in different orders hang.
            let (is_running, end) = channel();
            let keeps_order = crate::setting("NCCL_LAUNCH_ORDER_IMPLICIT", 0) == 1;
            let earlier = LAST_KERNELS.lock().insert(gpu, end).filter(|_| keeps_order);
            counters::count(gpu, |it| it.nccl_kernels += 1);
            streams::enqueue(gpu, stream, &uses, move || {
                let is_next =
                    || earlier.iter().all(|it| it.try_recv() == Err(TryRecvError::Disconnected));
                if wire
                    .until(|| (is_next() && BUSY_GPUS.lock().insert(gpu)).then_some(()))
                    .is_some()
                {
                    kernel(&wire, size);
                    BUSY_GPUS.lock().remove(&gpu);
                }
                drop(is_running);
            })
        };
        comm.launch = Some((false, Box::new(enqueue)));
    });
    IN_PROGRESS
}

fn span(address: usize, count: usize, element: i32) -> Span {
    Span::of(address, count * SIZES[element as usize], Some(current()))
}

/// Every rank gets all ranks' inputs, and makes its output of them, if it has one.
fn collective(
    comm: usize,
    stream: usize,
    [input, output]: [Span; 2],
    finish: impl FnOnce(Vec<Vec<u8>>, usize) -> Option<Vec<u8>> + Send + 'static,
) -> i32 {
    require(input.len > 0, "an empty call synchronizes nothing");
    launch(comm, stream, vec![(input, false), (output, true)], move |wire, size| {
        let sends = Vec::from_iter((0..size).map(|peer| (peer, input.read())));
        let all = wire.exchange(&sends, &Vec::from_iter(0..size))?;
        require(all.iter().all(|bytes| bytes.len() == input.len), "two ranks disagree on a length");
        output.write(&finish(all, wire.rank)?);
        Some(())
    })
}

/// In an order of its own and in the elements' own type. Minima and maxima drop NaN.
fn reduce(all: &[Vec<u8>], element: i32, op: i32) -> Vec<u8> {
    macro_rules! fold {
        ($type:ty, $add:expr, $multiply:expr, $share:expr) => {{
            let value = |bytes: &[u8], start: usize| {
                <$type>::from_ne_bytes(*bytes[start..].first_chunk().unwrap())
            };
            let combine: fn($type, $type) -> $type =
                [$add, $multiply, <$type>::max, <$type>::min, $add][op as usize];
            let share = |value: $type| if op == 4 { $share(value, all.len()) } else { value };
            let column = |start| {
                all.iter().rev().map(|bytes| share(value(bytes, start))).reduce(combine).unwrap()
            };
            (0..all[0].len())
                .step_by(size_of::<$type>())
                .flat_map(|start| column(start).to_ne_bytes())
                .collect()
        }};
        (float $type:ty, $from:expr) => {
            fold!($type, std::ops::Add::add, std::ops::Mul::mul, |value: $type, ranks: usize| value
                * $from(1.0 / ranks as f64))
        };
        (whole $type:ty) => {
            fold!(
                $type,
                <$type>::wrapping_add,
                <$type>::wrapping_mul,
                |value: $type, ranks: usize| value / ranks as $type
            )
        };
    }
    match element {
        0 => fold!(whole i8),
        1 => fold!(whole u8),
        2 => fold!(whole i32),
        3 => fold!(whole u32),
        4 => fold!(whole i64),
        5 => fold!(whole u64),
        6 => fold!(float f16, f16::from_f64),
        7 => fold!(float f32, |x: f64| x as f32),
        8 => fold!(float f64, f64::from),
        _ => fold!(float bf16, bf16::from_f64),
    }
}

fn add_to_group(message: Message) {
    GROUP.with_borrow_mut(|group| {
        group.as_mut().unwrap_or_else(|| broken("a message is outside a group")).push(message)
    });
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_: i32) -> *const c_char {
    c"invalid usage".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: usize) -> *const c_char {
    c"Duplicate GPU detected".as_ptr()
}

functions! {
    fn ncclGetVersion(version: &mut i32) { *version = 23_000 }
    fn ncclGetUniqueId(id: &mut Id) {
        let name = format!("{}-{}", std::process::id(), HANDLES.fetch_add(1, Ordering::Relaxed));
        id.0[..name.len()].copy_from_slice(name.as_bytes());
    }
    fn ncclCommInitRankConfig(handle: &mut usize, size: i32, id: Id, rank: i32, config: &Config) {
        require(config.magic == 0xcafe_beef && config.size >= 24 && config.version >= 21_400, "a config is malformed");
        require(config.blocking == 0, "a blocking communicator cannot be aborted safely");
        // Setting up loads kernels and allocates, and so waits for the GPU.
        streams::synchronize(Some(current()));
        let name = CStr::from_bytes_until_nul(&id.0).unwrap().to_str().unwrap();
        let folder = PathBuf::from(std::env::var_os("STANDIN_FOLDER").unwrap()).join(name);
        std::fs::create_dir_all(&folder).unwrap();
        let wire = Arc::new(Wire { folder, rank: rank as usize, is_aborted: false.into(), counts: Mutex::default() });
        let host = std::env::var("NCCL_HOSTID").unwrap_or_default();
        wire.put(&format!("gpu-{rank}"), format!("{host}:{}", current()).as_bytes());
        *handle = HANDLES.fetch_add(1, Ordering::Relaxed);
        COMMS.lock().insert(*handle, Comm { gpu: current(), size: size as usize, wire, has_joined: false, launch: None });
        IN_PROGRESS
    }
    fn ncclCommGetAsyncError(comm: usize, state: &mut i32) {
        *state = with_comm(comm, |comm| {
            if !comm.has_joined {
                let gpus = (0..comm.size).map(|rank| std::fs::read(comm.wire.folder.join(format!("gpu-{rank}"))).ok());
                let Some(gpus) = gpus.collect::<Option<BTreeSet<_>>>() else { return IN_PROGRESS };
                comm.has_joined = gpus.len() == comm.size;
                return if comm.has_joined { 0 } else { INVALID_USAGE };
            }
            match comm.launch.take() {
                Some((false, enqueue)) => comm.launch = Some((true, enqueue)),
                Some((true, enqueue)) => enqueue(),
                None => {}
            }
            if comm.launch.is_some() { IN_PROGRESS } else { 0 }
        });
    }
    fn ncclCommFinalize(comm: usize) { with_comm(comm, |comm| require(comm.launch.is_none(), "a busy communicator is closed")) }
    fn ncclCommDestroy(comm: usize) { ncclCommAbort(comm) }
    fn ncclCommAbort(comm: usize) {
        let comm = COMMS.lock().remove(&comm).unwrap_or_else(|| broken("a communicator is ended twice"));
        require(current() == comm.gpu, "a communicator is ended in another GPU's context");
        comm.wire.is_aborted.store(true, Ordering::Relaxed);
        streams::synchronize(Some(comm.gpu));
    }

    fn ncclAllReduce(from: usize, to: usize, count: usize, element: i32, op: i32, comm: usize, stream: usize) {
        collective(comm, stream, [from, to].map(|at| span(at, count, element)), move |all, _| Some(reduce(&all, element, op)))
    }
    fn ncclReduce(from: usize, to: usize, count: usize, element: i32, op: i32, root: i32, comm: usize, stream: usize) {
        let finish = move |all: Vec<_>, rank| (rank == root as usize).then(|| reduce(&all, element, op));
        collective(comm, stream, [from, to].map(|at| span(at, count, element)), finish)
    }
    fn ncclReduceScatter(from: usize, to: usize, count: usize, element: i32, op: i32, comm: usize, stream: usize) {
        let (size, part) = (with_comm(comm, |comm| comm.size), span(to, count, element));
        let finish = move |all: Vec<_>, rank| reduce(&all, element, op).chunks(part.len).nth(rank).map(<[u8]>::to_vec);
        collective(comm, stream, [span(from, size * count, element), part], finish)
    }
    fn ncclBroadcast(from: usize, to: usize, count: usize, element: i32, root: i32, comm: usize, stream: usize) {
        collective(comm, stream, [from, to].map(|at| span(at, count, element)), move |all, _| all.into_iter().nth(root as usize))
    }
    fn ncclAllGather(from: usize, to: usize, count: usize, element: i32, comm: usize, stream: usize) {
        let size = with_comm(comm, |comm| comm.size);
        collective(comm, stream, [span(from, count, element), span(to, size * count, element)], |all, _| Some(all.concat()))
    }

    fn ncclGroupStart() { GROUP.set(Some(Vec::new())) }
    fn ncclSend(from: usize, count: usize, element: i32, peer: i32, comm: usize, stream: usize) {
        add_to_group((comm, stream, peer as usize, span(from, count, element), false));
    }
    fn ncclRecv(to: usize, count: usize, element: i32, peer: i32, comm: usize, stream: usize) {
        add_to_group((comm, stream, peer as usize, span(to, count, element), true));
    }
    fn ncclGroupEnd() {
        let messages = GROUP.take().unwrap();
        let uses = messages.iter().map(|&(.., span, is_write)| (span, is_write)).collect();
        launch(messages[0].0, messages[0].1, uses, move |wire, _| {
            let (receives, sends): (Vec<Message>, _) = messages.into_iter().partition(|message| message.4);
            let sends = Vec::from_iter(sends.iter().map(|&(_, _, peer, span, _)| (peer, span.read())));
            let received = wire.exchange(&sends, &Vec::from_iter(receives.iter().map(|message| message.2)))?;
            receives.iter().zip(received).for_each(|(message, bytes)| message.3.write(&bytes));
            Some(())
        })
    }
}
