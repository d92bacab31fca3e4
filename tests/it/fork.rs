//! A rank that forks, as a data loader does.

use std::io::{Read, Write};
use std::time::Duration;

use rankwise::config::Loader;
use rankwise::{Departure, Error, ReduceOp, Session};

use crate::support::eventually;
use crate::support::processes::{Process, as_host, as_rank, free_port, job_name, role};

fn sum(session: &Session) -> rankwise::Result<u32> {
    let mut values = [1];
    session.world().blocking().all_reduce(&mut values, ReduceOp::Sum).map(|()| values[0])
}

/// It says whether its calls were refused, and lives for as long as `folder` does.
fn child(session: Session, held: impl Sized, mut report: impl Write, folder: &str) -> ! {
    let world = session.world().clone();
    let outcomes = [
        sum(&session).map(drop),
        world.barrier().wait(),
        session.spawn(async || ()).wait(),
        world.regroup(Default::default()).wait().map(drop),
        session.group(&[1]).map(drop),
        session.shared_buffer::<u8>(1).map(drop),
        session.device().and_then(|device| device.upload(vec![1_u8]).wait()).map(drop),
    ];
    drop((world, session, held));
    let is_refused =
        |it: &rankwise::Result<()>| it.as_ref().is_err_and(|it| it.to_string().contains("fork"));
    let _ = report.write_all(&[outcomes.iter().all(is_refused).into()]);
    eventually("the test ends", || !std::path::Path::new(folder).exists());
    // SAFETY: it only ends the process, without the test harness's own clean-up.
    unsafe { libc::_exit(0) }
}

#[test]
fn a_forked_child_is_refused_and_neither_harms_its_parent_nor_hides_its_death() {
    let Some(folder) = role() else {
        for uses_tcp in [false, true] {
            let (folder, port, job) = (tempfile::tempdir().unwrap(), free_port(), job_name());
            let role = folder.path().to_str().unwrap();
            let [survivor, _killed] = [0, 1].map(|rank| {
                Process::start(&mut if uses_tcp {
                    as_host(role, port, rank, 2)
                } else {
                    as_rank(role, &job, rank, 2)
                })
            });
            survivor.passes();
        }
        return;
    };
    let mut config = Loader::new().environment().unwrap().load().unwrap();
    config.cluster.heartbeat_timeout = Duration::from_secs(3600);
    let session = Session::start(&config).unwrap();
    assert_eq!(sum(&session), Ok(2));
    if session.rank() == 0 {
        assert_eq!(sum(&session), Ok(2));
        let lost = sum(&session).unwrap_err();
        return assert!(
            matches!(lost, Error::RankLost { rank: 1, cause: Departure::Disconnected, .. }),
            "{lost}"
        );
    }
    let mut shared = session.shared_buffer::<u8>(1).unwrap();
    shared[0] = 7;
    let on_device = session.device().unwrap().upload(vec![1_u8]).wait().unwrap();
    let (mut reports, report) = std::io::pipe().unwrap();
    // SAFETY: the child only allocates, which glibc allows, and makes the calls that are tested.
    if unsafe { libc::fork() } == 0 {
        child(session, (shared, on_device), report, &folder);
    }
    let mut was_refused = [0];
    reports.read_exact(&mut was_refused).unwrap();
    assert_eq!((was_refused, shared[0], sum(&session)), ([1], 7, Ok(2)));
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        .unwrap();
}
