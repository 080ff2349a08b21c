//! Profiles: the [`Tuning`] that `margay tune` found for a node, kept for later connections.

use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

use crate::{BadTuning, NodeAddress, Tuning};

/// Gives a tuning to every connection, in place of any profile.
pub const TUNING_VARIABLE: &str = "MARGAY_TUNING";
/// Names the folder of profiles.
const FOLDER_VARIABLE: &str = "MARGAY_PROFILES";
/// Where they are for users who have none of their own, such as a backend's.
const SYSTEM_FOLDER: &str = "/etc/margay/profiles";
/// The first line. The number changes only if an old reader would go wrong.
const HEADING: &str = "margay profile 1";

/// Why a node's tuning is not known.
#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    /// The variable holds no tuning.
    #[error("{TUNING_VARIABLE} is wrong: {0}")]
    Variable(BadTuning),
    /// The file cannot be read or written.
    #[error("cannot use the profile {0:?}: {1}")]
    Io(PathBuf, io::Error),
    /// It is something else, or a later release's.
    #[error("{0:?} does not start with {HEADING:?}: run `margay tune` again, or delete it")]
    Heading(PathBuf),
    /// Its numbers are no tuning.
    #[error("the profile {0:?} is wrong: {1}; run `margay tune` again, or delete it")]
    Numbers(PathBuf, BadTuning),
}

/// The file that holds one node's tuning for one transport.
#[derive(Debug)]
pub struct Profile(PathBuf);

impl Profile {
    fn in_folder(folder: &Path, node: &NodeAddress) -> Self {
        Self(folder.join(format!("{}-{}-{}", node.transport, node.host, node.port)))
    }

    /// The one that this user's `margay tune` writes.
    pub fn own(node: &NodeAddress) -> Self {
        let variable = |name| {
            env::var_os(name)
                .filter(|path| !path.is_empty())
                .map(PathBuf::from)
        };
        let settings =
            || variable("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config")));
        let folder =
            variable(FOLDER_VARIABLE).or_else(|| Some(settings()?.join("margay/profiles")));
        Self::in_folder(&folder.unwrap_or_else(|| SYSTEM_FOLDER.into()), node)
    }

    /// The tuning for a connection: the variable's, the user's, the system's, or the default.
    pub fn tuning_for(node: &NodeAddress) -> Result<Tuning, ProfileError> {
        if let Some(text) = env::var_os(TUNING_VARIABLE).filter(|text| !text.is_empty()) {
            return text
                .to_string_lossy()
                .parse()
                .map_err(ProfileError::Variable);
        }
        for profile in [
            Self::own(node),
            Self::in_folder(Path::new(SYSTEM_FOLDER), node),
        ] {
            if let Some(tuning) = profile.load()? {
                log::info!("{node} is tuned by {:?}: {tuning}", profile.0);
                return Ok(tuning);
            }
        }
        Ok(Tuning::default())
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Lines after the second are a later release's, and are ignored.
    fn load(&self) -> Result<Option<Tuning>, ProfileError> {
        let text = match fs::read_to_string(&self.0) {
            Ok(text) => text,
            // A service may have a home that it cannot enter.
            Err(_) if !self.0.exists() => return Ok(None),
            Err(error) => return Err(ProfileError::Io(self.0.clone(), error)),
        };
        let mut lines = text.lines().map(str::trim);
        if lines.next() != Some(HEADING) {
            return Err(ProfileError::Heading(self.0.clone()));
        }
        let tuning = lines.next().unwrap_or_default().parse();
        tuning
            .map(Some)
            .map_err(|error| ProfileError::Numbers(self.0.clone(), error))
    }

    /// Replaces it in one step, since clients may be connecting.
    pub fn save(&self, tuning: Tuning) -> Result<(), ProfileError> {
        let fresh = self.0.with_added_extension(process::id().to_string());
        (self.0.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&fresh, format!("{HEADING}\n{tuning}\n")))
            .and_then(|()| fs::rename(&fresh, &self.0))
            .map_err(|error| ProfileError::Io(self.0.clone(), error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_as_it_is_written_and_all_else_is_refused() {
        const VERSION_1: &str = "margay profile 1\nchunk=65536,depth=2,capacity=16,lanes=3\n";
        let folder = tempfile::tempdir().unwrap();
        let profile =
            Profile::in_folder(&folder.path().join("new"), &"rdma://[::1]".parse().unwrap());
        assert!(profile.path().ends_with("rdma-::1-7451") && profile.load().unwrap().is_none());

        let tuning = Tuning::new(64 << 10, 2, 16, 3).unwrap();
        profile.save(tuning).unwrap();
        assert_eq!(fs::read_to_string(profile.path()).unwrap(), VERSION_1);
        let load = |text: &str| {
            fs::write(profile.path(), text).unwrap();
            profile.load()
        };
        assert_eq!(load(&format!("{VERSION_1}more\n")).unwrap(), Some(tuning));
        assert!(matches!(
            load("margay profile 2\n"),
            Err(ProfileError::Heading(_))
        ));
        assert!(matches!(
            load("margay profile 1\ndepth=0"),
            Err(ProfileError::Numbers(..))
        ));
    }
}
