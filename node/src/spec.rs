//! What `--gpu` takes.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{BadAmount, Size, Weight};

/// Which GPUs to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuSpec {
    /// This host's NVIDIA GPUs, or the CPU device if it has no NVIDIA driver.
    Auto,
    /// One NVIDIA GPU, by index or by a prefix of its UUID.
    Nvidia(String),
    /// One more CPU device.
    Cpu,
    /// Every device of the driver at this path.
    Driver(PathBuf),
    /// No GPU, for a node that lends only memory.
    None,
}

/// Text that is no [`GpuSpec`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} names no GPU: write auto, cpu, nvidia:INDEX, nvidia:GPU-UUID or driver:PATH")]
pub struct BadSpec(String);

impl FromStr for GpuSpec {
    type Err = BadSpec;

    fn from_str(text: &str) -> Result<Self, BadSpec> {
        match text.split_once(':') {
            None if text == "auto" => Ok(Self::Auto),
            None if text == "cpu" => Ok(Self::Cpu),
            None if text == "none" => Ok(Self::None),
            Some(("nvidia", which))
                if which.parse::<u32>().is_ok() || which.starts_with("GPU-") =>
            {
                Ok(Self::Nvidia(which.to_owned()))
            }
            Some(("driver", path)) if !path.is_empty() => Ok(Self::Driver(path.into())),
            _ => Err(BadSpec(text.to_owned())),
        }
    }
}

impl fmt::Display for GpuSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Nvidia(which) => write!(f, "nvidia:{which}"),
            Self::Cpu => f.write_str("cpu"),
            Self::None => f.write_str("none"),
            Self::Driver(path) => write!(f, "driver:{}", path.display()),
        }
    }
}

/// A tenant's part of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The most device memory that all its processes may hold.
    pub memory: Option<Size>,
    /// Its claim on the GPU's time, against those of other busy tenants.
    pub weight: Option<Weight>,
}

impl Share {
    /// The lower of each limit, where no limit is the highest.
    #[must_use]
    pub fn least(self, other: Self) -> Self {
        Self {
            memory: self.memory.into_iter().chain(other.memory).min(),
            weight: self.weight.into_iter().chain(other.weight).min(),
        }
    }

    /// Parts a spec from the `,memory=4GiB` and `,weight=2` that follow it.
    pub fn split(text: &str) -> Result<(&str, Self), BadOption> {
        let (mut spec, mut share) = (text, Self::default());
        while let Some((before, option)) = spec.rsplit_once(',') {
            let repeated = match option
                .split_once('=')
                .map(|(key, value)| (key.trim(), value))
            {
                Some(("memory", size)) => share.memory.replace(size.parse()?).is_some(),
                Some(("weight", weight)) => share.weight.replace(weight.parse()?).is_some(),
                // A path may hold commas.
                _ if spec.starts_with("driver:") && !is_assignment(option) => break,
                _ => return Err(BadOption::Unknown(option.to_owned())),
            };
            if repeated {
                return Err(BadOption::Repeated(option.to_owned()));
            }
            spec = before;
        }
        Ok((spec.trim(), share))
    }
}

fn is_assignment(text: &str) -> bool {
    text.contains('=') && !text.contains(['/', '.'])
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(memory) = self.memory {
            write!(f, ",memory={memory}")?;
        }
        if let Some(weight) = self.weight {
            write!(f, ",weight={}", weight.get())?;
        }
        Ok(())
    }
}

/// All of one `--gpu` option, such as `nvidia:0,memory=4GiB`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuOption {
    /// Which GPUs.
    pub spec: GpuSpec,
    /// A tenant's part of each.
    pub share: Share,
}

/// Text that is no [`GpuOption`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadOption {
    /// It names no GPU.
    #[error(transparent)]
    Spec(#[from] BadSpec),
    /// A limit is no such number.
    #[error(transparent)]
    Amount(#[from] BadAmount),
    /// What follows a comma is not known.
    #[error(
        "{0:?} is no option of a GPU: write memory=4GiB or weight=2, and give each GPU a spec of its own"
    )]
    Unknown(String),
    /// An option comes twice.
    #[error("{0:?} is given again later: keep one")]
    Repeated(String),
}

impl From<GpuSpec> for GpuOption {
    fn from(spec: GpuSpec) -> Self {
        let share = Share::default();
        Self { spec, share }
    }
}

impl FromStr for GpuOption {
    type Err = BadOption;

    fn from_str(text: &str) -> Result<Self, BadOption> {
        let (spec, share) = Share::split(text)?;
        let spec = spec.parse()?;
        Ok(Self { spec, share })
    }
}

impl fmt::Display for GpuOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.spec, self.share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_follow_a_spec_and_a_path_keeps_its_commas() {
        for (text, read) in [
            ("cpu,weight=2, memory=4096 MiB", "cpu,memory=4GiB,weight=2"),
            ("driver:/a,b.so,weight=3", "driver:/a,b.so,weight=3"),
            ("driver:/a,b=c/d.so", "driver:/a,b=c/d.so"),
        ] {
            assert_eq!(text.parse::<GpuOption>().unwrap().to_string(), read);
        }
        for text in [
            "cpu,",
            "cpu,cpu",
            "cpu,memory=4",
            "cpu,weight=0",
            "cpu,weight=1,weight=2",
            "driver:/a.so,memroy=4G",
        ] {
            assert!(text.parse::<GpuOption>().is_err(), "{text}");
        }
    }

    #[test]
    fn each_form_parses_and_others_are_refused() {
        assert_eq!("cpu".parse(), Ok(GpuSpec::Cpu));
        assert_eq!("nvidia:1".parse(), Ok(GpuSpec::Nvidia("1".to_owned())));
        assert_eq!(
            "driver:/a:b.so".parse(),
            Ok(GpuSpec::Driver("/a:b.so".into()))
        );
        for text in ["", "0", "nvidia", "nvidia:x", "driver:", "tcp://host/0"] {
            assert_eq!(text.parse::<GpuSpec>(), Err(BadSpec(text.to_owned())));
        }
    }
}
