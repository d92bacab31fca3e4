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

/// The `[sim]` section: the cluster that the simulator models, and the faults that it injects.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SimConfig {
    /// The random seed for the order of tasks, the jitter and the random faults.
    pub seed: u64,
    /// The number of ranks on each host. Ranks fill the hosts in order.
    pub ranks_per_host: usize,
    /// The one-way latency between hosts, before jitter.
    pub latency: Duration,
    /// The most delay that is added at random to each packet's latency between hosts.
    pub jitter: Duration,
    /// Each host's network bandwidth in each direction, in bits per second. All of the host's links share it.
    pub bandwidth: u64,
    /// The latency between two ranks of one host.
    pub local_latency: Duration,
    /// The bandwidth from a rank to the other ranks on its host, in bits per second.
    pub local_bandwidth: u64,
    /// The bandwidth of copies to or from a rank's device, in bits per second.
    pub copy_bandwidth: u64,
    /// The bandwidth of a rank's disk, in bits per second.
    pub disk_bandwidth: u64,
    /// A rank's floating-point operations per second, in linear layers and in a simulated GPU's attention. With `None`,
    /// those take no simulated time.
    pub flops: Option<f64>,
    /// A simulated GPU's memory bandwidth in bits per second, which sets the time of the kernels that `flops` does not
    /// cover. With `None`, those take no simulated time.
    pub memory_bandwidth: Option<u64>,
    /// The memory of a rank's device, in bytes. `rankwise plan` lists only the layouts that fit in it.
    pub device_memory: Option<usize>,
    /// Overrides of the latency, jitter or bandwidth for particular hosts.
    pub hosts: Vec<LineConfig>,
    /// Overrides of the latency, jitter or bandwidth for the links between particular pairs of hosts.
    pub links: Vec<LineConfig>,
    /// The faults to inject, in addition to any random ones.
    pub faults: Vec<Fault>,
    /// How many random faults are drawn from the seed.
    pub random_faults: usize,
    /// How many random restarts and joins are drawn, in addition to `random_faults`.
    pub random_joins: usize,
    /// The time within which a random fault happens, counted from the start of the job or from one of a rank's first
    /// `fault_calls` calls.
    pub fault_window: Duration,
    /// How many of a rank's first calls a random fault may be timed from.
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

/// An entry of `[[sim.hosts]]` or `[[sim.links]]`, which overrides the network settings of some hosts or of one link. A
/// field that is `None` overrides nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LineConfig {
    /// The hosts that the entry applies to, numbered from 0. An entry for a link lists exactly two.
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
