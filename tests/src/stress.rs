//! How long the stress tests run.

use std::env;

/// The variable by which `cargo xtask stress` asks for this fraction of the full length.
pub const SCALE_VARIABLE: &str = "MARGAY_STRESS";
/// The variable that gives the random tests another seed.
pub const SEED_VARIABLE: &str = "MARGAY_SEED";

/// A count of rounds, seconds or bytes: `short`, or under stress the part of `full` asked for.
///
/// # Panics
/// If the scale is no number.
pub fn length(short: u32, full: u32) -> u32 {
    let scale = env::var(SCALE_VARIABLE).map_or(0.0, |scale| scale.parse().expect("a number"));
    #[expect(clippy::cast_possible_truncation, reason = "it is rounded on purpose")]
    short.max((f64::from(full) * scale).round() as u32)
}

/// A generator that gives the same numbers in each run with the same seed.
///
/// # Panics
/// If the seed is no number.
pub fn random(stream: u64) -> fastrand::Rng {
    let seed: u64 = env::var(SEED_VARIABLE).map_or(0, |seed| seed.parse().expect("a number"));
    fastrand::Rng::with_seed(seed.rotate_left(32) ^ stream)
}
