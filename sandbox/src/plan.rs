//! What a node tells a worker about its sandbox. Both are the same program, so it has no version.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

use crate::identity::Identity;
use crate::policy::{Access, Grants, Profile};

/// Holds all but the paths. Each of those has a variable of its own, this and a number, so that no
/// character needs quoting.
const VARIABLE: &str = "MARGAY_CONFINEMENT";
const FOLDER_VARIABLE: &str = "MARGAY_CONFINEMENT_FOLDER";

const PROFILES: [(Profile, &str); 2] = [(Profile::Cpu, "cpu"), (Profile::Nvidia, "nvidia")];
const IDENTITIES: [(Identity, &str); 2] = [(Identity::Same, "same"), (Identity::Nobody, "nobody")];
const ACCESSES: [(Access, &str); 3] = [
    (Access::Read, "r"),
    (Access::Operate, "o"),
    (Access::Write, "w"),
];

/// A tenant's namespaces by their names in `/proc`, in the order in which they can be joined.
pub const NAMESPACES: [&str; 5] = ["user", "mnt", "ipc", "net", "uts"];

#[derive(Debug)]
pub struct Plan {
    pub profile: Profile,
    pub identity: Identity,
    /// Inherited descriptors of [`NAMESPACES`].
    pub namespaces: [RawFd; NAMESPACES.len()],
    pub grants: Grants,
    /// The worker's own folder, beside those of the tenant's other workers.
    pub folder: Option<PathBuf>,
}

fn name<T: PartialEq>(names: &[(T, &'static str)], value: T) -> &'static str {
    let found = names.iter().find(|(named, _)| *named == value);
    found.map_or("", |(_, name)| name)
}

fn named<T: Copy>(names: &[(T, &str)], name: &[u8]) -> Option<T> {
    let found = names.iter().find(|(_, known)| known.as_bytes() == name);
    found.map(|&(value, _)| value)
}

impl Plan {
    pub fn send(&self, command: &mut Command) {
        let namespaces = self.namespaces.map(|fd| fd.to_string()).join(" ");
        let (profile, identity) = (
            name(&PROFILES, self.profile),
            name(&IDENTITIES, self.identity),
        );
        let count = self.grants.len();
        command.env(
            VARIABLE,
            format!("{profile} {identity} {count} {namespaces}"),
        );
        for (index, (path, &access)) in self.grants.iter().enumerate() {
            let mut grant = OsString::from(name(&ACCESSES, access));
            grant.push(path);
            command.env(format!("{VARIABLE}_{index}"), grant);
        }
        command.envs(self.folder.iter().map(|folder| (FOLDER_VARIABLE, folder)));
    }

    /// This process's plan, if it was sent one.
    pub fn receive() -> Option<Result<Self, &'static str>> {
        let summary = env::var_os(VARIABLE)?;
        let plan = summary.to_str().and_then(Self::parse);
        Some(plan.ok_or("it comes from another release of Margay, so restart the node"))
    }

    fn parse(summary: &str) -> Option<Self> {
        let mut words = summary.split(' ');
        let profile = named(&PROFILES, words.next()?.as_bytes())?;
        let identity = named(&IDENTITIES, words.next()?.as_bytes())?;
        let count: usize = words.next()?.parse().ok()?;
        let namespaces: Vec<_> = words.flat_map(str::parse).collect();
        let grant = |index| {
            let grant = env::var_os(format!("{VARIABLE}_{index}"))?;
            let (access, path) = grant.as_bytes().split_at_checked(1)?;
            Some((OsStr::from_bytes(path).into(), named(&ACCESSES, access)?))
        };
        Some(Self {
            profile,
            identity,
            namespaces: namespaces.try_into().ok()?,
            grants: (0..count).map(grant).collect::<Option<_>>()?,
            folder: env::var_os(FOLDER_VARIABLE).map(PathBuf::from),
        })
    }
}
