//! What `--gpu` takes.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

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
            Self::Driver(path) => write!(f, "driver:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
