//! What the operator decides, in a TOML file or by flags.

mod error;
mod pool;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Deserializer};
use toml::Spanned;

pub use self::error::ConfigError;
pub use self::pool::{Policy, PoolSettings};
pub use self::source::{Format, Source};
use crate::amount::as_in_flags;
use crate::text::{MAX_NAME_LEN, is_name};
use crate::{ClientCount, Count, Gpu, GpuOption, Size, Weight};

const FORMAT: Format = Format {
    version: 1,
    has_headings: true,
};

/// All that the operator decides.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "version")]
    _version: Option<i64>,
    /// What concerns the node as a whole.
    pub node: Settings,
    /// How this host reaches its pool.
    pub pool: PoolSettings,
    /// The limits that a tenant has unless it has its own.
    pub defaults: Limits,
    #[serde(rename = "tenant")]
    tenants: BTreeMap<Spanned<String>, Limits>,
    #[serde(skip)]
    source: Source,
}

/// The `[node]` table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The GPUs to lend. None means `auto`.
    pub gpus: Vec<GpuOption>,
    /// Where `margay node` listens, and so where others look for it.
    pub socket: Option<PathBuf>,
    /// Where to serve Prometheus metrics.
    pub metrics: Option<MetricsAddress>,
    /// Where to listen for remote clients.
    pub listen: Option<String>,
    /// The folder of the cluster's credentials.
    pub keys: Option<PathBuf>,
    /// The most host memory to lend to clients on other hosts.
    pub lend_memory: Option<Size>,
    /// Whether workers are confined.
    pub sandbox: bool,
    /// Whether new device memory is cleared. By default it is on NVIDIA's driver.
    pub clear_memory: Option<bool>,
    /// Whether a tenant that has no table of its own is admitted.
    pub admit_unlisted: bool,
    /// The folder of NVIDIA's libraries for each major version of CUDA.
    pub libraries: BTreeMap<u32, PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            gpus: Vec::new(),
            socket: None,
            metrics: None,
            listen: None,
            keys: None,
            lend_memory: None,
            sandbox: true,
            clear_memory: None,
            admit_unlisted: true,
            libraries: BTreeMap::new(),
        }
    }
}

/// The `[defaults]` table, or that of a tenant.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    gpus: Option<Vec<Spanned<GpuName>>>,
    /// Device memory, on each GPU.
    pub memory: Option<Size>,
    /// Pinned host memory.
    pub pinned: Option<Size>,
    /// Far memory on this node.
    pub far: Option<Size>,
    /// Processes that use CUDA at once.
    pub clients: Option<ClientCount>,
    /// The pool's claims at once. Each has the other limits to itself.
    pub claims: Option<Count<4096>>,
    /// The claim on each GPU's time.
    pub weight: Option<Weight>,
    /// The one user, besides root, whose processes on this host may go by the tenant's name.
    pub uid: Option<u32>,
}

/// A GPU's index, or the start of its UUID.
#[derive(Clone, Debug, Deserialize)]
struct GpuName(#[serde(deserialize_with = "as_in_flags")] String);

impl GpuName {
    fn find(&self, gpus: &[Gpu]) -> Option<usize> {
        crate::launcher::find(self.0.strip_prefix("nvidia:").unwrap_or(&self.0), gpus)
    }
}

impl<'de> Deserialize<'de> for GpuOption {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        as_in_flags(deserializer)
    }
}

/// A port, which is on loopback unless an address comes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct MetricsAddress(#[serde(deserialize_with = "metrics_address")] pub SocketAddr);

fn metrics_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    as_in_flags(deserializer).map(|MetricsAddress(address)| address)
}

impl FromStr for MetricsAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = match text.strip_prefix(':').unwrap_or(text).parse() {
            Ok(port) => Some(SocketAddr::from((Ipv4Addr::LOCALHOST, port))),
            Err(_) => text.to_socket_addrs().ok().and_then(|mut all| all.next()),
        };
        address.map(Self).ok_or_else(|| {
            format!("{text:?} is no address: write a port, like 9465, or \"0.0.0.0:9465\" to serve other hosts too")
        })
    }
}

impl Config {
    /// Reads a file. Relative paths in it start from its folder.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(Source::read(path)?)
    }

    fn parse(source: Source) -> Result<Self, ConfigError> {
        let mut config: Self = source.parse(&FORMAT)?;
        if let Some(name) = config.tenants.keys().find(|name| !is_name(name.get_ref())) {
            let cure = format!(
                "a name has 1 to {MAX_NAME_LEN} bytes, no control or invisible characters, and no space at either end"
            );
            return Err(source.error(name.span().start, cure));
        }
        config.node.start_paths_from(source.folder());
        config.pool.start_paths_from(source.folder());
        Ok(Self { source, ..config })
    }

    /// Checks that the tables name only GPUs that the node has.
    pub(crate) fn check(&self, gpus: &[Gpu]) -> Result<(), ConfigError> {
        let tables = self.tenants.values().chain([&self.defaults]);
        let mut names = tables.flat_map(|limits| limits.gpus.iter().flatten());
        match names.find(|name| name.get_ref().find(gpus).is_none()) {
            None => Ok(()),
            Some(name) => Err(self.source.error(
                name.span().start,
                format!(
                    "{:?} is not one GPU of this node: write the index or UUID of one of {}",
                    name.get_ref().0,
                    crate::launcher::list(gpus)
                ),
            )),
        }
    }

    /// A tenant's own table.
    pub(crate) fn table(&self, name: &str) -> Option<&Limits> {
        self.tenants.get(name)
    }

    /// One limit of a tenant's: its own, or else the default.
    pub(crate) fn limit<T>(&self, name: &str, get: impl Fn(&Limits) -> Option<T>) -> Option<T> {
        self.table(name).and_then(&get).or(get(&self.defaults))
    }

    /// The positions in `gpus` of those that a tenant may use.
    pub(crate) fn gpus_of(&self, name: &str, gpus: &[Gpu]) -> Vec<usize> {
        match self.limit(name, |limits| limits.gpus.clone()) {
            Some(names) => names
                .iter()
                .filter_map(|name| name.get_ref().find(gpus))
                .collect(),
            None => (0..gpus.len()).collect(),
        }
    }
}

impl Settings {
    /// Takes what a running node cannot change from `running`, and returns the keys that differed.
    pub(crate) fn keep_fixed(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(new: &mut T, old: &T) -> bool {
            std::mem::replace(new, old.clone()) != *old
        }
        let specs = |settings: &Self| {
            settings
                .gpus
                .iter()
                .map(|gpu| gpu.spec.clone())
                .collect::<Vec<_>>()
        };
        let differences = [
            (
                "gpus",
                specs(self) != specs(running) && keep(&mut self.gpus, &running.gpus),
            ),
            ("socket", keep(&mut self.socket, &running.socket)),
            ("metrics", keep(&mut self.metrics, &running.metrics)),
            ("listen", keep(&mut self.listen, &running.listen)),
            ("keys", keep(&mut self.keys, &running.keys)),
            ("sandbox", keep(&mut self.sandbox, &running.sandbox)),
            ("libraries", keep(&mut self.libraries, &running.libraries)),
        ];
        differences
            .into_iter()
            .filter_map(|(key, differs)| differs.then_some(key))
            .collect()
    }

    fn start_paths_from(&mut self, folder: &Path) {
        let drivers = self.gpus.iter_mut().filter_map(|gpu| match &mut gpu.spec {
            crate::GpuSpec::Driver(path) => Some(path),
            _ => None,
        });
        let others = self
            .libraries
            .values_mut()
            .chain(&mut self.socket)
            .chain(&mut self.keys);
        for path in drivers.chain(others) {
            *path = folder.join(&*path);
        }
    }
}
