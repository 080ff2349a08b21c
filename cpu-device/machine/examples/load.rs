//! Loads each PTX file that is named, and prints why any is refused.

use std::process::ExitCode;

use margay_ptx_machine::{Program, Source};

fn main() -> std::io::Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for name in std::env::args().skip(1) {
        let text = std::fs::read(&name)?;
        let text = text.strip_suffix(&[0]).unwrap_or(&text);
        if let Err(error) = Program::link(&[Source { name: &name, text }]) {
            eprintln!("{error}");
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
