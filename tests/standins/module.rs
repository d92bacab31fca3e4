//! Loads a module: the names and parameters come from its PTX, and the code from the kernels' source.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::Library;

use crate::kernels::Kernel;
use crate::{broken, require};

const HERE: &str = env!("CARGO_MANIFEST_DIR");

pub struct Module(BTreeMap<String, Kernel>);

/// A number that follows `directive`, with its dot left out.
pub(crate) fn number_after(ptx: &str, directive: &str) -> i32 {
    let found =
        ptx.lines().find_map(|line| line.strip_prefix(directive)?.replace('.', "").parse().ok());
    found.unwrap_or_else(|| broken("the PTX has no version or no target"))
}

impl Module {
    pub(crate) fn load(ptx: &str) -> Self {
        let entries =
            ptx.split(".visible .entry ").skip(1).map(|entry| entry.split_once('(').unwrap());
        let entries = Vec::from_iter(entries);
        // SAFETY: the library has only our own initializers.
        let library = unsafe { Library::new(compile(entries.iter().map(|(name, _)| *name))) };
        let library = Box::leak(Box::new(library.unwrap()));
        let kernel = |(name, rest): (&str, &str)| {
            // SAFETY: these are the types in runtime.h, and the library is never unloaded.
            let (letters, run, begin_block) = unsafe {
                let letters =
                    library.get::<extern "C" fn() -> *const c_char>(format!("letters_of_{name}"));
                let (run, begin) =
                    (library.get(format!("run_{name}")), library.get("standin_begin_block"));
                (CStr::from_ptr(letters.unwrap()()).to_bytes(), *run.unwrap(), *begin.unwrap())
            };
            let (parameters, body) = rest.split_once(')').unwrap();
            let sizes = parameters.split(',').map(|it| if it.contains("64 ") { 8 } else { 4 });
            let sizes = Vec::from_iter(sizes);
            let declared = letters.iter().map(|&letter| if letter == b'4' { 4 } else { 8 });
            require(declared.eq(sizes.iter().copied()), "the PTX is not made from these kernels");
            let most =
                body.split(".maxntid ").nth(1).and_then(|it| it.split(',').next()?.parse().ok());
            let most_threads = most.unwrap_or(1024);
            (
                name.to_owned(),
                Kernel { name: name.to_owned(), sizes, letters, most_threads, run, begin_block },
            )
        };
        Self(entries.into_iter().map(kernel).collect())
    }

    pub(crate) fn kernel(&self, name: &str) -> Option<&Kernel> {
        self.0.get(name)
    }
}

/// Builds the kernels as a library, unless the same sources have been built before.
fn compile<'a>(names: impl Iterator<Item = &'a str>) -> PathBuf {
    let (here, root) = (Path::new(HERE), Path::new(HERE).join("../.."));
    let kernels = std::env::var_os("STANDIN_KERNELS");
    let kernels =
        kernels.map_or_else(|| root.join("engine/src/compute/cuda/kernels"), PathBuf::from);
    let entries = String::from_iter(names.map(|name| format!("ENTRY({name})\n")));
    let mut files = Vec::from_iter(kernels.read_dir().unwrap().map(|file| file.unwrap().path()));
    files.sort();
    files.extend(["runtime.h", "runtime.cc", "module.rs"].map(|file| here.join(file)));
    let mut hasher = DefaultHasher::new();
    (&entries, Vec::from_iter(files.iter().map(|file| std::fs::read(file).unwrap())))
        .hash(&mut hasher);

    let folder = root.join(format!("target/standins/kernels-{:016x}", hasher.finish()));
    std::fs::create_dir_all(&folder).unwrap();
    let lock = std::fs::File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join("kernels.so").exists() {
        std::fs::write(
            folder.join("entries.cc"),
            format!("#include \"runtime.h\"\n#include \"all.cu\"\n{entries}"),
        )
        .unwrap();
        let compile = |flags: &str, source: &Path| {
            let mut command = Command::new("g++");
            // The PTX has no fused multiply-adds either. Vector loads would pass for misaligned ones.
            command.args(
                "-std=c++17 -O2 -fPIC -fvisibility=hidden -ffp-contract=off -fno-tree-vectorize"
                    .split(' '),
            );
            command.args(flags.split(' ')).arg("-I").arg(here).arg("-I").arg(&kernels).arg(source);
            let status = command.current_dir(&folder).status();
            require(status.is_ok_and(|it| it.success()), "g++ could not compile the kernels");
        };
        compile(
            "-c -fsanitize=thread --param=tsan-instrument-func-entry-exit=0",
            "entries.cc".as_ref(),
        );
        compile("-shared -Wl,-z,defs -o unfinished.so entries.o", &here.join("runtime.cc"));
        std::fs::rename(folder.join("unfinished.so"), folder.join("kernels.so")).unwrap();
    }
    folder.join("kernels.so")
}
