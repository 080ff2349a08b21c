//! Builds the libraries that `cargo install` leaves out, for `src/bundle.rs` to carry.
//!
//! A checkout's `.cargo/config.toml` turns this off: there, `cargo xtask dist` lays them out.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-env-changed=MARGAY_BUNDLE");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let archive = out.join("bundle.tar.gz");
    if env::var_os("MARGAY_BUNDLE").is_some_and(|value| value == "0") {
        return fs::write(archive, "").expect("OUT_DIR is writable");
    }
    for sources in [
        "abi",
        "bench",
        "control",
        "cpu-device",
        "guest-driver",
        "wire",
        "xtask",
    ] {
        println!("cargo::rerun-if-changed=../{sources}");
    }
    let is_unoptimized = env::var_os("PROFILE").is_some_and(|profile| profile == "debug");
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets it"));
    cargo.args(["run", "--package=xtask", "--", "bundle"]);
    cargo.arg(archive).current_dir("..");
    // The outer build holds the lock on its own folder.
    cargo.env("CARGO_TARGET_DIR", out.join("target"));
    cargo.env("CARGO_BUILD_BUILD_DIR", out.join("target"));
    cargo.env("CARGO_INCREMENTAL", "0");
    cargo.env("MARGAY_UNOPTIMIZED", u8::from(is_unoptimized).to_string());
    let status = cargo.status().expect("cargo can be run");
    assert!(status.success(), "cannot build Margay's libraries");
}
