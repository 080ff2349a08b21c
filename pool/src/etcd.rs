//! All that the pool asks of etcd, as calls that block.

use std::error::Error;
use std::time::Duration;

use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, GetOptions, KeyValue, KvClient, PutOptions,
    TlsOptions, Txn, TxnOp, TxnOpResponse, WatchFilterType, WatchOptions,
};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::PoolError;

/// The longest answer, which has room for some 50,000 nodes or claims.
const MAX_ANSWER_LEN: usize = 64 << 20;

/// What keeps keys alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(i64);

/// A moment in etcd's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision(i64);

/// A key and its value.
pub type Entry = (String, Vec<u8>);

/// What must hold for a write to happen.
#[derive(Clone, Debug)]
pub enum Guard {
    /// Nothing with this prefix has been written since then.
    Untouched(String, Revision),
    /// This key has not been written since then.
    Unchanged(String, Revision),
    /// This key lives by this lease.
    Leased(String, Lease),
}

impl Guard {
    fn compare(&self) -> Compare {
        let no_later =
            |key: &str, &Revision(then)| Compare::mod_revision(key, CompareOp::Less, then + 1);
        match self {
            Self::Untouched(prefix, then) => no_later(prefix, then).with_prefix(),
            Self::Unchanged(key, then) => no_later(key, then),
            Self::Leased(key, Lease(id)) => Compare::lease(&**key, CompareOp::Equal, *id),
        }
    }
}

pub struct Etcd {
    urls: Vec<String>,
    options: ConnectOptions,
    /// How long one member gets to answer one request.
    pub patience: Duration,
    /// The member that last answered, and the connection to it.
    current: Mutex<(usize, Option<Client>)>,
    /// Absent only while this is dropped.
    runtime: Option<Runtime>,
}

impl std::fmt::Debug for Etcd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.urls.join(","))
    }
}

impl Etcd {
    /// It connects at its first use.
    pub fn new(
        urls: Vec<String>,
        tls: Option<TlsOptions>,
        patience: Duration,
    ) -> Result<Self, PoolError> {
        // A member that is cut off from the others then says so at once.
        let options = ConnectOptions::new().with_require_leader(true);
        Ok(Self {
            urls,
            patience,
            options: tls.into_iter().fold(options, ConnectOptions::with_tls),
            current: Mutex::default(),
            runtime: Some(Builder::new_current_thread().enable_all().build()?),
        })
    }

    fn block_on<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let runtime = self.runtime.as_ref()?;
        runtime.block_on(async { timeout(limit, work).await }).ok()
    }

    /// Tries each member in turn, so a request may be carried out twice.
    fn call<T>(
        &self,
        request: impl AsyncFn(Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T, PoolError> {
        let (mut member, mut client) = self.current.lock().clone();
        // An old connection may only have outlived a restart of its member.
        let mut tries_left = self.urls.len() + usize::from(client.is_some());
        loop {
            let url = &self.urls[member];
            let attempt = async {
                let client = match client.take() {
                    Some(client) => client,
                    None => Client::connect([url], Some(self.options.clone())).await?,
                };
                Ok((request(client.clone()).await?, client))
            };
            let error: Option<etcd_client::Error> = match self.block_on(self.patience, attempt) {
                Some(Ok((answer, client))) => {
                    *self.current.lock() = (member, Some(client));
                    return Ok(answer);
                }
                Some(Err(error)) => Some(error),
                None => None,
            };
            member = (member + 1) % self.urls.len();
            *self.current.lock() = (member, None);
            tries_left -= 1;
            if tries_left == 0 {
                return Err(explain(url, error, self.patience));
            }
        }
    }

    /// The entries with each prefix, all from one moment.
    pub fn read(&self, prefixes: &[String]) -> Result<(Revision, Vec<Vec<Entry>>), PoolError> {
        let get = |prefix: &String| TxnOp::get(&**prefix, Some(GetOptions::new().with_prefix()));
        let txn = Txn::new().and_then(prefixes.iter().map(get).collect::<Vec<_>>());
        let answer = self.call(async |client| kv(&client).txn(txn.clone()).await)?;
        let entry = |pair: KeyValue| {
            let (key, value) = pair.into_key_value();
            Some((String::from_utf8(key).ok()?, value))
        };
        let entries = |response| match response {
            TxnOpResponse::Get(mut range) => {
                range.take_kvs().into_iter().filter_map(entry).collect()
            }
            _ => Vec::new(),
        };
        let mut all: Vec<_> = answer.op_responses().into_iter().map(entries).collect();
        all.resize_with(prefixes.len(), Vec::new);
        let revision = answer.header().map_or(0, |header| header.revision());
        Ok((Revision(revision.min(i64::MAX - 1)), all))
    }

    /// Writes all the entries if all the guards hold, and returns whether they did.
    pub fn write(
        &self,
        guards: &[Guard],
        entries: &[Entry],
        Lease(id): Lease,
    ) -> Result<bool, PoolError> {
        let put = |(key, value): &Entry| {
            TxnOp::put(&**key, &**value, Some(PutOptions::new().with_lease(id)))
        };
        let txn = Txn::new()
            .when(guards.iter().map(Guard::compare).collect::<Vec<_>>())
            .and_then(entries.iter().map(put).collect::<Vec<_>>());
        let answer = self.call(async |client| kv(&client).txn(txn.clone()).await)?;
        Ok(answer.succeeded())
    }

    pub fn grant(&self, life: Duration) -> Result<Lease, PoolError> {
        let seconds = life.as_secs().try_into().unwrap_or(i64::MAX);
        let answer = self.call(async |mut client| client.lease_grant(seconds, None).await)?;
        Ok(Lease(answer.id()))
    }

    /// Returns whether the lease was still alive.
    pub fn renew(&self, Lease(id): Lease) -> Result<bool, PoolError> {
        self.call(async |mut client| match client.lease_keep_alive(id).await {
            Err(etcd_client::Error::LeaseKeepAliveError(_)) => Ok(false),
            outcome => outcome.map(|_| true),
        })
    }

    /// Removes the lease's keys now. If that fails, they go when it runs out.
    pub fn revoke(&self, Lease(id): Lease) {
        if let Err(error) = self.call(async |mut client| client.lease_revoke(id).await) {
            log::debug!("a lease is left to expire: {error}");
        }
    }

    /// Returns once a key with the prefix has gone since then, or else after `limit`.
    pub fn await_removal(&self, prefix: &str, Revision(then): Revision, limit: Duration) {
        let client = self.current.lock().1.clone();
        let options = WatchOptions::new()
            .with_prefix()
            .with_start_revision(then + 1)
            .with_filters([WatchFilterType::NoPut]);
        let watch = async {
            let mut stream = client?.watch(prefix, Some(options)).await.ok()?;
            while stream.message().await.ok()??.events().is_empty() {}
            Some(())
        };
        self.block_on(limit, async {
            if watch.await.is_none() {
                std::future::pending().await
            }
        });
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        // Otherwise it would wait for a look-up of a name that has been given up on.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn kv(client: &Client) -> KvClient {
    client.kv_client().max_decoding_message_size(MAX_ANSWER_LEN)
}

fn explain(url: &str, error: Option<etcd_client::Error>, patience: Duration) -> PoolError {
    let deepest = |top: &(dyn Error + 'static)| {
        let chain = std::iter::successors(Some(top), |&error| error.source());
        chain.last().unwrap_or(top).to_string()
    };
    let cause = match &error {
        None => format!("no answer in {} s", patience.as_secs()),
        Some(etcd_client::Error::GRpcStatus(status)) => {
            status.source().map_or(status.message().to_owned(), deepest)
        }
        Some(etcd_client::Error::TransportError(error)) => deepest(error),
        Some(other) => other.to_string(),
    };
    let says = |words: &[&str]| words.iter().any(|word| cause.to_lowercase().contains(word));
    let cure = if says(&["certificate", "alert"]) {
        "give etcd the files from `margay keys DIR --etcd HOST`, with the HOST of this URL, and give --keys a credential from the same folder"
    } else if says(&["database space"]) {
        "compact and defragment it, and start it with --auto-compaction-retention"
    } else if says(&["permission denied", "user name"]) {
        "give the user with this credential's name a role that may read and write /margay/"
    } else {
        "check that it is running with a quorum, that this is its URL for clients, and whether that is https or http"
    };
    PoolError::Etcd {
        url: url.to_owned(),
        cause: margay_node::inert(&cause),
        cure,
    }
}
