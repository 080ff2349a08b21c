//! Tests of the machine through its public interface. Single instructions have file tests instead.

mod faults;
mod fuzz;
mod loading;
mod loops;
mod matrices;
mod programs;
mod system;
mod textures;

use margay_ptx_machine::{Geometry, LaunchError, LoadError, Module, Program, Source, Standalone};

const HEADER: &str = ".version 7.8\n.target sm_80\n.address_size 64\n";

/// Links texts, each of which gets the three lines of a header.
fn link(texts: &[&str]) -> Result<Program, LoadError> {
    let texts: Vec<_> = texts.iter().map(|text| format!("{HEADER}{text}")).collect();
    let sources = texts.iter().map(|text| Source {
        name: "test.ptx",
        text: text.as_bytes(),
    });
    Program::link(&sources.collect::<Vec<_>>())
}

/// The kernel `k`, with its two arguments in `%a` and `%b`, and `%tid.x` in `%t`. The body starts
/// on the text's first line.
fn kernel(body: &str) -> String {
    format!(
        ".visible .entry k(.param .u64 a, .param .u64 b) {{ \
         .reg .u64 %a, %b, %w<8>; .reg .b32 %t, %r<32>; .reg .pred %p<4>; \
         ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; mov.u32 %t, %tid.x; {body} }}"
    )
}

fn load(device: &Standalone, text: &str) -> Module {
    device.load(link(&[text]).unwrap_or_else(|error| panic!("{error}")))
}

/// Runs one block of [`kernel`].
fn run(
    device: &Standalone,
    body: &str,
    threads: u32,
    arguments: [u64; 2],
) -> Result<(), LaunchError> {
    device.run(
        &load(device, &kernel(body)),
        "k",
        Geometry::new(1, threads),
        &arguments,
    )
}
