//! The names of local sockets. Linux has abstract ones, which end with their listener. Elsewhere a name is a file.

use std::io;
use std::path::PathBuf;

use tokio::net::UnixListener;

use crate::fork::Process;

pub(super) fn path(name: u64) -> PathBuf {
    let name = format!("rankwise-{name:016x}");
    if cfg!(target_os = "linux") {
        format!("\0{name}").into()
    } else {
        std::env::temp_dir().join(name)
    }
}

/// Removes a listener's file, if it has one, when it is dropped.
pub(super) struct Unlink(Option<PathBuf>, Process);

impl Drop for Unlink {
    fn drop(&mut self) {
        // A forked child must leave its parent's file alone.
        if let Some(path) = self.0.as_ref().filter(|_| !self.1.has_forked()) {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// It takes over the file of a listener that was killed.
pub(super) fn bind(path: PathBuf) -> io::Result<(UnixListener, Unlink)> {
    let is_file = !path.as_os_str().as_encoded_bytes().starts_with(b"\0");
    let is_abandoned = || {
        let dialed = std::os::unix::net::UnixStream::connect(&path);
        dialed.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    let listener = match UnixListener::bind(&path) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse && is_file && is_abandoned() => {
            std::fs::remove_file(&path).and_then(|()| UnixListener::bind(&path))
        }
        bound => bound,
    }?;
    Ok((listener, Unlink(is_file.then_some(path), Process::current())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_a_file_has_one_listener_and_can_be_used_again() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let (_entered, folder) = (runtime.enter(), tempfile::tempdir().unwrap());
        let path = folder.path().join("meeting");
        // As after a kill, the file outlives this listener.
        drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
        let first = bind(path.clone()).unwrap();
        assert_eq!(bind(path.clone()).map(drop).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        assert!(path.exists());
        drop(first);
        assert!(!path.exists());
    }
}
