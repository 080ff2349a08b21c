//! Keeps other people's text inert, and their noise out of the log.

use std::fmt::Display;
use std::time::{Duration, Instant};

/// The longest name of a tenant, in bytes.
pub(crate) const MAX_NAME_LEN: usize = 128;
/// How many lines a source may log at once.
const BURST: u32 = 50;
/// How long it takes a source to earn another line.
const LINE_EVERY: Duration = Duration::from_secs(10);

/// Whether a character could steer a terminal, break a line, or reorder or hide what is around it.
fn is_active(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
}

/// The text, with a replacement for each character that would be more than text.
pub fn inert(text: &str) -> String {
    text.replace(is_active, "\u{fffd}")
}

/// Whether a tenant can have this name.
pub fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&text.len()) && !text.contains(is_active) && text.trim() == text
}

/// Bounds the lines that one source adds to the log. `MARGAY_LOG=debug` lifts the bound.
#[derive(Debug)]
pub struct Throttle {
    allowance: u32,
    earned_at: Instant,
    dropped: u64,
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            allowance: BURST,
            earned_at: Instant::now(),
            dropped: 0,
        }
    }
}

impl Throttle {
    /// Takes one line of the allowance, and returns how many were dropped since the last.
    fn take(&mut self, now: Instant) -> Option<u64> {
        let earned = (now - self.earned_at).as_secs() / LINE_EVERY.as_secs();
        if earned > 0 {
            let earned = u32::try_from(earned).unwrap_or(BURST).min(BURST);
            self.allowance = (self.allowance + earned).min(BURST);
            self.earned_at = now;
        }
        if self.allowance == 0 {
            self.dropped += 1;
            return None;
        }
        self.allowance -= 1;
        Some(std::mem::take(&mut self.dropped))
    }

    /// Whether it has earned its whole allowance back, and so is as good as a new one.
    pub(crate) fn is_rested(&self) -> bool {
        self.earned_at.elapsed() >= LINE_EVERY * (BURST - self.allowance)
    }

    /// The line to log, unless the source has had its fill.
    pub fn pass(&mut self, line: impl Display) -> Option<String> {
        let dropped = match log::log_enabled!(log::Level::Debug) {
            true => 0,
            false => self.take(Instant::now())?,
        };
        let line = inert(&line.to_string());
        Some(match (dropped, self.allowance) {
            (1.., _) => format!("{line} (after {dropped} dropped lines)"),
            (0, 0) => format!("{line} (more lines are dropped for now, unless MARGAY_LOG=debug)"),
            _ => line,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_reordering_marks_become_text() {
        assert_eq!(
            inert("a\x1b[2J\n\u{9b}\u{202e}é"),
            "a\u{fffd}[2J\u{fffd}\u{fffd}\u{fffd}é"
        );
        assert!(is_name("Zoë's \"VM\"") && !is_name("") && !is_name("a\nb") && !is_name(" a"));
    }

    #[test]
    fn a_flood_is_cut_short_and_then_counted() {
        let mut throttle = Throttle::default();
        let start = throttle.earned_at;
        assert_eq!((0..1000).filter_map(|_| throttle.take(start)).count(), 50);
        assert_eq!(throttle.take(start + LINE_EVERY), Some(950));
        assert_eq!(throttle.take(start + LINE_EVERY), None);
    }
}
