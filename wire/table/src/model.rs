//! What the table says about one function.

/// One function.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The file that declares it, without its extension.
    pub topic: &'static str,
    /// The symbol's name.
    pub name: String,
    /// How it is served.
    pub service: Service,
    /// Its parameters. An alias has those of its target, some of them marked as omitted.
    pub params: Vec<Param>,
    /// The CUDA version from which `cuGetProcAddress` gives this symbol for its base name.
    pub since: u32,
    /// The suffix of its twin for the per-thread default stream.
    pub twin: Option<&'static str>,
    /// The parameter that names the object which the call destroys.
    pub destroys: Option<String>,
    /// The rest of its attributes.
    pub traits: Vec<Trait>,
}

/// How a function is served.
#[derive(Clone, Debug, PartialEq)]
pub enum Service {
    /// It crosses the channel under this number, which never changes.
    Forwarded(u16),
    /// The guest library turns it into other calls that cross the channel.
    Composed,
    /// The guest library answers it.
    Local,
    /// It is this other function, with zero for the omitted parameters.
    Alias(String),
    /// It returns `NOT_SUPPORTED`, for this reason.
    Unsupported(Gap, String),
}

/// Why a function is unsupported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    /// It is outside Margay's scope.
    Excluded,
    /// NVIDIA has deprecated or replaced it.
    Obsolete,
    /// It is in scope, and not implemented.
    Missing,
}

/// An attribute of a forwarded call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trait {
    /// The guest's export is written by hand, around the generated stub.
    Guest,
    /// The worker calls a function written by hand in place of the driver's.
    Host,
    /// The stub's caller decides whether to wait.
    Defer,
    /// The call is deferred if it has succeeded before with the same arguments.
    Repeat,
    /// Its answer is remembered, since only destroying something can change it.
    Fixed,
    /// It may affect any earlier work, so it passes no other thread's backlog.
    Fence,
    /// It does not wait its turn among the threads, and ignores sticky errors.
    Unordered,
    /// Its results are returned even when it fails.
    Always,
    /// It gives a stream work that may touch mapped host memory.
    Submits,
    /// Its caller has made ready the host memory that it names.
    Prepared,
    /// The client can do without it, on a host that is too old to know it.
    Optional,
}

/// One parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    /// Its name.
    pub name: String,
    /// How it is passed.
    pub mode: Mode,
    /// The Rust type of the value, or of an array's elements.
    pub type_name: String,
    /// The parameter that gives an array's length.
    pub len: Option<Length>,
    /// What the returned objects end with: parameters, or `context` for the current one.
    pub owners: Vec<String>,
    /// Whether an alias leaves it out.
    pub omitted: bool,
}

/// How a parameter is passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// By value.
    Value,
    /// As a C string.
    Str,
    /// By a pointer that the callee reads.
    In,
    /// By a pointer that the callee writes.
    Out,
    /// By a pointer that the callee reads and writes.
    InOut,
    /// By a pointer that receives a new handle, whose value the client chooses.
    New,
}

/// Where an array's length is.
#[derive(Clone, Debug, PartialEq)]
pub enum Length {
    /// In this parameter.
    Value(String),
    /// Behind this pointer parameter.
    Pointee(String),
}

impl Entry {
    /// Whether the entry has an attribute.
    pub fn is(&self, wanted: Trait) -> bool {
        self.traits.contains(&wanted)
    }

    /// The call's number on the channel.
    pub fn number(&self) -> Option<u16> {
        match self.service {
            Service::Forwarded(number) => Some(number),
            _ => None,
        }
    }

    /// Whether this is one of the channel's own calls, which no library exports.
    pub fn is_internal(&self) -> bool {
        !self.name.starts_with("cu")
    }

    /// The name without its `_v2` or the like.
    pub fn base_name(&self) -> &str {
        self.name
            .split_once("_v")
            .map_or(&self.name, |(base, _)| base)
    }

    /// The symbols that a driver exports for this entry: its own, then its twin's.
    pub fn symbols(&self) -> impl Iterator<Item = String> {
        let twin = self.twin.map(|suffix| format!("{}{suffix}", self.name));
        [self.name.clone()].into_iter().chain(twin)
    }

    /// The parameters of the C function.
    pub fn c_params(&self) -> impl Iterator<Item = &Param> {
        self.params.iter().filter(|param| !param.omitted)
    }

    /// Whether the implementation needs telling which default stream its caller meant, because
    /// no stream parameter can say so.
    pub fn takes_default_stream(&self) -> bool {
        self.twin.is_some() && !self.params.iter().any(Param::is_stream)
    }
}

impl Param {
    /// Whether this is a stream, passed by value.
    pub fn is_stream(&self) -> bool {
        self.mode == Mode::Value && self.type_name == "Stream"
    }
}
