//! `cargo xtask coverage`: writes docs/coverage.md from the call tables and the tests' traces.

mod functions;
mod libraries;
mod page;
mod reach;

use std::fs;

use anyhow::{Result, ensure};
use margay_tests::repository;

use reach::Traces;

const PAGE: &str = "docs/coverage.md";

fn current_page() -> Result<String> {
    let traces = Traces::gather()?;
    Ok(page::render(
        &functions::of_driver(&traces),
        &functions::of_runtime(&traces),
    ))
}

/// Writes the page.
pub fn write() -> Result<()> {
    fs::write(repository().join(PAGE), current_page()?)?;
    println!("Wrote {PAGE}");
    Ok(())
}

/// Fails unless the page is what [`write`] would make it.
pub fn check() -> Result<()> {
    let (written, current) = (
        fs::read_to_string(repository().join(PAGE))?,
        current_page()?,
    );
    let is_new = |line: &&str| !written.lines().any(|old| old == *line);
    let news: Vec<_> = current.lines().filter(is_new).collect();
    ensure!(
        written == current,
        "{PAGE} is out of date; `cargo xtask coverage` would write:\n{}",
        news.join("\n")
    );
    Ok(())
}
