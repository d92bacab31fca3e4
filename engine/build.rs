//! Builds the shim over Gloo, which has only a C++ interface.

fn main() {
    println!("cargo::rerun-if-changed=src/library/gloo/shim.cc");
    #[cfg(feature = "gloo")]
    gloo();
}

#[cfg(feature = "gloo")]
fn gloo() {
    println!("cargo::rerun-if-env-changed=GLOO_DIR");
    let mut shim = cc::Build::new();
    if let Some(folder) = std::env::var_os("GLOO_DIR").map(std::path::PathBuf::from) {
        shim.include(folder.join("include"));
        println!("cargo::rustc-link-search={}", folder.join("lib").display());
    }
    shim.cpp(true).std("c++17").warnings(false).file("src/library/gloo/shim.cc");
    if let Err(error) = shim.try_compile("rankwise_gloo") {
        println!(
            "cargo::error=the feature `gloo` needs Gloo (Debian: libgloo-dev), or GLOO_DIR: {error}"
        );
    }
    println!("cargo::rustc-link-lib=gloo");
}
