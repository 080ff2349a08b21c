//! Seeded random programs give the same results through Margay as on the driver alone.

use std::time::Duration;

use margay_tests::{Job, Place, Program, Result, Runner, stress};

fn compare(seeds: usize) -> Result<()> {
    let program = Program::new("driver/random.cpp").flags(["-cudart", "none"]);
    let job = Job::new(program.build()?)
        .env("RANDOM_SEEDS", &seeds.to_string())
        // A seed takes a tenth of a second, so only a hang reaches this.
        .timeout(Duration::from_secs(180 + seeds as u64));
    let digests = |place| -> Result<Vec<String>> {
        let output = Runner::new(place, 1)?.run(&job)?.passed()?.stdout;
        let lines = output.lines().filter(|line| line.starts_with("digest "));
        Ok(lines.map(str::to_owned).collect())
    };
    let native = digests(Place::Native)?;
    assert_eq!(native.len(), seeds);
    assert_eq!(digests(Place::Margay)?, native);
    Ok(())
}

#[test]
fn digests_through_margay_equal_native_ones() -> Result<()> {
    compare(10)
}

#[test]
#[ignore = "it takes about a minute"]
fn digests_of_many_seeds_equal_native_ones() -> Result<()> {
    compare(stress::length(150, 1500) as usize)
}
