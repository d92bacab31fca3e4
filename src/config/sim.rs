//! The `[sim]` section, which only the simulator and the planner read.

use std::time::Duration;

use rankwise_engine::sim::{Fault, FaultKind};

use super::MAX_RANKS;
use super::reader::Reader;
use super::rules::{Bandwidth, Choice, Delay, Many, OrNone, Real, Seed, Size, Time, Whole};

const KINDS: Choice<FaultKind> = Choice(&[
    ("crash", FaultKind::Crash),
    ("pause", FaultKind::Pause),
    ("slow", FaultKind::Slow),
    ("partition", FaultKind::Partition),
    ("heal", FaultKind::Heal),
    ("drop-link", FaultKind::DropLink),
    ("restart", FaultKind::Restart),
    ("join", FaultKind::Join),
]);
const FLOPS: Real = Real(|x| (1e3..=1e21).contains(&x), "a number from 1e3 to 1e21");
const FACTOR: Real = Real(|x| (1.0..=1e6).contains(&x), "a number from 1 to 1e6");

/// The `[sim]` section: the cluster that is simulated, and what goes wrong in it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SimConfig {
    /// Decides the order of tasks, the jitter, and the faults that are drawn.
    pub seed: u64,
    /// Ranks fill the hosts in order, this many each.
    pub ranks_per_host: usize,
    /// The least time that a bit travels from one host to another.
    pub latency: Duration,
    /// The most that is added to that, at random for each packet.
    pub jitter: Duration,
    /// Each host's bits a second in each direction, which all its links share.
    pub bandwidth: u64,
    /// The latency between two ranks of one host.
    pub local_latency: Duration,
    /// The bits a second that a rank can send to the others of its host.
    pub local_bandwidth: u64,
    /// The bits a second of a copy to or from a rank's device.
    pub copy_bandwidth: u64,
    /// The bits a second of a rank's disk.
    pub disk_bandwidth: u64,
    /// A rank's floating-point operations a second in the products of linear layers. With none, they
    /// take no time.
    pub flops: Option<f64>,
    /// The bits a second at which the other kernels of a simulated GPU read and write its memory. With none,
    /// they take no time.
    pub memory_bandwidth: Option<u64>,
    /// The bytes that a rank has on its device. `rankwise plan` lists only the layouts that fit into them.
    pub device_memory: Option<usize>,
    /// The hosts whose connection differs from the above.
    pub hosts: Vec<LineConfig>,
    /// The pairs of hosts whose link differs from what their connections give.
    pub links: Vec<LineConfig>,
    /// The faults that are planned.
    pub faults: Vec<Fault>,
    /// How many more are drawn from the seed.
    pub random_faults: usize,
    /// How many restarts and joins are drawn beside those.
    pub random_joins: usize,
    /// A moment that is drawn lies within this time of the start, or of a call.
    pub fault_window: Duration,
    /// That call is one of a rank's first this many.
    pub fault_calls: usize,
    /// The virtual time after which ranks that still wait count as stuck.
    pub time_limit: Duration,
}

impl Default for SimConfig {
    fn default() -> Self {
        Self {
            seed: 0,
            ranks_per_host: 1,
            latency: Duration::from_micros(20),
            jitter: Duration::from_micros(5),
            bandwidth: 25_000_000_000,
            local_latency: Duration::from_micros(1),
            local_bandwidth: 100_000_000_000,
            copy_bandwidth: 200_000_000_000,
            disk_bandwidth: 16_000_000_000,
            flops: None,
            memory_bandwidth: None,
            device_memory: None,
            hosts: Vec::new(),
            links: Vec::new(),
            faults: Vec::new(),
            random_faults: 0,
            random_joins: 0,
            fault_window: Duration::from_millis(5),
            fault_calls: 20,
            time_limit: Duration::from_hours(24),
        }
    }
}

/// One of `[[sim.hosts]]` or `[[sim.links]]`. What it leaves out stays as it was.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LineConfig {
    /// The hosts that it is about, from 0. A link has two.
    pub hosts: Vec<usize>,
    /// See [`SimConfig::latency`].
    pub latency: Option<Duration>,
    /// See [`SimConfig::jitter`].
    pub jitter: Option<Duration>,
    /// See [`SimConfig::bandwidth`].
    pub bandwidth: Option<u64>,
}

pub(super) fn read(reader: &mut Reader, sim: &mut SimConfig) {
    reader.read("sim.seed", &mut sim.seed, Seed);
    reader.read("sim.ranks_per_host", &mut sim.ranks_per_host, Whole(1..=MAX_RANKS));
    reader.read("sim.latency", &mut sim.latency, Delay);
    reader.read("sim.jitter", &mut sim.jitter, Delay);
    reader.read("sim.bandwidth", &mut sim.bandwidth, Bandwidth);
    reader.read("sim.local_latency", &mut sim.local_latency, Delay);
    reader.read("sim.local_bandwidth", &mut sim.local_bandwidth, Bandwidth);
    reader.read("sim.copy_bandwidth", &mut sim.copy_bandwidth, Bandwidth);
    reader.read("sim.disk_bandwidth", &mut sim.disk_bandwidth, Bandwidth);
    reader.read("sim.flops", &mut sim.flops, OrNone(FLOPS));
    reader.read("sim.memory_bandwidth", &mut sim.memory_bandwidth, OrNone(Bandwidth));
    reader.read("sim.device_memory", &mut sim.device_memory, OrNone(Size(1..=1 << 50)));
    reader.read_tables("sim.hosts", &mut sim.hosts, LineConfig::default, |reader, line| {
        read_line(reader, line);
        if line.hosts.is_empty() {
            reader.refuse("hosts", "it must name at least one host");
        }
    });
    reader.read_tables("sim.links", &mut sim.links, LineConfig::default, |reader, line| {
        read_line(reader, line);
        if !matches!(line.hosts[..], [one, other] if one != other) {
            reader.refuse("hosts", "a link is between two different hosts");
        }
    });
    reader.read_tables("sim.faults", &mut sim.faults, Fault::heal, read_fault);
    reader.read("sim.random_faults", &mut sim.random_faults, Whole(0..=10_000));
    reader.read("sim.random_joins", &mut sim.random_joins, Whole(0..=1000));
    reader.read("sim.fault_window", &mut sim.fault_window, Delay);
    reader.read("sim.fault_calls", &mut sim.fault_calls, Whole(1..=1 << 32));
    reader.read("sim.time_limit", &mut sim.time_limit, Time);
}

/// People write `rank = 2` as readily as `ranks = [2]`.
fn read_numbers(reader: &mut Reader, [one, many]: [&'static str; 2], numbers: &mut Vec<usize>) {
    if reader.has(one) && reader.has(many) {
        reader.refuse(one, &format!("it is also given as {many}"));
    }
    reader.read(many, numbers, Many(Whole(0..=MAX_RANKS - 1)));
    reader.read(one, numbers, Many(Whole(0..=MAX_RANKS - 1)));
}

fn read_line(reader: &mut Reader, line: &mut LineConfig) {
    read_numbers(reader, ["host", "hosts"], &mut line.hosts);
    reader.read("latency", &mut line.latency, OrNone(Delay));
    reader.read("jitter", &mut line.jitter, OrNone(Delay));
    reader.read("bandwidth", &mut line.bandwidth, OrNone(Bandwidth));
}

fn read_fault(reader: &mut Reader, fault: &mut Fault) {
    reader.require("kind", &mut fault.kind, KINDS);
    read_numbers(reader, ["rank", "ranks"], &mut fault.ranks);
    reader.read("at", &mut fault.at, OrNone(Delay));
    reader.read("call", &mut fault.call, OrNone(Whole(0..=1 << 32)));
    reader.read("duration", &mut fault.duration, OrNone(Delay));
    reader.read("factor", &mut fault.factor, OrNone(FACTOR));

    match (fault.kind, fault.ranks.is_empty()) {
        (FaultKind::Heal, false) => {
            reader.refuse("ranks", "a heal ends every partition, and takes no ranks")
        }
        (FaultKind::Join, false) => {
            reader.refuse("ranks", "a join starts one new process, and takes no ranks")
        }
        (FaultKind::Heal | FaultKind::Join, true) | (_, false) => {}
        (_, true) => reader.refuse("ranks", "the fault needs at least one rank"),
    }
    if fault.kind == FaultKind::DropLink && !matches!(fault.ranks[..], [one, other] if one != other)
    {
        reader.refuse("ranks", "a link is between two ranks");
    }
    if fault.kind == FaultKind::Heal && fault.at.is_none() && fault.call.is_none() {
        reader.refuse(
            "at",
            "a heal needs a time or a call, since a drawn one may precede the partition",
        );
    }
    if matches!(fault.kind, FaultKind::Crash | FaultKind::Heal | FaultKind::Join)
        && fault.duration.is_some()
    {
        reader.refuse(
            "duration",
            "only a pause, a slow rank, a dropped link and a partition can end, and a restart can wait",
        );
    }
    if (fault.kind == FaultKind::Slow) != fault.factor.is_some() {
        reader.refuse("factor", "a slow rank needs it, and no other fault takes it");
    }
}
