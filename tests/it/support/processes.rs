//! Runs the current test again in child processes, as the ranks of a job or alone.

use std::io::{Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::eventually;

const CHILD: &str = "RANKWISE_TEST_CHILD";

/// A process whose output is kept, and that is killed if the test ends first.
pub(crate) struct Process {
    pub(crate) child: Child,
    output: [std::fs::File; 2],
}

pub(crate) struct Ended {
    pub(crate) status: ExitStatus,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Process {
    pub(crate) fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let [stdout, stderr] = output.each_ref().map(|file| file.try_clone().unwrap());
        let child = command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn().unwrap();
        Self { child, output }
    }

    pub(crate) fn end(mut self) -> Ended {
        eventually("the process ends", || self.child.try_wait().unwrap().is_some());
        let [stdout, stderr] = self.output.each_mut().map(|file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        });
        Ended { status: self.child.wait().unwrap(), stdout, stderr }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)
            .unwrap();
    }

    #[cfg(feature = "cli")]
    pub(crate) fn has_written(&self) -> bool {
        self.output[0].metadata().unwrap().len() > 0
    }

    #[cfg(feature = "cli")]
    pub(crate) fn has_logged(&self, text: &str) -> bool {
        let mut log = vec![0; self.output[1].metadata().unwrap().len() as usize];
        // The child shares this file's position, so that must stay where it is.
        std::os::unix::fs::FileExt::read_exact_at(&self.output[1], &mut log, 0).unwrap();
        String::from_utf8_lossy(&log).contains(text)
    }

    /// Checks that the child ran the test, and passed.
    pub(crate) fn passes(self) {
        let Ended { status, stdout, stderr } = self.end();
        assert!(status.success() && stdout.contains("1 passed"), "{status}\n{stdout}\n{stderr}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What the parent told this child to do, or `None` in the parent.
pub(crate) fn role() -> Option<String> {
    std::env::var(CHILD).ok()
}

/// A command that runs only the current test.
pub(crate) fn this_test(role: &str) -> Command {
    let program = std::env::current_exe().unwrap();
    // A program for another processor starts only under its emulator.
    let mut command = match std::env::var_os("TEST_EMULATOR") {
        Some(emulator) => {
            let mut command = Command::new(emulator);
            command.arg(program);
            command
        }
        None => Command::new(program),
    };
    let name = std::thread::current().name().unwrap().to_owned();
    command.args([&name, "--exact", "--nocapture", "--include-ignored"]).env(CHILD, role);
    command
}

pub(crate) fn job_name() -> String {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    format!("test-{}-{}", std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed))
}

pub(crate) fn as_rank(role: &str, job: &str, rank: usize, ranks: usize) -> Command {
    let mut command = this_test(role);
    command.env("RANKWISE_JOB", job).env("RANKWISE_RANK", rank.to_string());
    command.env("RANKWISE_WORLD_SIZE", ranks.to_string());
    command
}

/// A port that is free now. It lies below those that outgoing connections take, and is given out
/// once.
pub(crate) fn free_port() -> u16 {
    static TRIED: AtomicUsize = AtomicUsize::new(0);
    let next = || {
        10_000 + (std::process::id() as usize * 97 + TRIED.fetch_add(1, Ordering::Relaxed)) % 10_000
    };
    // Binding would not do: a child that another test is just starting could inherit the listener.
    let is_free = |&port: &u16| std::net::TcpStream::connect(("127.0.0.1", port)).is_err();
    std::iter::repeat_with(next).map(|port| port as u16).find(is_free).unwrap()
}

/// The current test as a rank that knows only the plain variables, and uses only TCP.
pub(crate) fn as_host(role: &str, port: u16, rank: usize, ranks: usize) -> Command {
    let mut command = this_test(role);
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string());
    command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
    command.env("RANKWISE_CLUSTER__BACKEND", "tcp").env("RANKWISE_CLUSTER__SHARED_MEMORY", "false");
    command
}

/// Starts the current test as each rank of a job.
pub(crate) fn start_job(role: &str, ranks: usize) -> Vec<Process> {
    let job = job_name();
    (0..ranks).map(|rank| Process::start(&mut as_rank(role, &job, rank, ranks))).collect()
}

/// Runs `body` in a process of its own, for a test that looks at the whole process.
pub(crate) fn alone(body: impl FnOnce()) {
    match role() {
        Some(_) => body(),
        None => Process::start(&mut this_test("alone")).passes(),
    }
}
