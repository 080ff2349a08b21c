//! A group of clients that may share memory with each other, and with nobody else.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use margay_abi::Status;
use margay_control::{Control, Incoming, Reply, Socket};
use margay_wire::codec::Message;
use margay_wire::handshake::Answer;
use parking_lot::Mutex;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::authority::Tenancy;
use crate::connection::Connection;
use crate::node::Place;
use crate::{Applicant, Gpu, Refusal, Worker};

/// How long a refused client gets to say hello, and so to learn why.
const HELLO_LIMIT: Duration = Duration::from_secs(1);

/// One boot of a VM, one `margay run`, or the clients of one remote backend.
///
/// The errors of its methods hold a [`Refusal`].
#[derive(Clone, Debug)]
pub struct Tenant(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    place: Place,
    applicant: Applicant,
    admission: Mutex<Option<Admission>>,
}

#[derive(Clone, Debug)]
enum Admission {
    Here(Arc<Tenancy>),
    There(Arc<Connection>, Vec<Gpu>),
}

impl Tenant {
    pub(crate) fn new(place: Place, applicant: Applicant) -> Self {
        Self(Arc::new(Shared {
            place,
            applicant,
            admission: Mutex::new(None),
        }))
    }

    /// Applies if it has not yet, or if the node has been restarted since.
    fn admission(&self) -> Result<Admission, Refusal> {
        let Shared {
            place,
            applicant,
            admission,
        } = &*self.0;
        let mut admission = admission.lock();
        admission.take_if(|old| matches!(old, Admission::There(node, _) if node.is_lost()));
        let current = match (admission.take(), place) {
            (Some(current), _) => current,
            (None, Place::Here(authority)) => {
                Admission::Here(authority.admit(applicant.clone(), None)?)
            }
            (None, Place::Socket(path)) => {
                let (connection, welcome) = Connection::open(path, applicant)?;
                Admission::There(Arc::new(connection), welcome.gpus)
            }
        };
        Ok(admission.insert(current).clone())
    }

    /// The GPUs that it was admitted to, in the order in which its clients see them.
    pub fn gpus(&self) -> Result<Vec<Gpu>, Refusal> {
        Ok(match self.admission()? {
            Admission::Here(tenancy) => tenancy.gpus.clone(),
            Admission::There(_, gpus) => gpus,
        })
    }

    /// Starts a worker for a client in a VM, and returns it with its control socket.
    pub fn start_worker(&self) -> io::Result<(Worker, Control)> {
        let (ours, theirs) = Socket::pair()?;
        Ok((self.start(theirs)?, Control::new(ours)))
    }

    /// Starts a worker for the client at the other end of `control`, or tells the client why not.
    pub fn start_worker_on(&self, control: Socket) -> io::Result<Worker> {
        let spare = control.as_fd().try_clone_to_owned()?;
        self.start(control).map_err(|refusal| {
            // The client may have gone.
            let _ = refuse(spare.into(), &refusal);
            refusal.into()
        })
    }

    fn start(&self, control: Socket) -> Result<Worker, Refusal> {
        let (id, pidfd, leash) = match self.admission()? {
            Admission::Here(tenancy) => tenancy.start_worker(control)?,
            Admission::There(connection, _) => connection.start_worker(&control)?,
        };
        Ok(Worker::new(id, pidfd, leash))
    }
}

/// Answers a client's hello in a worker's place.
pub fn refuse(
    control: Socket,
    refusal: &dyn std::fmt::Display,
) -> Result<(), margay_control::Error> {
    set_socket_timeout(&control, Timeout::Recv, Some(HELLO_LIMIT))?;
    let client = Incoming::new(control);
    client.next()?;
    let answer = Answer::Refused {
        status: Status::DEVICE_UNAVAILABLE,
        reason: refusal.to_string(),
    };
    client.answer(Ok(Reply {
        bytes: answer.to_bytes(),
        fds: Vec::new(),
    }))
}
