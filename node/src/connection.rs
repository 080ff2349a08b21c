//! Both ends of a tenant's connection to `margay node`.

use std::fmt::Display;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use margay_control::{Error, Socket};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{Shutdown, shutdown};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::authority::Authority;
use crate::protocol::{self, Admitted, Application, Request, Started, VERSION, Welcome};
use crate::{Applicant, Gpu, Hold, Origin, Petition, Refusal, Rejection, Verdict};

/// How long either end waits for a message that is due.
const PATIENCE: Duration = Duration::from_secs(30);

/// The tenant's end.
#[derive(Debug)]
pub struct Connection {
    path: PathBuf,
    socket: Socket,
    turn: Mutex<()>,
}

fn unreachable(path: &Path, cause: impl Display) -> Refusal {
    Refusal::Failed(format!(
        "cannot reach the node at {path:?} ({cause}): check that `margay node` is running with that socket, and that this user may write to it"
    ))
}

impl Connection {
    pub fn open(path: &Path, applicant: &Applicant) -> Result<(Self, Welcome), Refusal> {
        let (connection, admitted) = Self::apply::<Admitted>(path, applicant, None)?;
        Ok((connection, admitted?))
    }

    fn apply<T: DeserializeOwned>(
        path: &Path,
        applicant: &Applicant,
        petition: Option<Petition>,
    ) -> Result<(Self, T), Refusal> {
        let socket = Socket::connect(path).map_err(|error| unreachable(path, error))?;
        set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE)).map_err(std::io::Error::from)?;
        let connection = Self {
            path: path.to_owned(),
            socket,
            turn: Mutex::new(()),
        };
        let application = Application {
            version: VERSION,
            applicant,
            petition,
        };
        let answer = connection.ask(&application, None)?.0;
        Ok((connection, answer))
    }

    /// Whether the node has hung up.
    pub fn is_lost(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    pub fn start_worker(&self, control: &Socket) -> Result<(u32, OwnedFd, Socket), Refusal> {
        let (started, fds) = self.ask::<Started>(&Request::StartWorker, Some(control))?;
        let id = started?;
        let [pidfd, leash] = fds
            .try_into()
            .map_err(|_| unreachable(&self.path, "it sent no worker"))?;
        Ok((id, pidfd, leash.into()))
    }

    fn ask<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        with: Option<&Socket>,
    ) -> Result<(T, Vec<OwnedFd>), Refusal> {
        let _turn = self.turn.lock();
        let answer = protocol::send(&self.socket, request, with.map(AsFd::as_fd).as_slice())
            .and_then(|()| protocol::receive(&self.socket));
        answer.map_err(|error| {
            // A late answer must not pass for that of the next request.
            let _ = shutdown(&self.socket, Shutdown::Both);
            match error {
                Error::Closed => unreachable(&self.path, "it hung up"),
                other => unreachable(&self.path, other),
            }
        })
    }
}

/// Asks the node at `socket` for GPUs of the pool's, and returns them with the hold on them.
pub fn hold(
    socket: &Path,
    tenant: &str,
    petition: &Petition,
) -> Result<(Hold, Vec<Gpu>), Rejection> {
    let applicant = Applicant::new(tenant, Origin::Run);
    let (connection, verdict) =
        Connection::apply::<Verdict>(socket, &applicant, Some(petition.clone()))
            .map_err(Rejection::for_now)?;
    verdict.map(|gpus| (OwnedFd::from(connection.socket).into(), gpus))
}

/// The node's end: serves one tenant until it hangs up.
pub fn serve(authority: &Arc<Authority>, socket: &Socket) -> Result<(), Error> {
    set_socket_timeout(socket, Timeout::Recv, Some(PATIENCE))?;
    set_socket_timeout(socket, Timeout::Send, Some(PATIENCE))?;
    let user = socket_peercred(socket)?.uid.as_raw();
    let mut application: Application<_> = protocol::receive(socket)?.0;
    let petition = application.petition.take();
    let applicant = read(application);
    if let Some(petition) = petition {
        let applicant = applicant.map_err(Rejection::for_good);
        let reservation =
            applicant.and_then(|who| authority.reserve(&who.name, Some(user), petition));
        protocol::send(socket, &reservation.as_ref().map(|it| it.gpus()), &[])?;
        if let Ok(reservation) = reservation {
            reservation.keep_while(socket.as_fd());
        }
        return Ok(());
    }
    let tenancy = match applicant.and_then(|applicant| authority.admit(applicant, Some(user))) {
        Ok(tenancy) => tenancy,
        Err(refusal) => return protocol::send(socket, &Admitted::Err(refusal), &[]),
    };
    let welcome = Welcome {
        gpus: tenancy.gpus.clone(),
        driver: authority.launcher.driver(),
    };
    protocol::send(socket, &Admitted::Ok(welcome), &[])?;
    set_socket_timeout(socket, Timeout::Recv, None)?;
    loop {
        let (Request::StartWorker, mut fds) = protocol::receive(socket)?;
        let no_socket = || Refusal::Failed("a worker needs a control socket".to_owned());
        match fds
            .pop()
            .ok_or_else(no_socket)
            .and_then(|fd| tenancy.start_worker(fd.into()))
        {
            Ok((id, pidfd, leash)) => {
                protocol::send(socket, &Started::Ok(id), &[pidfd.as_fd(), leash.as_fd()])
            }
            Err(refusal) => protocol::send(socket, &Started::Err(refusal), &[]),
        }?;
    }
}

fn read(application: Application<serde_json::Value>) -> Result<Applicant, Refusal> {
    let Application {
        version, applicant, ..
    } = application;
    if version != VERSION {
        return Err(Refusal::Failed(format!(
            "the node speaks version {VERSION} of its protocol, and this program version {version}: restart the older with the newer release"
        )));
    }
    let applicant: Applicant = serde_json::from_value(applicant).map_err(std::io::Error::from)?;
    if matches!(applicant.origin, Origin::Remote { .. }) {
        return Err(Refusal::Failed(
            "only the node itself admits remote tenants".to_owned(),
        ));
    }
    Ok(applicant)
}
