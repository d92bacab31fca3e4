//! Calls on device buffers, against the same calls on the host.

use rankwise::{
    Device, DeviceBuffer, Element, Group, Pending, ReduceOp, Session, TransferDirection, bf16,
};

use crate::support::{assert_says, config, over_tcp, with_config};

const SUM: ReduceOp = ReduceOp::Sum;

fn values<T: Element>(buffer: DeviceBuffer<T>) -> Vec<T> {
    buffer.download().wait().unwrap().1
}

/// Every kind of call, with whole numbers so that no order of a sum shows.
pub(super) fn compare<T: Element + PartialEq + std::fmt::Debug>(
    group: &Group,
    device: &Device,
    part: usize,
    op: ReduceOp,
    of: fn(u8) -> T,
) {
    let (me, ranks, root) = (group.rank(), group.size(), group.size() - 1);
    let own = |len: usize| Vec::from_iter((0..len).map(|index| of(((index + 3 * me) % 13) as u8)));
    let up = |len| device.upload(own(len)).wait().unwrap();
    macro_rules! in_place {
        ($call:ident $(, $argument:expr)*) => {
            let expected = group.$call(own(part) $(, $argument)*).wait().unwrap();
            assert!(values(group.$call(up(part) $(, $argument)*).wait().unwrap()) == expected, stringify!($call));
        };
    }
    macro_rules! paired {
        ($call:ident, $input:expr, $output:expr $(, $argument:expr)*) => {
            let expected = group.$call(own($input), own($output) $(, $argument)*).wait().unwrap();
            let (input, output) = group.$call(up($input), up($output) $(, $argument)*).wait().unwrap();
            assert!((values(input), values(output)) == expected, stringify!($call));
        };
    }
    in_place!(all_reduce, op);
    in_place!(reduce, op, root);
    in_place!(broadcast, root);
    let (whole, counts) = (ranks * part, Vec::from_iter((0..ranks).map(|rank| rank * part)));
    paired!(all_gather, part, whole);
    paired!(reduce_scatter, whole, part, op);
    paired!(all_to_all, whole, whole);
    paired!(gather, part, whole, root);
    paired!(scatter, whole, part, root);
    paired!(all_gather_uneven, counts[me], counts.iter().sum(), &counts);
    paired!(reduce_scatter_uneven, counts.iter().sum(), counts[me], &counts, op);

    let lengths = [3, part, 0, 5, 7];
    let fused = group.all_reduce_many(lengths.map(up).into(), op).wait().unwrap();
    assert!(
        Vec::from_iter(fused.into_iter().map(values))
            == group.all_reduce_many(lengths.map(own).into(), op).wait().unwrap()
    );

    // A message from the host must not overtake one that is still on its way from the device.
    let (next, last) = ((me + 1) % ranks, (me + ranks - 1) % ranks);
    let (first, second) = (group.send(up(part), next, 1), group.send(own(2), next, 1));
    let receives: [Pending<_>; 2] =
        [part, 2].map(|len| group.receive(device.zeros::<T>(len).unwrap(), last, 1));
    for (receive, len) in receives.into_iter().zip([part, 2]) {
        assert!(
            values(receive.wait().unwrap())
                .into_iter()
                .eq((0..len).map(|index| of(((index + 3 * last) % 13) as u8)))
        );
    }
    assert!(values(first.wait().unwrap()) == own(part) && second.wait().is_ok());
}

pub(super) fn suite(session: &Session) {
    let (world, device) = (session.world(), session.device().unwrap());
    for part in [0, 1, 70_000] {
        compare(world, &device, part, SUM, f32::from);
    }
    compare(world, &device, 100, ReduceOp::Max, f32::from);
    compare(world, &device, 100, ReduceOp::Average, bf16::from);
    compare(world, &device, 100, ReduceOp::Xor, |value| value % 2 == 1);
    let halves = world.blocking().split(session.rank() as u64 % 2, 0).unwrap().unwrap();
    compare(&halves, &device, 100, ReduceOp::Min, i64::from);

    crate::zero::offload::round_trips(session);

    // The zeros are still being written when the call is made.
    let mut zeros = device.zeros::<u32>(1000).unwrap();
    let tail = world.all_reduce(zeros.split_off(400).unwrap(), SUM);
    assert_eq!((values(tail.wait().unwrap()), values(zeros)), (vec![0; 600], vec![0; 400]));
}

pub(super) fn copies(session: &Session) {
    let device = session.device().unwrap();
    let long = Vec::from_iter(0..1_300_000_u32);
    let (first, mut pinned) =
        (device.upload(long.clone()).wait().unwrap(), device.pinned::<u32>(long.len()).unwrap());
    let (_, second) = device.copy(first, device.zeros(long.len()).unwrap()).wait().unwrap();
    pinned[0] = 77;
    let (second, pinned) = device.copy(second, pinned).wait().unwrap();
    assert!(*pinned == long && values(second) == long);

    let moved = session.stats().wait().unwrap().total().transfers;
    let bytes =
        [TransferDirection::CpuToGpu, TransferDirection::GpuToCpu].map(|way| moved[&way].bytes);
    assert_eq!(bytes, [5_200_000, 10_400_000]);
    device.free_spare_memory();

    let zeros = || device.zeros::<u8>(2).unwrap();
    assert_says(device.copy(vec![1], zeros()).wait().unwrap_err(), &["1 and 2 elements"]);
    assert_says(device.copy(vec![1], vec![2]).wait().unwrap_err(), &["neither"]);
    assert_says(device.zeros::<u64>(1 << 50).unwrap_err(), &["allocate"]);
    assert_says(
        session.world().all_gather(zeros(), vec![0; 2]).wait().unwrap_err(),
        &["some of its buffers are on"],
    );
}

#[test]
fn a_bool_from_a_device_is_valid_whatever_a_kernel_has_written() {
    with_config(config(2), |session| {
        let device = session.device().unwrap();
        let written = |bytes: [u8; 4]| {
            let buffer = device.upload(vec![false; 4]).wait().unwrap();
            // SAFETY: this device is the host, and nothing else is using the buffer.
            unsafe { buffer.as_ptr().cast::<[u8; 4]>().write(bytes) };
            buffer
        };
        let bytes = |buffer| Vec::from_iter(values::<bool>(buffer).into_iter().map(u8::from));
        assert_eq!(bytes(written([0, 1, 2, 255])), [0, 1, 1, 1]);
        let own = written([[0, 1, 2, 4], [9, 2, 1, 0]][session.rank()]);
        assert_eq!(
            bytes(session.world().all_reduce(own, ReduceOp::And).wait().unwrap()),
            [0, 1, 1, 0]
        );
    });
}

#[test]
fn the_host_device_takes_every_call_over_memory_and_tcp() {
    for config in [config(1), config(3), over_tcp(config(2))] {
        with_config(config, |session| suite(&session));
    }
    with_config(config(1), |session| copies(&session));
}
