//! Finds NVIDIA's libraries where a system, a toolkit or pip has put them.

use std::ffi::OsString;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use libloading::Library;

use crate::error;

/// Where pip's wheels keep them: those of CUDA 13 share a folder, and the others have one each.
const WHEEL_FOLDERS: [&str; 3] = ["nvidia/cu13/lib", "nvidia/cublas/lib", "nvidia/nccl/lib"];
/// Python is given up on after this long.
const PYTHON_TIMEOUT: Duration = Duration::from_secs(10);

/// Declares a struct of a library's functions, with `of` to look them all up.
macro_rules! functions {
    ($visibility:vis struct $name:ident { $($field:ident = $symbol:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        $visibility struct $name {
            $($visibility $field: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: libloading::Library,
        }

        impl $name {
            fn of(library: libloading::Library) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: these are the types in the library's header, and it is kept beside them.
                    $($field: *unsafe { library.get(stringify!($symbol).as_bytes()) }
                        .map_err(|_| concat!("it has no ", stringify!($symbol)))?,)*
                    _library: library,
                })
            }
        }
    };
}
pub(crate) use functions;

/// Opens the first of `names` on the library path, or else in `CUDA_HOME`, or else in the folders of the
/// active Python's packages. The error is the loader's.
pub(crate) fn open(names: &[&str]) -> Result<Library, String> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    let toolkits = toolkits.filter(|home| !home.is_empty());
    let toolkits =
        toolkits.flat_map(|home| ["lib64", "lib"].map(|it| PathBuf::from(&home).join(it)));
    let wheels = std::iter::once_with(python_path).flatten();
    let wheels = wheels.flat_map(|packages| WHEEL_FOLDERS.map(|it| packages.join(it)));
    let files =
        toolkits.chain(wheels).flat_map(|folder| names.iter().map(move |it| folder.join(it)));
    let files = files.filter(|file| file.exists()).map(OsString::from);
    let mut failure = String::new();
    for path in names.iter().map(OsString::from).chain(files) {
        // SAFETY: the initializers of NVIDIA's libraries are sound to run at any time.
        match unsafe { Library::new(&path) } {
            Ok(library) => return Ok(library),
            Err(cause) => failure = error::with_sources(&cause),
        }
    }
    Err(failure)
}

/// The `sys.path` of the `python3` on the `PATH`, less the working folder, or nothing if there is none.
fn python_path() -> Vec<PathBuf> {
    let mut command = Command::new("python3");
    command.args(["-c", "import sys; print(*sys.path, sep='\\n')"]);
    let Ok(mut python) =
        command.stdin(Stdio::null()).stderr(Stdio::null()).stdout(Stdio::piped()).spawn()
    else {
        return Vec::new();
    };
    let start = Instant::now();
    while matches!(python.try_wait(), Ok(None)) {
        if start.elapsed() > PYTHON_TIMEOUT {
            let _ = python.kill().and_then(|()| python.wait());
            return Vec::new();
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let mut text = String::new();
    let _ = python.stdout.take().map(|mut output| output.read_to_string(&mut text));
    text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}
