//! The offload actor on a user's own buffers.

use std::time::Duration;

use rankwise::offload::{Offload, Tier};
use rankwise::{Session, TransferDirection};

use crate::support::random::Random;
use crate::support::{assert_says, cluster, on_ranks, settings, simulate};

/// Queues many transfers at once, with the device's buffers dropped as early as can be.
pub(crate) fn round_trips(session: &Session) {
    const LEN: usize = 50_000;
    let offload =
        Offload::new(session, &settings(&format!("offload.device_budget={}", 4 * 4 * LEN)).offload)
            .unwrap();
    let before = session.stats().wait().unwrap().total();
    for tiers in [[Tier::Cpu, Tier::Disk], [Tier::Disk, Tier::Cpu]] {
        let places =
            Vec::from_iter((0..4).map(|_| tiers.map(|tier| offload.reserve(LEN, tier).unwrap())));
        let values = |index: usize| Random(index as u64).values(LEN);
        let fetches = Vec::from_iter(places.iter().enumerate().map(|(index, [from, _])| {
            drop(offload.write(from, &values(index)));
            let fetch = offload.prefetch(from).unwrap();
            drop(offload.write(from, &[7.0; LEN]));
            fetch
        }));
        assert_says(offload.prefetch(&places[0][0]).unwrap_err(), &["offload.device_budget"]);
        assert_says(
            offload.fetch(&places[0][0]).wait().unwrap_err(),
            &["200000 bytes", "offload.device_budget"],
        );
        for (fetch, [_, to]) in fetches.into_iter().zip(&places) {
            let on_device = fetch.wait().unwrap();
            assert_eq!(on_device.on_gpu().is_some(), session.device().unwrap().ordinal().is_some());
            drop(offload.store(to, on_device));
        }
        for (index, [from, to]) in places.iter().enumerate() {
            assert!(*offload.read(to).wait().unwrap() == values(index));
            assert!(*offload.read(from).wait().unwrap() == [7.0; LEN]);
        }
    }
    let after = session.stats().wait().unwrap().total();
    for way in [TransferDirection::CpuToGpu, TransferDirection::GpuToCpu] {
        let earlier = before.transfers.get(&way).map_or(0, |moved| moved.bytes);
        assert_eq!(after.transfers[&way].bytes - earlier, 8 * 4 * LEN as u64);
    }
    let stats = after.offload;
    assert_eq!(
        (stats.disk_writes.transfers, stats.disk_reads.transfers, stats.prefetch_hits),
        (12, 12, 8)
    );
    assert!(
        stats.disk_reads.bandwidth() > 0.0 && stats.peak_bytes[&Tier::Device] == 4 * 4 * LEN as u64
    );
}

#[test]
fn transfers_keep_their_order_and_the_budget() {
    on_ranks(1, |session| {
        round_trips(&session);
        let stats = session.stats().wait().unwrap();
        assert_says(&stats, &["disk-write", "bandwidth", "peak", "8 hits"]);
        assert_says(
            stats.to_prometheus(),
            &["direction=\"disk-read\"", "tier=\"cpu\"", "outcome=\"hit\"} 8"],
        );

        let [offload, other] =
            [(); 2].map(|()| Offload::new(&session, &Default::default()).unwrap());
        let place = offload.reserve(2, Tier::Disk).unwrap();
        assert_eq!(offload.fetch(&place).wait().unwrap().as_slice().unwrap(), [0.0; 2]);
        assert_says(offload.write(&place, &[1.0]).wait().unwrap_err(), &["1 values do not fit"]);
        assert_says(other.read(&place).wait().unwrap_err(), &["another offload actor"]);
        assert_says(offload.reserve(2, Tier::Device).unwrap_err(), &["no place"]);
        assert_says(offload.allocate(1 << 50).unwrap_err(), &["not enough memory"]);
    });
}

#[test]
fn a_needed_transfer_overtakes_prefetches_and_directions_overlap() {
    let report = simulate(cluster("sim.copy_bandwidth = '4MB/s'"), async |session| {
        // Each copy takes 1 ms.
        let offload =
            Offload::new(&session, &settings("offload.device_budget=28000").offload).unwrap();
        let places = [(); 7].map(|()| offload.reserve(1000, Tier::Cpu).unwrap());
        let [first, _second, _third, _fourth, fifth] =
            [0, 1, 2, 3, 4].map(|it| offload.prefetch(&places[it]).unwrap());
        let start = session.elapsed();
        session.sleep(Duration::from_micros(10)).await.unwrap();
        let millis = || (session.elapsed() - start).as_millis();
        let _needed = offload.fetch(&places[5]).arrival().await.unwrap();
        let overtaken = millis();
        let _claimed = fifth.arrival().await.unwrap();
        let claimed = millis();

        // The budget is full, so this fetch waits for the store before it.
        let _filler = offload.allocate(1000).unwrap();
        let stored = offload.store(&places[0], first.arrival().await.unwrap());
        let last = offload.fetch(&places[6]);
        stored.await.unwrap();
        let stored = millis();
        last.arrival().await.unwrap();
        [overtaken, claimed, stored, millis()]
    });
    // A copy that has begun runs to its end.
    assert_eq!(report.outcomes[0].returned(), Some(&[2, 4, 5, 7]));
}
