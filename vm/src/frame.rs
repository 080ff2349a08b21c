//! The messages between the host and the agent. Both are the same binary, so there is no version.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use crate::job::{Job, Launch, User};

/// The name of the serial port that carries them.
pub(crate) const PORT_NAME: &str = "margay.agent";
/// The most bytes of a stream in one frame.
pub(crate) const CHUNK: usize = 64 << 10;
/// Above any command line and environment that Linux accepts.
const MAX_FRAME: usize = 16 << 20;

/// One message. Output streams are numbered 0 for stdout and 1 for stderr.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// From the agent, once per boot.
    Ready,
    Start(Box<Launch>),
    /// The host sends one only after `WantInput`, so a signal never queues behind unread input.
    /// Empty at the end of the input.
    Input(Vec<u8>),
    WantInput,
    Output(u8, Vec<u8>),
    /// Nobody reads that stream any more.
    CloseOutput(u8),
    Signal(i32),
    /// The program's wait status.
    Exit(i32),
}

impl Frame {
    pub fn write_to(&self, mut port: impl Write) -> io::Result<()> {
        let mut body = Encoder::default();
        match self {
            Self::Ready => body.raw(&[0]),
            Self::Start(launch) => body.raw(&[1]).launch(launch),
            Self::Input(bytes) => body.raw(&[2]).raw(bytes),
            Self::WantInput => body.raw(&[3]),
            Self::Output(stream, bytes) => body.raw(&[4, *stream]).raw(bytes),
            Self::CloseOutput(stream) => body.raw(&[5, *stream]),
            Self::Signal(signal) => body.raw(&[6]).raw(&signal.to_le_bytes()),
            Self::Exit(status) => body.raw(&[7]).raw(&status.to_le_bytes()),
        };
        port.write_all(&Encoder::default().count(body.0.len()).raw(&body.0).0)
    }

    pub fn read_from(mut port: impl Read) -> io::Result<Self> {
        let mut len = [0; size_of::<usize>()];
        port.read_exact(&mut len)?;
        let len = usize::from_le_bytes(len);
        if len > MAX_FRAME {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = vec![0; len];
        port.read_exact(&mut body)?;
        Self::decode(&body).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn decode(body: &[u8]) -> Option<Self> {
        Some(match body {
            [0] => Self::Ready,
            [1, rest @ ..] => Self::Start(Box::new(Decoder(rest).launch()?)),
            [2, bytes @ ..] => Self::Input(bytes.to_vec()),
            [3] => Self::WantInput,
            [4, stream @ (0 | 1), bytes @ ..] => Self::Output(*stream, bytes.to_vec()),
            [5, stream @ (0 | 1)] => Self::CloseOutput(*stream),
            [6, rest @ ..] => Self::Signal(i32::from_le_bytes(rest.try_into().ok()?)),
            [7, rest @ ..] => Self::Exit(i32::from_le_bytes(rest.try_into().ok()?)),
            _ => return None,
        })
    }
}

#[derive(Default)]
struct Encoder(Vec<u8>);

impl Encoder {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn count(&mut self, count: usize) -> &mut Self {
        self.raw(&count.to_le_bytes())
    }

    fn text(&mut self, text: &OsStr) -> &mut Self {
        self.count(text.len()).raw(text.as_bytes())
    }

    fn launch(&mut self, launch: &Launch) -> &mut Self {
        let Launch {
            job,
            user,
            directory,
            terminals: [out, err],
        } = launch;
        self.raw(&[job.as_root, user.overrides_permissions, *out, *err].map(u8::from));
        self.raw(&user.uid.to_le_bytes())
            .raw(&user.gid.to_le_bytes());
        self.text(directory).count(job.command.len());
        for word in &job.command {
            self.text(word);
        }
        self.count(job.environment.len());
        for (name, value) in &job.environment {
            self.text(name).text(value);
        }
        self
    }
}

struct Decoder<'a>(&'a [u8]);

impl Decoder<'_> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn count(&mut self) -> Option<usize> {
        self.array().map(usize::from_le_bytes)
    }

    fn text(&mut self) -> Option<OsString> {
        let len = self.count()?;
        Some(OsString::from_vec(self.0.split_off(..len)?.to_vec()))
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.count()?).map(|_| item(self)).collect()
    }

    fn launch(&mut self) -> Option<Launch> {
        let [as_root, overrides_permissions, out, err] = self.array()?.map(|flag| flag != 0);
        let uid = u32::from_le_bytes(self.array()?);
        let gid = u32::from_le_bytes(self.array()?);
        let directory = self.text()?;
        let command = self.list(Self::text)?;
        let environment = self.list(|rest| Some((rest.text()?, rest.text()?)))?;
        Some(Launch {
            job: Job {
                command,
                environment,
                as_root,
            },
            user: User {
                uid,
                gid,
                overrides_permissions,
            },
            directory,
            terminals: [out, err],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_the_trip_and_truncated_ones_are_errors() {
        let launch = Launch {
            job: Job {
                command: vec![
                    "sh".into(),
                    "".into(),
                    OsString::from_vec(vec![0xff, b'\n']),
                ],
                environment: vec![("A".into(), "b=c".into())],
                as_root: true,
            },
            user: User {
                uid: 7,
                gid: 8,
                overrides_permissions: false,
            },
            directory: "/a b".into(),
            terminals: [false, true],
        };
        for frame in [
            Frame::Ready,
            Frame::Start(Box::new(launch)),
            Frame::Input(vec![]),
            Frame::WantInput,
            Frame::Output(1, vec![0, 1, 2]),
            Frame::CloseOutput(0),
            Frame::Signal(2),
            Frame::Exit(3 << 8),
        ] {
            let mut bytes = Vec::new();
            frame.write_to(&mut bytes).unwrap();
            assert_eq!(Frame::read_from(&bytes[..]).unwrap(), frame);
            for len in 0..bytes.len() {
                assert!(Frame::read_from(&bytes[..len]).is_err());
            }
        }
    }
}
