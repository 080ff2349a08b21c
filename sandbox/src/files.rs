//! Landlock: a second fence around the files, which also holds for paths through `/proc/self`.

use std::error::Error;

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope, make_bitflags,
};

use crate::policy::{Access, Grants};

/// The newest that has been tested. An older kernel enforces the part that it knows.
const VERSION: ABI = ABI::V6;

fn rights(access: Access) -> BitFlags<AccessFs> {
    match access {
        // Mapping a library needs no right to execute, so nothing has one.
        Access::Read => make_bitflags!(AccessFs::{ReadFile | ReadDir}),
        Access::Operate => {
            rights(Access::Read) | make_bitflags!(AccessFs::{WriteFile | Truncate | IoctlDev})
        }
        Access::Write => {
            rights(Access::Operate)
                | make_bitflags!(AccessFs::{
                    MakeReg | MakeDir | MakeSock | RemoveFile | RemoveDir | Refer
                })
        }
    }
}

/// Allows only the grants, and no signal to another process and no TCP.
pub fn restrict(grants: &Grants) -> Result<(), Box<dyn Error>> {
    let mut rules = Ruleset::default()
        .handle_access(AccessFs::from_all(VERSION))?
        .handle_access(AccessNet::from_all(VERSION))?
        .scope(Scope::Signal)?
        .create()?
        // The folders between the mounts are empty scaffolding.
        .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::ReadDir))?;
    for (path, &access) in grants {
        let rights = match path.is_dir() {
            true => rights(access),
            false => rights(access) & AccessFs::from_file(VERSION),
        };
        rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, rights))?;
    }
    if rules.restrict_self()?.ruleset == RulesetStatus::NotEnforced {
        log::debug!("this kernel has no Landlock");
    }
    Ok(())
}
