//! The program's images, and the kernels and variables in them, by their host addresses.
//!
//! Registration runs before `main`, for tens of thousands of symbols in a large program, so it
//! only takes notes. An image becomes a library when one of its symbols is first used, and the
//! driver then loads it into each context that needs it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{
    Arc, Mutex, Once, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
};

use margay_abi::*;
use margay_cudart_abi::codes::{INVALID_DEVICE_FUNCTION, INVALID_SYMBOL};

use crate::context::{self, PerContext};
use crate::{cu, lock, log};

/// The handle of a registered image.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageId(usize);

/// What a host address stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Kernel,
    Variable,
    /// A pointer, which the runtime sets to the address of a managed variable.
    Managed,
}

/// A variable's place on the current device.
#[derive(Clone, Copy, Default)]
pub struct Variable {
    pub address: DevicePtr,
    pub len: usize,
}

struct Image {
    id: ImageId,
    start: HostPtr,
    /// The list of the images that it was linked from, if it was.
    parts: Option<HostPtr>,
    library: Mutex<Option<Library>>,
    /// The managed variables whose pointers have yet to be set.
    unplaced: Mutex<Vec<(HostPtr, &'static CStr)>>,
}

struct Symbol {
    image: Arc<Image>,
    name: &'static CStr,
    place: Place,
}

enum Place {
    Kernel(OnceLock<Kernel>, PerContext<Function>),
    Variable(PerContext<Variable>),
    Managed(Variable),
}

struct Registry {
    last_id: usize,
    /// Each image, and the host addresses of its symbols.
    images: BTreeMap<ImageId, (Arc<Image>, Vec<HostPtr>)>,
    /// Several images register the same address for a template's instance. The first one serves.
    symbols: BTreeMap<(HostPtr, ImageId), Arc<Symbol>>,
}

/// Never held across a call to the driver, which may load libraries that register images.
static REGISTRY: RwLock<Registry> = RwLock::new(Registry {
    last_id: 0,
    images: BTreeMap::new(),
    symbols: BTreeMap::new(),
});

/// How many images have been removed. Each removal may give an address another meaning.
static REMOVALS: AtomicU64 = AtomicU64::new(0);

/// An entry, [`REMOVALS`] when it was looked up, and its kernel.
type Found = (HostPtr, u64, Kernel);

thread_local! {
    /// Spares most launches the search, and the lock that all threads would contend for. The
    /// length is prime, since entries are aligned.
    static RECENT: [Cell<Option<Found>>; 61] = const { [const { Cell::new(None) }; 61] };
}

static EXITING: AtomicBool = AtomicBool::new(false);

fn read() -> RwLockReadGuard<'static, Registry> {
    REGISTRY.read().unwrap_or_else(PoisonError::into_inner)
}

fn write() -> RwLockWriteGuard<'static, Registry> {
    REGISTRY.write().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    fn find(&self, host: HostPtr) -> Option<&Arc<Symbol>> {
        let (&(found, _), symbol) = self.symbols.range((host, ImageId(0))..).next()?;
        (found == host).then_some(symbol)
    }

    fn insert(&mut self, id: ImageId, host: HostPtr, name: &'static CStr, place: Place) {
        if let Some((image, hosts)) = self.images.get_mut(&id) {
            hosts.push(host);
            let image = Arc::clone(image);
            self.symbols
                .insert((host, id), Arc::new(Symbol { image, name, place }));
        }
    }
}

fn find_symbol(host: HostPtr) -> Option<Arc<Symbol>> {
    read().find(host).cloned()
}

fn find_image(id: ImageId) -> Option<Arc<Image>> {
    read().images.get(&id).map(|(image, _)| Arc::clone(image))
}

/// Notes an image.
pub fn add_image(start: HostPtr, parts: Option<HostPtr>) -> ImageId {
    let mut registry = write();
    registry.last_id += 1;
    let id = ImageId(registry.last_id);
    let (library, unplaced) = Default::default();
    let image = Arc::new(Image {
        id,
        start,
        parts,
        library,
        unplaced,
    });
    registry.images.insert(id, (image, Vec::new()));
    id
}

/// Notes that a host address stands for one of an image's symbols.
pub fn add_symbol(id: ImageId, host: HostPtr, name: &'static CStr, kind: Kind) {
    let place = match kind {
        Kind::Kernel => Place::Kernel(OnceLock::new(), PerContext::new()),
        Kind::Variable => Place::Variable(PerContext::new()),
        Kind::Managed => {
            if let Some(image) = find_image(id) {
                lock(&image.unplaced).push((host, name));
            }
            return;
        }
    };
    write().insert(id, host, name, place);
}

/// Forgets an image, because the object that holds it is being closed or the program is ending.
pub fn remove_image(id: ImageId) {
    let mut registry = write();
    let Some((image, hosts)) = registry.images.remove(&id) else {
        return;
    };
    for host in hosts {
        registry.symbols.remove(&(host, id));
    }
    REMOVALS.fetch_add(1, Ordering::Release);
    drop(registry);
    // Unloading waits for work in flight, which a program that is ending may have abandoned.
    if !EXITING.load(Ordering::Relaxed)
        && let Some(library) = lock(&image.library).take()
    {
        // There is nobody to tell of a failure.
        let _ = cu::cuLibraryUnload(library);
    }
}

/// Makes `EXITING` true before the exit handlers that registration installed earlier run.
fn watch_for_exit() {
    extern "C" fn note_exit() {
        EXITING.store(true, Ordering::Relaxed);
    }
    static WATCHING: Once = Once::new();
    // SAFETY: the C library runs the handler before it unloads the code that holds it.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(note_exit) });
}

impl Image {
    /// The image as a library, with its managed variables in place.
    fn library(&self) -> Result<Library> {
        let mut loaded = lock(&self.library);
        let library = loaded.map_or_else(|| self.load_for_this_device(), Ok)?;
        *loaded = Some(library);

        let mut unplaced = lock(&self.unplaced);
        while let Some(&(pointer, name)) = unplaced.last() {
            let variable = locate(cu::cuLibraryGetManaged, library, name)?;
            // SAFETY: the compiler registered this pointer for the runtime to set.
            unsafe { pointer.write(variable.address) }?;
            let host = HostPtr::at(variable.address);
            write().insert(self.id, host, name, Place::Managed(variable));
            unplaced.pop();
        }
        Ok(library)
    }

    /// A linked image has no PTX, so on a newer GPU than it was built for its parts are linked anew.
    fn load_for_this_device(&self) -> Result<Library> {
        let loaded = Self::load(self.start);
        let Some(parts) = self.parts else {
            return loaded;
        };
        let module =
            loaded.and_then(|library| cu::get(|module| cu::cuLibraryGetModule(module, library)));
        if module != Err(Status::NO_BINARY_FOR_GPU) {
            return loaded;
        }
        loaded.map_or(Ok(()), cu::cuLibraryUnload)?;
        // SAFETY: the compiler registered the list, which ends with a null.
        unsafe { crate::relink::with_linked(parts, Self::load) }
    }

    fn load(image: HostPtr) -> Result<Library> {
        const LOG_LEN: usize = 4096;
        watch_for_exit();
        let mut log = [0_u8; LOG_LEN];
        let options = [
            JitOption::ERROR_LOG_BUFFER,
            JitOption::ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let values = [HostPtr::new(log.as_mut_ptr()), HostPtr(LOG_LEN)].map(Cell::new);
        let (options, values) = (Some(&options[..]), Some(&values[..]));
        let loaded = cu::get(|library| {
            cu::cuLibraryLoadData(library, image, options, values, 2, None, None, 0)
        });
        // The program has no other way to see the log.
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
        if loaded.is_err() && !log.is_empty() {
            let log = log.to_string_lossy();
            log::once(format!(
                "cannot load the program's kernels: {}",
                log.trim_end()
            ));
        }
        loaded
    }
}

type Lookup = fn(Out<'_, DevicePtr>, Out<'_, usize>, Library, Option<&CStr>) -> Result;

fn locate(lookup: Lookup, library: Library, name: &CStr) -> Result<Variable> {
    let mut found = Variable::default();
    match lookup(
        (&mut found.address).into(),
        (&mut found.len).into(),
        library,
        Some(name),
    ) {
        Err(Status::NOT_FOUND) => Err(INVALID_SYMBOL),
        result => result.map(|()| found),
    }
}

/// Gives an image's managed variables their memory, unless they have it.
pub fn place_managed(id: ImageId) -> Result {
    let image = find_image(id).ok_or(Status::INVALID_HANDLE)?;
    if lock(&image.unplaced).is_empty() {
        return Ok(());
    }
    context::within(&|| image.library().map(drop))
}

/// The variable that a host address stands for.
pub fn variable(host: HostPtr) -> Result<Variable> {
    let symbol = find_symbol(host).ok_or(INVALID_SYMBOL)?;
    match &symbol.place {
        Place::Variable(places) => {
            places.get(|| locate(cu::cuLibraryGetGlobal, symbol.image.library()?, symbol.name))
        }
        Place::Managed(variable) => Ok(*variable),
        Place::Kernel(..) => Err(INVALID_SYMBOL),
    }
}

/// The kernel that an entry stands for: a `__global__` function's address, or a kernel's handle.
#[inline]
pub fn kernel(entry: HostPtr) -> Result<Kernel> {
    let removals = REMOVALS.load(Ordering::Acquire);
    RECENT.with(|recent| {
        let slot = &recent[entry.0 % recent.len()];
        match slot.get() {
            Some((known, when, kernel)) if (known, when) == (entry, removals) => Ok(kernel),
            _ => find_kernel(entry).inspect(|&kernel| slot.set(Some((entry, removals, kernel)))),
        }
    })
}

fn find_kernel(entry: HostPtr) -> Result<Kernel> {
    let Some(symbol) = find_symbol(entry) else {
        return match entry.is_null() || is_in_program(entry) {
            true => Err(INVALID_DEVICE_FUNCTION),
            false => Ok(Kernel(entry.address())),
        };
    };
    let Place::Kernel(known, _) = &symbol.place else {
        return Err(INVALID_DEVICE_FUNCTION);
    };
    if let Some(&kernel) = known.get() {
        return Ok(kernel);
    }
    let library = symbol.image.library()?;
    match cu::get(|kernel| cu::cuLibraryGetKernel(kernel, library, Some(symbol.name))) {
        Err(Status::NOT_FOUND) => Err(INVALID_DEVICE_FUNCTION),
        found => found.map(|kernel| *known.get_or_init(|| kernel)),
    }
}

/// Whether an address lies in the program's code or static data, where no handle points.
fn is_in_program(address: HostPtr) -> bool {
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: `dladdr` only compares the address, and writes to `info`.
    unsafe { libc::dladdr(address.cast(), info.as_mut_ptr()) != 0 }
}

/// The current context's function for an entry.
pub fn function(entry: HostPtr) -> Result<Function> {
    let kernel = kernel(entry)?;
    let find = || cu::get(|function| cu::cuKernelGetFunction(function, kernel));
    match find_symbol(entry).as_ref().map(|symbol| &symbol.place) {
        Some(Place::Kernel(_, functions)) => functions.get(find),
        _ => find(),
    }
}

/// The address of the `__global__` function that the driver knows by one of these handles.
pub fn entry_of(wanted_kernel: Kernel, wanted_function: Function) -> Option<HostPtr> {
    let loaded = |(&(host, _), symbol): (&(HostPtr, ImageId), &Arc<Symbol>)| match &symbol.place {
        Place::Kernel(kernel, _) => Some((host, *kernel.get()?)),
        _ => None,
    };
    let kernels: Vec<_> = read().symbols.iter().filter_map(loaded).collect();
    let by_kernel = kernels.iter().find(|(_, kernel)| *kernel == wanted_kernel);
    let by_function = || {
        kernels
            .iter()
            .find(|(host, _)| function(*host) == Ok(wanted_function))
    };
    by_kernel.or_else(by_function).map(|&(host, _)| host)
}
