//! Makes the guest's maths libraries, each of which is only a list of exports.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use margay_library_table::{LIBRARIES, exports};
use tempfile::NamedTempFile;

use crate::old_glibc;
use crate::process::Run;

/// The library that they all call, which is already in `folder`.
const INTERPRETER: &str = "libmargay-libraries.so";

/// Makes each library under each of its sonames, and the links by which linkers find them.
pub fn link_all(folder: &Path) -> Result<()> {
    let modified = |name: &str| {
        fs::metadata(folder.join(name))
            .and_then(|file| file.modified())
            .ok()
    };
    fs::create_dir_all(folder.join("cuda13"))?;
    for library in &LIBRARIES {
        for (major, soname) in library.releases() {
            if modified(soname) < modified(INTERPRETER) {
                link(folder, soname, &exports::source(library, major))?;
            }
        }
        let [newer, older] = library.sonames;
        let plain = older.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
        for (link, target) in [
            (plain.to_owned(), older.to_owned()),
            (format!("cuda13/{plain}"), format!("../{newer}")),
        ] {
            if !folder.join(&link).is_symlink() {
                symlink(target, folder.join(link))?;
            }
        }
    }
    Ok(())
}

fn link(folder: &Path, soname: &str, source: &str) -> Result<()> {
    let file = NamedTempFile::with_suffix(".c")?;
    fs::write(&file, source)?;
    // Files are replaced, never rewritten, since running programs may have them mapped.
    let fresh = folder.join(format!("{soname}.new"));
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-s", "-o"]).arg(&fresh);
    cc.arg(file.path()).arg(folder.join(INTERPRETER));
    // --default-symver gives each symbol a version named after the soname, as programs expect.
    cc.arg(format!(
        "-Wl,-soname,{soname},--default-symver,-rpath,$ORIGIN,-z,defs"
    ));
    old_glibc::target(&mut cc).run()?;
    Ok(fs::rename(fresh, folder.join(soname))?)
}
