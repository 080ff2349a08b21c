//! Raw figures for RDMA, from the perftest programs.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::Error;
use crate::raw::{MESSAGE_LEN, Request, Waiting};

/// The size of each read or write, which is that of Margay's usual chunk.
const TRANSFER_LEN: usize = 1 << 20;
/// perftest refuses fewer iterations.
const FEWEST_TRANSFERS: usize = 5;
const ROUND_TRIPS: usize = 200;
/// A client fails at once if its server is not yet listening.
const ATTEMPTS: u32 = 20;
const PAUSE: Duration = Duration::from_millis(250);

/// One run of a perftest program, whose two ends take the same options.
pub struct Test {
    request: Request,
    program: &'static str,
}

/// A server, which is ended if no client has used it.
pub struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        // These fail only if it has already been reaped.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Test {
    /// The one that uses the operation that Margay would.
    pub fn like(request: Request) -> Self {
        let program = match request {
            Request::Echo(_) => "ib_send_lat",
            Request::Take(_) => "ib_read_bw",
            Request::Give(_) => "ib_write_bw",
        };
        Self { request, program }
    }

    fn command(&self, port: u16) -> Command {
        let (output, size, iterations) = match self.request {
            Request::Echo(_) => ("latency", MESSAGE_LEN, ROUND_TRIPS),
            Request::Take(len) | Request::Give(len) => (
                "bandwidth",
                TRANSFER_LEN,
                FEWEST_TRANSFERS.max(len / TRANSFER_LEN),
            ),
        };
        let mut command = Command::new(self.program);
        command
            .args(["--rdma_cm", "--CPU-freq", &format!("--output={output}")])
            .args([
                format!("--port={port}"),
                format!("--size={size}"),
                format!("--iters={iterations}"),
            ])
            .args((self.request == Request::Echo(Waiting::Sleeping)).then_some("--events"))
            .stdin(Stdio::null());
        command
    }

    fn failure(&self, why: impl ToString) -> Error {
        Error::Perftest(self.program, why.to_string())
    }

    pub fn serve(&self, port: u16) -> Result<Server, Error> {
        let server = self
            .command(port)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        server.map(Server).map_err(|error| self.failure(error))
    }

    /// Runs the client, and returns the seconds that the request would take at its figure.
    pub fn time(&self, server: SocketAddr) -> Result<f64, Error> {
        let mut complaint = String::new();
        for _ in 0..ATTEMPTS {
            thread::sleep(PAUSE);
            let output = self
                .command(server.port())
                .arg(server.ip().to_string())
                .output();
            let output = output.map_err(|error| self.failure(error))?;
            let printed = String::from_utf8_lossy(&output.stdout);
            let figure = printed
                .lines()
                .rev()
                .find_map(|line| line.trim().parse::<f64>().ok());
            match (figure, self.request) {
                // In microseconds, one way.
                (Some(latency), Request::Echo(_)) => return Ok(2.0 * latency / 1e6),
                // Its "MB" is 2²⁰ bytes.
                (Some(speed), Request::Take(len) | Request::Give(len)) => {
                    return Ok(len as f64 / (speed * f64::from(1 << 20)));
                }
                (None, _) => complaint = String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            }
        }
        Err(self.failure(complaint))
    }
}
