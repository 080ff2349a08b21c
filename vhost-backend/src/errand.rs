//! A client's own thread, which makes the calls that can take long.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use margay_control::QueueBells;

use crate::host::{Control, Failure, Tenant, Worker};
use crate::memory::Stretch;
use crate::reactor::{Mailbox, Serial};

/// A request that has passed every check.
#[derive(Debug)]
pub enum Errand {
    Hello(Vec<u8>),
    Map(Range<u64>, Vec<Stretch>),
    Unmap(Range<u64>),
    OpenQueue { number: u32, address: u64 },
    Export { number: u32, ticket: u64 },
    Import(Arc<OwnedFd>),
}

/// An errand that succeeded.
#[derive(Debug)]
pub enum Done {
    Greeted(Vec<u8>),
    Mapped,
    Unmapped(Range<u64>),
    QueueOpened {
        number: u32,
        address: u64,
        bells: QueueBells,
    },
    Exported {
        number: u32,
        descriptor: OwnedFd,
    },
    Imported {
        ticket: u64,
    },
}

/// From a client's thread to the device's.
pub enum Report {
    /// Comes first, if at all.
    Started(Box<dyn Worker>),
    /// Comes once for each errand.
    Finished(Result<Done, Failure>),
}

/// Starts a thread that starts a worker and runs errands for as long as the sender lives.
pub fn spawn(
    client: Serial,
    tenant: Arc<dyn Tenant>,
    mailbox: Mailbox,
) -> io::Result<mpsc::Sender<Errand>> {
    let (sender, errands) = mpsc::channel();
    thread::Builder::new()
        .name(format!("client-{client}"))
        .spawn(move || {
            let mut control = tenant.start_worker().map(|(worker, control)| {
                mailbox.report(client, Report::Started(worker));
                control
            });
            for errand in errands {
                let outcome = match &mut control {
                    Ok(control) => run(control.as_mut(), errand),
                    Err(failure) => Err(failure.clone()),
                };
                mailbox.report(client, Report::Finished(outcome));
            }
        })?;
    Ok(sender)
}

fn run(control: &mut dyn Control, errand: Errand) -> Result<Done, Failure> {
    match errand {
        Errand::Hello(greeting) => control.hello(&greeting).map(Done::Greeted),
        Errand::Map(range, stretches) => map(control, range, &stretches),
        Errand::Unmap(range) => control
            .unmap(range.start, range.end - range.start)
            .map(|()| Done::Unmapped(range)),
        Errand::OpenQueue { number, address } => {
            control.open_queue(address).map(|bells| Done::QueueOpened {
                number,
                address,
                bells,
            })
        }
        Errand::Export { number, ticket } => control
            .export(ticket)
            .map(|descriptor| Done::Exported { number, descriptor }),
        Errand::Import(descriptor) => control
            .import(descriptor.as_fd())
            .map(|ticket| Done::Imported { ticket }),
    }
}

/// All or nothing: the guest reuses the pages of a map that was refused.
fn map(
    control: &mut dyn Control,
    range: Range<u64>,
    stretches: &[Stretch],
) -> Result<Done, Failure> {
    let mut address = range.start;
    for stretch in stretches {
        if let Err(failure) = control.map(address, stretch.file.as_fd(), &stretch.extents) {
            let undone = control.unmap(range.start, range.end - range.start);
            return Err(
                undone.map_or_else(|stuck| Failure::Broken(stuck.to_string()), |()| failure)
            );
        }
        address += stretch.len();
    }
    Ok(Done::Mapped)
}
