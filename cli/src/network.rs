//! The GPUs of a guest without the module, from its variables or its file.

use std::ffi::OsString;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;
use margay_control::route::{self, GPUS_VARIABLE, RCUDA_VARIABLE};
use margay_fabric::TenantId;
use margay_fabric::keys::Role;
use margay_hub::Placement;
use margay_node::{ConfigError, Format, Origin, Source};

use crate::placement::PlacementArgs;

const FORMAT: Format = Format {
    version: 1,
    has_headings: false,
};
/// More than one program can use.
const MAX_RCUDA_DEVICES: u32 = 256;

/// Which GPUs to use, as the flags of `margay run` would say it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Choice {
    pub gpus: Vec<String>,
    pub keys: Option<PathBuf>,
    pub etcd: Option<String>,
}

/// `guest.toml`
#[derive(Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GuestFile {
    version: Option<i64>,
    gpus: Vec<String>,
    keys: Option<PathBuf>,
    etcd: Option<String>,
}

#[derive(Debug, Parser)]
struct Flags {
    #[command(flatten)]
    placement: PlacementArgs,
}

impl Choice {
    /// The file's, with each part that a variable gives in its place.
    pub fn current() -> Result<Self> {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let read = |path: PathBuf| Self::parse(&Source::read(&path)?);
        let file = route::guest_file()
            .map(read)
            .transpose()?
            .unwrap_or_default();
        let gpus = match (variable(GPUS_VARIABLE), variable(RCUDA_VARIABLE)) {
            (Some(list), _) => list.split_whitespace().map(str::to_owned).collect(),
            (None, Some(count)) => rcuda_gpus(&count, variable)?,
            (None, None) => file.gpus,
        };
        ensure!(
            !gpus.is_empty(),
            "no GPU is named: list some, such as tcp://gpu1/0, in {GPUS_VARIABLE} or under `gpus` in guest.toml"
        );
        let usual = || {
            let mut folders: Vec<_> = route::settings_folders()
                .map(|at| at.join("keys"))
                .collect();
            let has_keys = |folder: &&PathBuf| folder.join(Role::Client.file_name()).exists();
            folders.iter().find(has_keys).cloned().or(folders.pop())
        };
        let keys = route::variable("MARGAY_KEYS").map(PathBuf::from);
        Ok(Self {
            gpus,
            keys: keys.or(file.keys).or_else(usual),
            etcd: variable("MARGAY_ETCD").or(file.etcd),
        })
    }

    fn parse(source: &Source) -> Result<Self, ConfigError> {
        let file: GuestFile = source.parse(&FORMAT)?;
        if file.version.is_none() {
            let cure = format!("it must start with `version = {}`", FORMAT.version);
            return Err(source.error(0, cure));
        }
        Ok(Self {
            gpus: file.gpus,
            keys: file.keys.map(|keys| source.folder().join(keys)),
            etcd: file.etcd,
        })
    }

    /// The same as flags, after `others`.
    pub fn flags(&self, others: Vec<OsString>) -> Result<PlacementArgs> {
        let mut words = [vec!["margay".into()], others].concat();
        words.extend(self.gpus.iter().map(|gpu| flag("gpu", gpu)));
        words.extend(self.keys.iter().map(|keys| flag("keys", keys)));
        words.extend(self.etcd.iter().map(|url| flag("etcd", url)));
        let flags =
            Flags::try_parse_from(words).map_err(|error| {
                match std::error::Error::source(&error) {
                    Some(cause) => anyhow!("{cause}"),
                    None => anyhow!("{}", error.kind()),
                }
            })?;
        Ok(flags.placement)
    }

    /// Finds the GPUs. A user's processes are one tenant for as long as this machine runs, so that
    /// they can share memory as those of a VM with the module do.
    pub fn open(&self) -> Result<Placement> {
        let mut flags = self.flags(Vec::new())?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).ok();
        let user = u128::from(rustix::process::geteuid().as_raw());
        flags.tenant = boot.map(|boot| TenantId::from(boot ^ user));
        flags.open(Origin::Run)
    }
}

/// `--NAME=VALUE`
pub fn flag(name: &str, value: impl Into<OsString>) -> OsString {
    let mut word = OsString::from(format!("--{name}="));
    word.push(value.into());
    word
}

/// The specs that rCUDA's variables stand for. Each of those is `HOST[@PORT][:INDEX]`.
fn rcuda_gpus(count: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Vec<String>> {
    let count = (count.trim().parse().ok())
        .filter(|count| (1..=MAX_RCUDA_DEVICES).contains(count))
        .with_context(|| {
            format!("{RCUDA_VARIABLE} is {count:?}: give a number from 1 to {MAX_RCUDA_DEVICES}")
        })?;
    let transport = match variable("RCUDAPROTO")
        .map(|name| name.to_uppercase())
        .as_deref()
    {
        None | Some("TCP") => "tcp",
        Some("IB") => "rdma",
        Some(other) => bail!("RCUDAPROTO is {other:?}: give TCP or IB"),
    };
    let spec = |number| {
        let name = format!("RCUDA_DEVICE_{number}");
        let value = variable(&name).with_context(|| {
            format!("{RCUDA_VARIABLE} is {count}, but {name} is not set: set it to HOST:INDEX")
        })?;
        let value = value.trim();
        let parts = value
            .rsplit_once(':')
            .filter(|(_, last)| !last.contains(']'));
        let (node, index) = parts.unwrap_or((value, "0"));
        let spec = format!("{transport}://{}/{index}", node.replace('@', ":"));
        ensure!(
            spec.parse::<margay_fabric::RemoteSpec>().is_ok(),
            "{name} is {value:?}: write HOST, HOST:INDEX or HOST@PORT:INDEX"
        );
        Ok(spec)
    };
    (0..count).map(spec).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rcuda(count: &str, settings: &[(&str, &str)]) -> String {
        let variable = |wanted: &str| {
            let setting = settings.iter().find(|(name, _)| *name == wanted);
            setting.map(|(_, value)| (*value).to_owned())
        };
        rcuda_gpus(count, variable).map_or_else(|error| error.to_string(), |gpus| gpus.join(" "))
    }

    #[test]
    fn rcudas_devices_become_specs() {
        for (device, expected) in [
            ("gpu1", "tcp://gpu1/0"),
            ("192.0.2.1:3", "tcp://192.0.2.1/3"),
            ("gpu1@8308:1", "tcp://gpu1:8308/1"),
            ("gpu1@8308", "tcp://gpu1:8308/0"),
            ("[2001:db8::1]", "tcp://[2001:db8::1]/0"),
            ("[2001:db8::1]@9:2", "tcp://[2001:db8::1]:9/2"),
        ] {
            assert_eq!(rcuda("1", &[("RCUDA_DEVICE_0", device)]), expected);
        }
        let two = [
            ("RCUDA_DEVICE_1", "b:0"),
            ("RCUDA_DEVICE_0", "a:1"),
            ("RCUDAPROTO", "ib"),
        ];
        assert_eq!(rcuda("2", &two), "rdma://a/1 rdma://b/0");
        assert_eq!(rcuda("1", &two), "rdma://a/1");
        assert!(rcuda("3", &two).contains("RCUDA_DEVICE_2 is not set"));
    }

    #[test]
    fn rcudas_mistakes_are_named() {
        for count in ["0", "-1", "two", "4000000000"] {
            assert!(rcuda(count, &[]).contains("give a number"), "{count}");
        }
        for device in ["a:b", ":0", "a@x:0", "a b:0", "a:0,memory=1G"] {
            let said = rcuda("1", &[("RCUDA_DEVICE_0", device)]);
            assert!(said.contains("write HOST"), "{said}");
        }
        assert!(rcuda("1", &[("RCUDAPROTO", "UDP")]).contains("TCP or IB"));
    }

    fn parse(bytes: &[u8]) -> Result<Choice, ConfigError> {
        Choice::parse(&Source::decode("/etc/guest.toml".as_ref(), bytes)?)
    }

    #[test]
    fn the_file_opens_as_editors_save_it() {
        let text = "\u{feff}version = 1\r\ngpus = ['tcp://a/0']\r\nkeys = 'keys'";
        let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &wide] {
            let choice = parse(bytes).unwrap();
            assert_eq!(choice.gpus, ["tcp://a/0"]);
            assert_eq!(choice.keys, Some("/etc/keys".into()));
        }
    }

    #[test]
    fn a_mistake_in_the_file_has_its_line_and_cure() {
        for (text, line, cure) in [
            ("gpus = []", 1, "version = 1"),
            ("version = 2\nnovelty = 1", 1, "upgrade Margay"),
            ("version = 1\ngpu = []", 2, "did you mean `gpus`?"),
            ("version = 1\n\nnovelty = 1", 3, "remove it"),
            ("version = 1\ngpus = 'tcp://a/0'", 2, "gpus = ['tcp://a/0']"),
        ] {
            let said = parse(text.as_bytes()).unwrap_err().to_string();
            assert!(
                said.contains(&format!("guest.toml, line {line} ")),
                "{said}"
            );
            assert!(said.contains(cure), "{said}");
        }
    }
}
