//! The threads of a node that stand for one remote client. To its worker they are a local one.

pub mod pump;
pub mod queue;
mod requests;

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::thread::{self, Scope};
use std::time::Duration;

use margay_control::{Bounce, Control, Socket, sealed_file};
use margay_node::Worker;
use margay_wire::codec::{Message, Reader};
use margay_wire::handshake::{Answer, Hello};
use parking_lot::{Mutex, RwLock};
use pump::{GatewayPump, News};
pub use requests::Exports;
use requests::{Failure, Requests};

use crate::far::ferry::Berth;
use crate::frame::{Ask, Asker};
use crate::line::{Line, Pump};
use crate::link::{Carrier, Grant, LinkError, Moves};
use crate::mailbox::{Postbox, mailbox};
use crate::regions::Regions;

/// A relay's starter has its own deadline for a pause, and ends the link when that passes.
const PAUSE_DEADLINE: Duration = Duration::from_secs(24 * 60 * 60);

/// One remote client's worker, and what its threads share.
struct Gateway<'a> {
    worker: &'a Worker,
    control: &'a Control,
    bounce: Bounce,
    berth: Berth,
    postbox: Postbox<News>,
    regions: Arc<RwLock<Regions<Grant>>>,
    is_paused: Arc<AtomicBool>,
    /// What made another thread than the pump end the worker.
    fault: Mutex<Option<LinkError>>,
}

/// Serves a client until the link or the worker fails, kills the worker, and returns what failed.
pub fn serve(
    (line, carrier): (&mut Line, Box<dyn Carrier>),
    (worker, control): (&Worker, &Control),
    bounce: Bounce,
    (exports, berth): (&Exports, Berth),
) -> Result<Infallible, LinkError> {
    let (postbox, mailbox) = mailbox()?;
    let gateway = &Gateway {
        worker,
        control,
        bounce,
        berth,
        postbox,
        regions: Arc::default(),
        is_paused: Arc::default(),
        fault: Mutex::default(),
    };
    let requests = Requests::new(control, &gateway.postbox, &gateway.regions, exports)?;
    let Err(error): Result<Infallible, _> = thread::scope(|scope| {
        let ((to_control, asks), (to_supervision, orders)) = (mpsc::channel(), mpsc::channel());
        let (servers, is_paused) = ([to_control, to_supervision], &gateway.is_paused);
        let mut pump = GatewayPump::new(line, mailbox, servers, worker.as_fd(), is_paused);
        spawn(scope, "requests", move || {
            gateway.serve_requests(scope, asks, requests, carrier);
        })?;
        spawn(scope, "supervision", move || gateway.supervise(orders))?;
        let error = pump.run();
        // Every other thread waits for the worker or for the pump, so this ends them all.
        worker.kill();
        Err(error)
    });
    Err(match error {
        LinkError::WorkerEnded => gateway.fault.lock().take().unwrap_or(error),
        _ => error,
    })
}

fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() + Send + 'scope,
) -> std::io::Result<()> {
    let builder = thread::Builder::new().name(name.to_owned());
    builder.spawn_scoped(scope, work).map(drop)
}

impl Gateway<'_> {
    /// Ends the worker, and so the pump.
    fn fail(&self, fault: LinkError) {
        self.fault.lock().get_or_insert(fault);
        self.worker.kill();
    }

    fn answer(&self, asker: Asker, outcome: Result<Vec<u8>, Failure>) {
        let outcome = outcome.map_err(|error| error.to_string());
        self.postbox.post(News::Answer(asker, outcome));
    }

    fn serve_requests<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        asks: mpsc::Receiver<Ask>,
        mut requests: Requests<'_>,
        carrier: Box<dyn Carrier>,
    ) {
        let mut carrier = Some(carrier);
        for ask in asks {
            let outcome = match (carrier.take(), ask) {
                (None, ask) => requests.carry_out(ask),
                (Some(carrier), Ask::Hello(hello)) => self.greet(scope, &hello, carrier),
                (Some(_), _) => {
                    let fault = margay_wire::codec::Malformed::Impossible("first request");
                    return self.fail(fault.into());
                }
            };
            self.answer(Asker::Control, outcome);
        }
    }

    /// Passes the hello on and, if the worker welcomes it, starts moving bulk data.
    fn greet<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        hello: &[u8],
        carrier: Box<dyn Carrier>,
    ) -> Result<Vec<u8>, Failure> {
        let answer = self.control.hello(hello)?;
        if Answer::decode(&mut Reader::new(&answer))? != Answer::Welcome {
            return Ok(answer);
        }
        // A worker that has no mover would take the stand-in's zeros for the client's bytes.
        self.start_moves(scope, carrier)
            .inspect_err(|_| self.worker.kill())?;
        // A client with no other site has no use for a ferry.
        if Hello::parse(hello)?
            .seat
            .is_some_and(|seat| seat.count() > 1)
        {
            let (ours, theirs) = Socket::pair()?;
            self.berth.start(ours)?;
            self.control.open_ferry(&theirs)?;
        }
        Ok(answer)
    }

    fn start_moves<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        carrier: Box<dyn Carrier>,
    ) -> Result<(), Failure> {
        let file = sealed_file("margay-bounce", self.bounce.file_len() as u64)?;
        let mover = self.control.open_mover(self.bounce, file.as_fd())?;
        let (regions, is_paused) = (Arc::clone(&self.regions), Arc::clone(&self.is_paused));
        let moves = Moves::new(mover, self.bounce, file.as_fd(), regions, is_paused)?;
        Ok(spawn(scope, "carrier", move || {
            self.fail(carrier.run(&moves));
        })?)
    }

    fn supervise(&self, orders: mpsc::Receiver<Ask>) {
        for order in orders {
            let outcome = match order {
                Ask::Quiesce => self.worker.pause(PAUSE_DEADLINE),
                _ => self.worker.resume(),
            };
            let outcome = outcome.map(|()| Vec::new()).map_err(Into::into);
            self.answer(Asker::Supervision, outcome);
        }
    }
}
