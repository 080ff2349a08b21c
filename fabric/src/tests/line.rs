//! Heartbeats, on a clock that the test sets.

use std::time::{Duration, Instant};

use super::wires;
use crate::frame::Frame;
use crate::line::Line;
use crate::link::{LinkError, Wire};

fn line() -> (Line, Wire, impl Fn(u64) -> Instant) {
    let [ours, theirs] = wires();
    let (line, start) = (Line::new(Box::new(ours), None), Instant::now());
    (line, theirs, move |seconds| {
        start + Duration::from_secs(seconds)
    })
}

fn listen(line: &mut Line, now: Instant) -> Result<bool, LinkError> {
    line.receive(now, |frame| panic!("{frame:?} came"))
}

#[test]
fn silence_is_an_error_with_a_second_to_spare_of_ten() {
    let (mut line, _theirs, at) = line();
    assert!(matches!(listen(&mut line, at(5)), Ok(false)));
    assert!(matches!(listen(&mut line, at(9)), Err(LinkError::Silent)));
}

#[test]
fn what_came_while_this_end_was_held_up_is_no_silence() {
    let (mut line, theirs, at) = line();
    let mut theirs = Line::new(Box::new(theirs), None);
    theirs.flush(at(2)).unwrap();
    line.sleep([], None, drop).unwrap();
    assert!(matches!(listen(&mut line, at(60)), Ok(false)));
    assert!(matches!(listen(&mut line, at(65)), Ok(false)));
}

#[test]
fn a_paused_line_neither_sends_nor_misses_heartbeats() {
    let (mut line, mut theirs, at) = line();
    line.set_paused(true);
    line.flush(at(3600)).unwrap();
    assert!(matches!(listen(&mut line, at(3600)), Ok(false)));
    drop(line);
    assert!(matches!(
        theirs.receive_all(&mut [0]),
        Err(LinkError::Closed)
    ));
}

#[test]
fn answers_that_nobody_reads_do_not_pile_up() {
    let (mut line, _theirs, at) = line();
    let mut answer = || {
        Frame::Farewell(&[0; 4096]).encode(line.outbox());
        line.flush(at(0))
    };
    assert!((0..100_000).any(|_| matches!(answer(), Err(LinkError::Failed(_)))));
}
