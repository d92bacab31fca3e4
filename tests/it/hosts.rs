//! Ranks that find each other by address, and what stands in their way.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use rankwise::config::Launcher;
use rankwise::{ReduceOp, Route, Session};

use crate::embedding::Log;
use crate::support::processes::{Process, as_host, as_rank, free_port, job_name, role, start_job};
use crate::support::{assert_says, config, eventually, from_environment, with_config};

const TOKEN: &str = "RANKWISE_CLUSTER__TOKEN";

/// Joins, and checks a small and a large sum over `route`.
fn sum_over(route: Route) -> Session {
    let session = Session::start(&from_environment()).unwrap();
    let (rank, ranks) = (session.rank(), session.world_size());
    assert_eq!(session.route_to((rank + 1) % ranks), Some(route));
    for len in [1, 1 << 20] {
        let sums = session.world().all_reduce(vec![1_u32; len], ReduceOp::Sum).wait().unwrap();
        assert_eq!(sums, vec![ranks as u32; len]);
    }
    session
}

/// In a child: sums if its role is "sum", and else fails to start with that text.
fn is_child() -> bool {
    match role().as_deref() {
        None => return false,
        Some("sum") => drop(sum_over(Route::Tcp)),
        Some(expected) => {
            assert_says(Session::start(&from_environment()).unwrap_err(), &[expected])
        }
    }
    true
}

fn all_pass(commands: impl IntoIterator<Item = Command>) {
    let started: Vec<_> =
        commands.into_iter().map(|mut command| Process::start(&mut command)).collect();
    started.into_iter().for_each(Process::passes);
}

fn with(mut command: Command, variables: &[(&str, &str)]) -> Command {
    command.envs(variables.iter().copied());
    command
}

#[test]
fn ranks_connect_over_ipv4_ipv6_a_name_and_port_zero() {
    if is_child() {
        return;
    }
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    let hosts = ["127.0.0.1", "localhost", "127.0.1.1", "[::1]", "::1"];
    for host in hosts.into_iter().filter(|host| has_ipv6 || !host.contains(':')) {
        for port in [free_port(), 0] {
            all_pass(
                (0..3).map(|rank| with(as_host("sum", port, rank, 3), &[("MASTER_ADDR", host)])),
            );
        }
    }
}

#[test]
fn ranks_of_one_host_share_memory_unless_told_not_to() {
    if role().is_some() {
        return assert_eq!(sum_over(Route::SharedMemory).launcher(), Some(Launcher::Env));
    }
    let port = free_port();
    all_pass((0..2).map(|r| {
        with(as_host("share", port, r, 2), &[("RANKWISE_CLUSTER__SHARED_MEMORY", "true")])
    }));
}

#[test]
fn the_settings_alone_can_place_a_rank_and_set_its_addresses() {
    if is_child() {
        return;
    }
    let meeting = format!("127.0.0.1:{}", free_port());
    let own = format!("127.0.0.2:{}", free_port());
    let rank = |rank, role| {
        let settings = [
            ("RANKWISE_CLUSTER__LAUNCHER", "none"),
            ("RANKWISE_CLUSTER__WORLD_SIZE", "2"),
            ("RANKWISE_CLUSTER__RANK", rank),
            ("RANKWISE_CLUSTER__ADDRESS", meeting.as_str()),
        ];
        with(as_host(role, 1, 7, 9), &settings)
    };
    // The other rank can reach this one only if it listens there, and only if it is told so.
    let addresses =
        [("RANKWISE_CLUSTER__LISTEN", own.as_str()), ("RANKWISE_CLUSTER__ADVERTISE", &own)];
    all_pass([rank("0", "sum"), with(rank("1", "sum"), &addresses)]);
}

#[test]
fn a_rank_is_dialed_where_it_advertises_and_a_wrong_address_is_named() {
    let Some(nowhere) = role() else {
        let (nowhere, port) = (format!("127.0.0.1:{}", free_port()), free_port());
        let wrong =
            with(as_host(&nowhere, port, 1, 2), &[("RANKWISE_CLUSTER__ADVERTISE", &nowhere)]);
        return all_pass([as_host(&nowhere, port, 0, 2), wrong]);
    };
    let session = Session::start(&from_environment()).unwrap();
    let error = session.world().barrier().wait().unwrap_err();
    // No news can reach rank 1.
    if session.rank() == 0 {
        assert_says(error, &["rank 1", "cannot be reached", &nowhere, "refused"]);
    }
}

#[test]
fn rank_zero_may_start_last() {
    if is_child() {
        return;
    }
    let port = free_port();
    let knocked = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let first = Process::start(&mut as_host("sum", port, 1, 2));
    knocked.set_nonblocking(true).unwrap();
    eventually("rank 1 has tried", || knocked.accept().is_ok());
    drop(knocked);
    eventually("no child holds the port", || TcpStream::connect(("127.0.0.1", port)).is_err());
    all_pass([as_host("sum", port, 0, 2)]);
    first.passes();
}

#[test]
fn a_job_that_cannot_form_says_why() {
    if is_child() {
        return;
    }
    let brief = [("RANKWISE_CLUSTER__JOIN_TIMEOUT", "300ms")];
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken_port = taken.local_addr().unwrap().port();
    all_pass([as_host(&format!("port {taken_port} on 127.0.0.1 is in use"), taken_port, 0, 2)]);
    all_pass([with(as_host("it does not answer", taken_port, 1, 2), &brief)]);
    all_pass([with(as_host("ranks 1, 2 did not join within 300ms", free_port(), 0, 3), &brief)]);
    all_pass([with(
        as_host("rank 0 did not join within 300ms, at 127.0.0.1:", free_port(), 1, 2),
        &brief,
    )]);
    all_pass([with(
        as_host("needs a job token", free_port(), 0, 2),
        &[("RANKWISE_CLUSTER__LISTEN", "0.0.0.0")],
    )]);
    all_pass([with(as_host("MASTER_ADDR", 1, 0, 2), &[("MASTER_ADDR", "")])]);
    all_pass([as_host("RANK (from the environment): expected a number below", 1, 2, 2)]);

    for (said, ranks) in [
        ("rank 1 has a world size of 3, and rank 0 of 2", &[(0, 2), (1, 3)][..]),
        ("rank 1 was given twice", &[(0, 3), (1, 3), (1, 3)]),
    ] {
        let port = free_port();
        all_pass(ranks.iter().map(|&(rank, size)| as_host(said, port, rank, size)));
    }
    // The rank with the least patience is told who is missing too.
    let (port, said) = (free_port(), "rank 2 did not join");
    let leader = Process::start(&mut as_host(said, port, 0, 3));
    eventually("rank 0 listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    all_pass([with(as_host(said, port, 1, 3), &[("RANKWISE_CLUSTER__JOIN_TIMEOUT", "2s")])]);
    leader.passes();
}

#[test]
fn another_job_and_strangers_neither_join_nor_delay_a_job() {
    if is_child() {
        return;
    }
    let (port, own_port) = (free_port(), free_port());
    let rank = |role, rank, token| with(as_host(role, port, rank, 2), &[(TOKEN, token)]);
    let listen = format!("127.0.0.1:{own_port}");
    let leader = Process::start(rank("sum", 0, "right").env("RANKWISE_CLUSTER__LISTEN", listen));
    eventually("rank 0 listens", || TcpStream::connect(("127.0.0.1", own_port)).is_ok());

    // Both at the meeting place and where the rank's own links arrive.
    let mut strangers = Vec::new();
    for (index, port) in (0..400).zip([port, own_port].into_iter().cycle()) {
        let mut stranger = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let bytes: [&[u8]; 5] =
            [b"", b"", b"GET / HTTP/1.1\r\n\r\n", b"rankwise\x02\0\0\0", &[0xff; 500]];
        stranger.write_all(bytes[index % 5]).unwrap();
        strangers.push(stranger);
    }
    let named = [("TORCHELASTIC_RUN_ID", "other"), ("MASTER_PORT", &(port - 1).to_string())];
    all_pass([
        rank("another job, or its cluster.token differs", 1, "wrong"),
        with(rank("is of the job \"other\"", 1, "right"), &named),
    ]);
    all_pass([rank("sum", 1, "right")]);
    leader.passes();
}

#[test]
fn a_server_that_is_not_rankwise_is_named() {
    if is_child() {
        return;
    }
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let rank =
        Process::start(&mut as_host("is not rankwise", server.local_addr().unwrap().port(), 1, 2));
    server.set_nonblocking(true).unwrap();
    let mut client = None;
    eventually("the rank dials", || {
        server.accept().map(|(stream, _)| client = Some(stream)).is_ok()
    });
    let mut client = client.unwrap();
    client.write_all(&b"SSH-2.0-server\r\n".repeat(4)).unwrap();
    rank.passes();
    assert_eq!(client.read(&mut [0]).unwrap_or(0), 0, "it said something to a stranger");
}

#[test]
fn the_token_is_never_shown() {
    use rankwise::config::Loader;
    let loader = Loader::new().text("cluster.token = 'hunter2'").unwrap();
    let shown = [
        format!("{loader:?} {:?}", loader.clone().load().unwrap()),
        Loader::new().text("cluster.token = hunter2").unwrap_err().to_string(),
        Loader::new().text("cluster.token = ['hunter2']").unwrap().load().unwrap_err().to_string(),
    ];
    assert!(shown.iter().all(|text| !text.contains("hunter2")), "{shown:?}");
}

fn limit_descriptors(count: u64) {
    use rustix::process::{Resource, Rlimit, setrlimit};
    setrlimit(Resource::Nofile, Rlimit { current: Some(count), maximum: Some(count) }).unwrap();
}

fn use_up_descriptors() -> Vec<std::fs::File> {
    limit_descriptors(100);
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}

#[test]
fn running_out_of_descriptors_is_named_on_every_rank() {
    const SAID: &str = "Too many open files";
    match role().as_deref() {
        None => {
            let port = free_port();
            all_pass([as_host("at the start", free_port(), 0, 2)]);
            all_pass((0..2).map(|rank| as_host("in a job", port, rank, 2)));
        }
        Some("at the start") => {
            let (mut config, mut hoard) = (from_environment(), use_up_descriptors());
            config.cluster.join_timeout = Duration::from_millis(10);
            // With one more descriptor each time, every step of starting gets its turn to fail.
            let errors = std::iter::from_fn(|| {
                hoard.pop().map(drop).map(|()| Session::start(&config).unwrap_err())
            });
            let failures: Vec<_> =
                errors.take_while(|e| !e.to_string().contains("did not join")).collect();
            assert!(failures.len() > 2);
            failures.into_iter().for_each(|error| assert_says(error, &[SAID]));
        }
        Some(_) => {
            let session = sum_over(Route::Tcp);
            // A failure makes sure that the control links are open, to carry the news.
            let mismatched = session.group(&[0, 1]).unwrap().broadcast(vec![0], session.rank());
            mismatched.wait().unwrap_err();
            session.world().barrier().wait().unwrap();
            // The failed group's links may still be closing, so holding all free descriptors would not do.
            if session.rank() == 1 {
                limit_descriptors(3);
            }
            assert_says(session.group(&[0, 1]).unwrap().barrier().wait().unwrap_err(), &[SAID]);
        }
    }
}

/// Makes a system call fail on this thread and those that it starts, as a container may.
fn forbid(call: libc::c_long) {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let (rules, refuse) = ([(call, Vec::new())].into(), SeccompAction::Errno(libc::EPERM as u32));
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refuse,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn a_refused_fast_path_makes_all_ranks_fall_back_and_is_logged_once() {
    let Some(refused) = role() else {
        return ["memory", "reads"]
            .into_iter()
            .flat_map(|role| start_job(role, 3))
            .for_each(Process::passes);
    };
    let (call, route, said) = match refused.as_str() {
        "memory" => (libc::SYS_memfd_create, Route::LocalSocket, "rank 1 may not share memory"),
        _ => (libc::SYS_process_vm_readv, Route::SharedMemory, "rank 1 may not read the memory"),
    };
    if std::env::var("RANKWISE_RANK").unwrap() == "1" {
        forbid(call);
    }
    let (log, session) = (Log::start(), sum_over(route));
    assert_says(&session.fallbacks()[0], &[said]);
    assert_eq!(log.count(said), usize::from(session.rank() == 0));
}

#[test]
fn ranks_that_are_all_killed_leave_no_file_and_no_child() {
    if let Some(folder) = role() {
        let session = sum_over(Route::SharedMemory);
        std::fs::create_dir(format!("{folder}/ready{}", session.rank())).unwrap();
        while session.world().all_reduce(vec![0_u8; 1 << 20], ReduceOp::Sum).wait().is_ok() {}
        return;
    }
    let (folder, job) = (tempfile::tempdir().unwrap(), job_name());
    let start = |rank| {
        let mut command = as_rank(folder.path().to_str().unwrap(), &job, rank, 3);
        Process::start(
            command.current_dir(&folder).envs(["TMPDIR", "HOME"].map(|name| (name, folder.path()))),
        )
    };
    let ranks = [0, 1, 2].map(start);
    let entries = || folder.path().read_dir().unwrap().count();
    eventually("all ranks are at work", || entries() == 3);
    for rank in &ranks {
        let process = std::path::PathBuf::from(format!("/proc/{}", rank.child.id()));
        let maps = std::fs::read_to_string(process.join("maps")).unwrap();
        let mut shared = maps.lines().filter(|line| line.contains(" rw-s "));
        assert!(
            shared.clone().count() > 0 && shared.all(|line| line.contains("/memfd:")),
            "{maps}"
        );
        for thread in process.join("task").read_dir().unwrap() {
            assert_eq!(
                std::fs::read_to_string(thread.unwrap().path().join("children"))
                    .unwrap_or_default(),
                ""
            );
        }
    }
    drop(ranks);
    assert_eq!(entries(), 3);
}

#[test]
fn data_links_open_only_when_needed() {
    crate::support::processes::alone(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let mut config = crate::support::over_tcp(config(24));
        config.collective.communication = rankwise::CollectiveCommunication::RING;
        let counts = with_config(config, move |session| {
            session.world().all_reduce(vec![1; 24], ReduceOp::Sum).wait().unwrap();
            descriptors()
        });
        // A link for every pair would be 24 * 23 * 2 sockets.
        assert!(counts.iter().all(|&count| count < 24 * 14), "{counts:?}");
    });
}
