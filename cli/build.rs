//! Sets `cfg(host)` for a binary that runs nodes, and provides the guest agent that it embeds, as the
//! path in `AENV_GUEST_AGENT`.
//!
//! The agent has to run in images with any libc or none, so it is linked statically. Cargo cannot
//! give one package of a build its own link flags, hence the second Cargo.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";
const SOURCES: [&str; 7] =
    ["guest", "lib/context", "lib/fs", "lib/protocol", "lib/vfork", "Cargo.toml", "Cargo.lock"];

fn main() {
    println!("cargo::rustc-check-cfg=cfg(host)");
    let is_linux = env::var_os("CARGO_CFG_TARGET_OS").is_some_and(|os| os == "linux");
    if !is_linux || env::var_os("CARGO_FEATURE_HOST").is_none() {
        return println!("cargo::rerun-if-changed=build.rs");
    }
    assert!(
        env::var_os("CARGO_CFG_TARGET_ARCH").is_some_and(|arch| arch == "x86_64"),
        "nodes run on x86-64 only: build the client alone, with --no-default-features"
    );
    println!("cargo::rustc-cfg=host");
    println!("cargo::rerun-if-env-changed=AENV_GUEST_AGENT");
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let agent = match env::var_os("AENV_GUEST_AGENT").filter(|path| !path.is_empty()) {
        Some(path) => ready_agent(workspace.join(path)),
        None => build_agent(&workspace),
    };
    println!("cargo::rustc-env=AENV_GUEST_AGENT={}", agent.display());
}

fn ready_agent(path: PathBuf) -> PathBuf {
    assert!(
        path.is_file(),
        "AENV_GUEST_AGENT names {}, which is not a file: unset it to build the agent",
        path.display()
    );
    println!("cargo::rerun-if-changed={}", path.display());
    path
}

fn build_agent(workspace: &Path) -> PathBuf {
    for source in SOURCES {
        let source = workspace.join(source);
        println!("cargo::rerun-if-changed={}", source.display());
    }
    // OUT_DIR is <target>/<profile>/build/<package>/out. All profiles share one agent.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let target = out_dir.ancestors().nth(4).expect("OUT_DIR is in target");
    let target_dir = target.join("guest");

    let status = Command::new(env::var_os("CARGO").expect("Cargo sets CARGO"))
        .current_dir(workspace)
        .args(["build", "--locked", "--package", "aenv-guest"])
        .args(["--profile", "guest", "--target", TARGET])
        // The outer Cargo holds the lock on its own directories.
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CLIPPY_ARGS")
        .status()
        .expect("cannot run Cargo for the guest agent");
    assert!(status.success(), "building the guest agent failed");
    target_dir.join(TARGET).join("guest/aenv-guest")
}
