//! What `--gpu pool:` takes.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use margay_node::{BadAmount, Booking, Count, Policy, Share, Size, inert};

/// How a node is reached, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// By its socket on this host.
    Local,
    /// Over InfiniBand or RoCE.
    Rdma,
    /// Over TCP.
    Tcp,
}

impl Reach {
    pub(crate) const ALL: [Self; 3] = [Self::Local, Self::Rdma, Self::Tcp];

    /// Its name in options and records.
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        }
    }
}

/// What to do while the GPUs are taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wait {
    /// Fail.
    #[default]
    No,
    /// Fail after this long.
    For(Duration),
    /// Wait.
    Forever,
}

/// A number of GPUs, each a different one, and what they must be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// How many.
    pub count: usize,
    /// The memory that each must have for it, and its weight there.
    pub share: Share,
    /// Whether nobody else may use them.
    pub exclusive: bool,
    /// Words of their product's name.
    pub model: Option<String>,
    /// The one node to take them from.
    pub node: Option<String>,
    /// The one way to reach them.
    pub reach: Option<Reach>,
    /// Which to prefer, in place of the configuration's choice.
    pub policy: Option<Policy>,
    /// What to do while they are taken.
    pub wait: Wait,
}

/// Text that is no [`Request`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRequest {
    /// It has no count.
    #[error("{0:?} asks for no number of GPUs: write pool:1, or up to pool:64")]
    Count(String),
    /// A limit is no such number.
    #[error(transparent)]
    Amount(#[from] BadAmount),
    /// What follows a comma is not known.
    #[error(
        "{0:?} is no option of the pool's: write memory=SIZE, model=NAME, exclusive, shared, weight=N, \
         pack, spread, wait, wait=SECONDS, node=NAME, or transport=local, rdma or tcp"
    )]
    Unknown(String),
    /// An option comes twice, or with its opposite.
    #[error("{0:?} repeats or contradicts an earlier option: keep one")]
    Repeated(String),
}

impl FromStr for Request {
    type Err = BadRequest;

    fn from_str(text: &str) -> Result<Self, BadRequest> {
        let mut words = text.split(',').map(str::trim);
        let count = words.next().and_then(|word| word.strip_prefix("pool:"));
        let count: Option<Count<64>> = count.and_then(|count| count.parse().ok());
        let count = count.ok_or_else(|| BadRequest::Count(text.to_owned()))?;
        let (mut share, mut exclusive, mut wait) = (Share::default(), None, None);
        let (mut model, mut node, mut reach, mut policy) = (None, None, None, None);
        for word in words {
            let unknown = || BadRequest::Unknown(word.to_owned());
            let (key, value) = match word.split_once('=') {
                Some((_, "")) => return Err(unknown()),
                Some((key, value)) => (key.trim(), Some(value.trim())),
                None => (word, None),
            };
            let is_repeated = match (key, value) {
                ("memory", Some(size)) => share.memory.replace(size.parse()?).is_some(),
                ("weight", Some(weight)) => share.weight.replace(weight.parse()?).is_some(),
                ("model", Some(text)) if parts(text).next().is_some() => {
                    model.replace(text.to_owned()).is_some()
                }
                ("node", Some(name)) => node.replace(name.to_owned()).is_some(),
                ("transport", Some(name)) => {
                    let named = Reach::ALL.into_iter().find(|reach| reach.name() == name);
                    reach.replace(named.ok_or_else(unknown)?).is_some()
                }
                ("exclusive" | "shared", None) => exclusive.replace(key != "shared").is_some(),
                ("pack", None) => policy.replace(Policy::Pack).is_some(),
                ("spread", None) => policy.replace(Policy::Spread).is_some(),
                ("wait", None) => wait.replace(Wait::Forever).is_some(),
                ("wait", Some(seconds)) => {
                    let seconds = seconds.strip_suffix('s').unwrap_or(seconds);
                    let seconds: u32 = seconds.parse().map_err(|_| unknown())?;
                    let limit = Duration::from_secs(seconds.into());
                    wait.replace(Wait::For(limit)).is_some()
                }
                _ => return Err(unknown()),
            };
            if is_repeated {
                return Err(BadRequest::Repeated(word.to_owned()));
            }
        }
        Ok(Self {
            count: count.get() as usize,
            exclusive: exclusive.unwrap_or(share.memory.is_none() && share.weight.is_none()),
            share,
            model,
            node,
            reach,
            policy,
            wait: wait.unwrap_or_default(),
        })
    }
}

/// The words of a product's name.
fn parts(name: &str) -> impl Iterator<Item = &str> {
    let parts = name.split(|c: char| !c.is_alphanumeric());
    parts.filter(|part| !part.is_empty())
}

impl Request {
    /// What it books of each GPU.
    pub(crate) fn booking(&self) -> Booking {
        Booking::of_claim(self.exclusive, self.share)
    }

    /// Whether such a GPU would do if it were idle. An A10 is no A100, so words match whole.
    pub(crate) fn suits(&self, model: &str, memory: u64) -> bool {
        let is_there = |wanted: &str| parts(model).any(|part| part.eq_ignore_ascii_case(wanted));
        self.share.memory.map_or(0, Size::bytes) <= memory
            && self.model.iter().flat_map(|text| parts(text)).all(is_there)
    }
}

/// In words, for messages.
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.exclusive {
            "exclusive"
        } else {
            "shared"
        };
        let ending = if self.count == 1 { "" } else { "s" };
        write!(f, "{} {kind} GPU{ending}", self.count)?;
        let constraints = [
            self.model.as_ref().map(|it| format!(" of model {it:?}")),
            self.share.memory.map(|size| format!(" with {size}")),
            self.node
                .as_ref()
                .map(|name| format!(" on {}", inert(name))),
            self.reach.map(|it| format!(" by transport {}", it.name())),
        ];
        f.write_str(&constraints.into_iter().flatten().collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(text: &str) -> Request {
        text.parse().unwrap()
    }

    #[test]
    fn a_gpu_is_exclusive_unless_a_part_is_asked_for() {
        for (text, words) in [
            ("pool:1", "1 exclusive GPU"),
            ("pool:2,shared", "2 shared GPUs"),
            ("pool:1,weight=2", "1 shared GPU"),
            ("pool:1, memory=4G", "1 shared GPU with 4GiB"),
            (
                "pool:1,exclusive,memory=4G,model=H100,node=a,transport=tcp,spread,wait=3s",
                "1 exclusive GPU of model \"H100\" with 4GiB on a by transport tcp",
            ),
        ] {
            assert_eq!(request(text).to_string(), words);
        }
    }

    #[test]
    fn mistakes_are_refused() {
        for text in ["pool", "pool:", "pool:0", "pool:65", "pool:two", "pool:-1"] {
            assert!(matches!(text.parse::<Request>(), Err(BadRequest::Count(_))));
        }
        let options = "|memory=4|model=|model=-|wait=soon|wait=-1|transport=udp|shared=no|\
                       shared,exclusive|pack,spread|wait,wait=1|memroy=4G";
        for option in options.split('|') {
            assert!(
                format!("pool:1,{option}").parse::<Request>().is_err(),
                "{option}"
            );
        }
    }

    #[test]
    fn a_model_matches_whole_words_in_any_case() {
        let suits =
            |model| request(&format!("pool:1,model={model}")).suits("NVIDIA A100-SXM4-80GB", 1);
        assert!(suits("a100") && suits("A100 80GB") && suits("NVIDIA A100-SXM4-80GB"));
        assert!(!suits("A10") && !suits("A100 40GB"));
    }
}
