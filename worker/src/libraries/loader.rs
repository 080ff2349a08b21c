//! Finds and loads the host's libraries, and calls their functions.

use std::ffi::{CString, OsString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, mem};

use margay_abi::{Driver, OpenError};
use margay_library_table::{
    Element, Entry, Form, Library, MAJORS, MAX_FLOATS, MAX_WORDS, Refusal, Trouble,
};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

// Both conventions give integers and floating-point values registers of their own, put further
// integers in 8-byte slots, and let a caller pass more arguments than a function takes.
const _: () = assert!(cfg!(any(target_arch = "x86_64", target_arch = "aarch64")));

/// A folder with NVIDIA's libraries for one major version of CUDA, written `MAJOR=FOLDER`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LibraryFolder {
    /// The version.
    pub major: u8,
    /// The folder.
    pub folder: PathBuf,
}

impl FromStr for LibraryFolder {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text
            .split_once('=')
            .and_then(|(major, folder)| Some((major.parse().ok()?, folder)));
        let (major, folder) =
            parts.ok_or("write it as MAJOR=FOLDER, such as 13=/usr/local/cuda/lib64")?;
        Ok(Self {
            major,
            folder: folder.into(),
        })
    }
}

/// A function of a loaded library.
#[derive(Clone, Copy)]
pub struct Function(Signature);

#[rustfmt::skip]
type Signature = unsafe extern "C" fn(
    f64, f64, f64, f64, f64, f64, f64, f64,
    u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64,
    u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64,
) -> u64;

impl Function {
    /// Calls it, and returns all of the register in which it returns an integer.
    ///
    /// # Safety
    /// It is the entry's function, and the arguments are what that takes.
    #[rustfmt::skip]
    pub unsafe fn call(self, entry: &Entry, arguments: &[u64]) -> u64 {
        let (mut f, mut w) = ([0.0; MAX_FLOATS], [0; MAX_WORDS]);
        let (mut floats, mut words) = (0, 0);
        for (parameter, &argument) in entry.parameters.iter().zip(arguments) {
            if matches!(parameter.form, Form::Value(Element::Float(_))) {
                // A `float` is the low half of its register.
                f[floats] = f64::from_bits(argument);
                floats += 1;
            } else {
                w[words] = argument;
                words += 1;
            }
        }
        // SAFETY: the caller's promise, and the calling conventions above.
        unsafe {
            (self.0)(
                f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7],
                w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11],
                w[12], w[13], w[14], w[15], w[16], w[17], w[18], w[19], w[20], w[21],
                w[22], w[23], w[24], w[25], w[26], w[27], w[28], w[29], w[30], w[31],
            )
        }
    }
}

struct Loaded {
    path: PathBuf,
    /// Only its symbols are used.
    library: Driver,
}

pub struct Loader {
    folders: Vec<LibraryFolder>,
    /// The driver's folder, or an empty path for the dynamic loader's own search.
    last_resort: PathBuf,
    /// By library and major version.
    loaded: Mutex<FxHashMap<(u8, u8), Result<Loaded, Refusal>>>,
    functions: RwLock<FxHashMap<(u8, u8, u32), Function>>,
}

impl Loader {
    pub fn new(folders: &[LibraryFolder], driver: Option<&Path>) -> Self {
        Self {
            folders: folders.to_vec(),
            last_resort: driver
                .and_then(Path::parent)
                .map(Path::to_owned)
                .unwrap_or_default(),
            loaded: Mutex::default(),
            functions: RwLock::default(),
        }
    }

    /// An entry's function in the library for a major version, or for zero in the newest there is.
    pub fn function(
        &self,
        library: &Library,
        major: u8,
        entry: &Entry,
    ) -> Result<Function, Refusal> {
        let key = (library.number, major, entry.key);
        if let Some(&function) = self.functions.read().get(&key) {
            return Ok(function);
        }
        let mut loaded = self.loaded.lock();
        let loaded = loaded
            .entry((library.number, major))
            .or_insert_with(|| self.load(library, major));
        let loaded = loaded.as_ref().map_err(Refusal::clone)?;
        let symbol = loaded.library.symbol(&c_string(entry.name.as_str().into()));
        let symbol = symbol.ok_or_else(|| {
            Trouble::Unsupported.because(format_args!(
                "the host's {} ({loaded}) lacks it: that library is too old, or only partial",
                library.name
            ))
        })?;
        // SAFETY: the symbol is a function. `Function::call` says why this type will do.
        let function =
            Function(unsafe { mem::transmute::<*mut c_void, Signature>(symbol.as_ptr()) });
        self.functions.write().insert(key, function);
        Ok(function)
    }

    #[cold]
    fn load(&self, library: &Library, major: u8) -> Result<Loaded, Refusal> {
        let releases = MAJORS.into_iter().zip(library.sonames);
        let releases: Vec<_> = releases
            .filter(|&(its, _)| major == 0 || its == major)
            .collect();
        let Some(&(newest, soname)) = releases.first() else {
            return Err(Trouble::Absent.because(format_args!(
                "the host's Margay does not know CUDA {major}; upgrade it"
            )));
        };
        let configured = releases.iter().flat_map(|&(major, soname)| {
            let folders = self
                .folders
                .iter()
                .filter(move |folder| folder.major == major);
            folders.map(move |folder| folder.folder.join(soname))
        });
        let others = releases
            .iter()
            .map(|(_, soname)| self.last_resort.join(soname));
        for path in configured.chain(others) {
            // SAFETY: the operator chose the folders, and the name is that of NVIDIA's library.
            match unsafe { Driver::open(&c_string(path.clone().into())) } {
                Ok(found) if found.symbol(c"margayForward_v1").is_some() => {
                    log::warn!(
                        "{} is Margay's guest library, and is passed over",
                        path.display()
                    );
                }
                Ok(library) => return Ok(Loaded { path, library }),
                Err(error) if is_absence(&error, &path) => {}
                // Taking another copy in place of a broken one would hide the fault.
                Err(error) => {
                    return Err(Trouble::Absent
                        .because(format_args!("the host cannot load its {soname}: {error}")));
                }
            }
        }
        Err(Trouble::Absent.because(format_args!(
            "the host has no {} ({soname}): install it there, or name its folder with --cuda-libraries {newest}=FOLDER",
            library.name
        )))
    }
}

impl fmt::Display for Loaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

/// Whether the dynamic loader says that there is no such library, and not that it lacks another.
fn is_absence(error: &OpenError, path: &Path) -> bool {
    let reason = error.to_string();
    reason.starts_with(&*path.to_string_lossy()) && reason.ends_with("No such file or directory")
}

/// Names and paths hold no NUL.
fn c_string(text: OsString) -> CString {
    CString::new(text.into_vec()).unwrap_or_default()
}
