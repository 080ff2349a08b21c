//! What a table declares.

use rustc_hash::FxHashMap;

use crate::{Expression, Refusal};

/// The most integers and pointers that a function may take.
pub const MAX_WORDS: usize = 32;
/// The most floating-point values that a function may take. That many always travel in registers.
pub const MAX_FLOATS: usize = 8;
/// The most scalars in the program's own memory that one variant pack may point at.
pub const MAX_HOST_SCALARS: usize = 64;
/// What stands in a request for the address of such a scalar.
pub const HOST_SCALAR: u64 = u64::MAX;

/// What both ends remember of an object, in the order of [`Kind::fields`].
pub type Fields = [i64; 8];

/// One library's functions and statuses.
#[derive(Debug, Default)]
pub struct Table {
    /// In the table's order.
    pub entries: Vec<Entry>,
    /// The name of each status.
    pub statuses: Vec<(u32, String)>,
    /// What those names start with.
    pub status_prefix: String,
    pub(crate) by_key: FxHashMap<u32, usize>,
    pub(crate) codes: [u32; Trouble::ALL.len()],
}

impl Table {
    /// The function whose name has this [`key`](crate::key).
    pub fn find(&self, key: u32) -> Option<&Entry> {
        self.by_key.get(&key).map(|&index| &self.entries[index])
    }

    /// The library's own status for something that Margay refuses.
    pub fn code(&self, trouble: Trouble) -> u32 {
        self.codes[trouble as usize]
    }

    /// The name of a status.
    pub fn status_name(&self, status: u32) -> Option<&str> {
        let named = self.statuses.iter().find(|(code, _)| *code == status);
        named.map(|(_, name)| name.as_str())
    }
}

/// Why a call does not reach the library. The order is that of a table's `codes` line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// It is not forwarded, or the host's library lacks it.
    Unsupported,
    /// An argument is impossible.
    Invalid,
    /// A handle names no object of its kind.
    BadHandle,
    /// There is no library or no GPU to call.
    Absent,
    /// The channel or the context has failed.
    Failed,
    /// A limit has been reached.
    Exhausted,
}

impl Trouble {
    /// All of them, in order.
    pub const ALL: [Self; 6] = [
        Self::Unsupported,
        Self::Invalid,
        Self::BadHandle,
        Self::Absent,
        Self::Failed,
        Self::Exhausted,
    ];
}

/// A type of handle or descriptor.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Kind {
    /// Its name in the table.
    pub name: String,
    /// The [`key`](crate::key) of its name, which is the same in every library's table.
    pub key: u32,
    /// Its type in C.
    pub c_type: String,
    /// The names of what is remembered of each.
    pub fields: Vec<String>,
    /// Whether it belongs to a context and queues work, unlike a descriptor.
    pub is_handle: bool,
    /// Whether it is an `int` in C, and not a pointer.
    pub is_narrow: bool,
    /// Whether callers may keep one in memory of their own.
    pub is_in_place: bool,
    /// The key of another kind that may stand in for it.
    pub substitute: Option<u32>,
    pub(crate) stream_field: Option<usize>,
}

impl Kind {
    /// Whether an object of the kind with this key will do.
    pub fn accepts(&self, key: u32) -> bool {
        key == self.key || Some(key) == self.substitute
    }

    /// The refusal of an id that names no object of this kind.
    pub fn stale(&self) -> Refusal {
        let trouble = if self.is_handle {
            Trouble::BadHandle
        } else {
            Trouble::Invalid
        };
        trouble.because(format_args!(
            "its {} has been destroyed, or never was one",
            self.c_type
        ))
    }

    /// The id of the stream on which an object with these fields queues work.
    pub fn stream(&self, fields: &Fields) -> Option<u64> {
        self.stream_field.map(|index| fields[index].cast_unsigned())
    }
}

/// The type of a value, or of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// A signed integer or an enumeration, of this many bytes.
    Signed(usize),
    /// An unsigned integer.
    Unsigned(usize),
    /// A floating-point number.
    Float(usize),
    /// Bytes that hold no handle and no address.
    Opaque(usize),
    /// A library's object.
    Object(&'static Kind),
    /// An object that the caller made, and that the library fills in.
    Filled(&'static Kind),
    /// A stream.
    Stream,
    /// A CUDA graph.
    Graph,
    /// An address in device memory.
    Address,
    /// An address in device memory, or that of a scalar in the program's own.
    Either,
}

impl Element {
    /// Its size in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Signed(size) | Self::Unsigned(size) | Self::Float(size) | Self::Opaque(size) => {
                size
            }
            Self::Object(kind) if kind.is_narrow => 4,
            _ => 8,
        }
    }

    /// Whether it means the same to the guest and the host, and needs no check.
    pub fn is_plain(self) -> bool {
        matches!(
            self,
            Self::Signed(_) | Self::Unsigned(_) | Self::Float(_) | Self::Opaque(_)
        )
    }

    /// A value of this type, extended from whatever else its register held.
    pub fn extend(self, word: u64) -> u64 {
        let unused = 64 - 8 * self.size().min(8);
        match self {
            Self::Signed(_) => ((word << unused).cast_signed() >> unused).cast_unsigned(),
            _ => word << unused >> unused,
        }
    }
}

/// The type of an attribute's value, by the number that selects it. Others are not supported.
#[derive(Debug, PartialEq, Eq)]
pub struct Cases(pub Vec<(std::ops::RangeInclusive<i128>, Element)>);

/// What a pointer points at.
#[derive(Debug)]
pub enum Target {
    /// Always the same type.
    Fixed(Element),
    /// A type that another argument selects.
    Selected(&'static Cases, Expression),
}

/// What a library does with the memory behind a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It is device memory.
    Device,
    /// It reads it.
    In,
    /// It reads a factor, whose value has no bearing on success unless it is zero.
    Scalar,
    /// It writes it.
    Out,
    /// It does both.
    InOut,
    /// It works in it during the call.
    Scratch,
    /// It stores the address of its own constants there.
    Static,
}

/// A parameter that is a pointer.
#[derive(Debug)]
pub struct Pointer {
    /// What happens to the memory.
    pub access: Access,
    /// What it holds.
    pub target: Target,
    /// How many elements it holds. Only for device memory may that be unknown.
    pub count: Option<Expression>,
    /// Whether the count follows from what another pointer points at.
    pub is_late: bool,
    /// Whether the count is of bytes.
    pub counts_bytes: bool,
    /// Unless this is zero, it is device memory after all.
    pub on_device: Option<Expression>,
    /// How many elements the library has written, if not all.
    pub written: Option<Expression>,
}

/// How a parameter is passed.
#[derive(Debug)]
pub enum Form {
    /// As it is.
    Value(Element),
    /// As a place for a new object, whose id the guest makes.
    New(&'static Kind),
    /// As a pointer to anything else.
    Pointer(Box<Pointer>),
}

/// One parameter.
#[derive(Debug)]
pub struct Parameter {
    /// Its name in the table.
    pub name: String,
    /// How it is passed.
    pub form: Form,
}

impl Parameter {
    /// The kind of object that it names or receives.
    pub fn kind(&self) -> Option<&'static Kind> {
        match self.form {
            Form::Value(Element::Object(kind)) | Form::New(kind) => Some(kind),
            _ => None,
        }
    }

    /// Its argument, extended from whatever else its register held.
    pub fn extend(&self, word: u64) -> u64 {
        match self.form {
            Form::Value(element) => element.extend(word),
            _ => word,
        }
    }
}

/// How a function is served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Service {
    /// The host's library runs it.
    Forwarded,
    /// The guest's routine of this name does.
    Local(String),
    /// It is refused, for this reason.
    Missing(String),
}

/// What a function returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Returns {
    /// One of its library's statuses.
    Status,
    /// A value, which is zero if the call is refused.
    Value(Element),
    /// A string.
    Text,
    /// Nothing.
    Nothing,
}

/// Whether a call waits for the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Waiting {
    /// It always does.
    #[default]
    Always,
    /// Not once it has succeeded with the same arguments, unless it returns something in host memory.
    Repeat,
    /// It is answered from memory once it has succeeded with the same arguments.
    Fixed,
}

/// An object that a call changes.
#[derive(Debug)]
pub struct Change {
    /// The parameter that names it.
    pub object: usize,
    /// The parameter that says which of its attributes is replaced.
    pub attribute: Option<usize>,
}

/// A field that a successful call sets.
#[derive(Debug)]
pub struct Setting {
    /// The parameter that names the object.
    pub object: usize,
    /// The field's index.
    pub field: usize,
    /// Its new value.
    pub value: Expression,
}

/// What an entry says after its parameters.
#[derive(Debug, Default)]
pub struct Effects {
    /// Whether it waits.
    pub waiting: Waiting,
    /// Whether it may queue work on its stream.
    pub is_work: bool,
    /// Whether it needs a context although it takes no handle.
    pub needs_context: bool,
    /// Whether its results come back even when it fails.
    pub always_returns: bool,
    /// The objects that it changes.
    pub changes: Vec<Change>,
    /// The fields that it sets.
    pub settings: Vec<Setting>,
    /// The parameter whose object it ends.
    pub destroys: Option<usize>,
    /// The parameter whose object points at scalars in the program's memory, which it reads.
    pub reads: Option<usize>,
}

/// One function.
#[derive(Debug)]
pub struct Entry {
    /// Its symbol.
    pub name: String,
    /// The [`key`](crate::key) of its name.
    pub key: u32,
    /// How it is served.
    pub service: Service,
    /// Its parameters. Those of a missing function are not declared.
    pub parameters: Vec<Parameter>,
    /// What it returns.
    pub returns: Returns,
    /// What it does.
    pub effects: Effects,
}

impl Entry {
    /// Whether the call changes the object that a parameter names.
    pub fn changes(&self, parameter: usize) -> bool {
        let changes = &self.effects.changes;
        changes.iter().any(|change| change.object == parameter)
    }

    /// Its pointers, each with its parameter's index.
    pub fn pointers(&self) -> impl Iterator<Item = (usize, &Pointer)> {
        let parameters = self.parameters.iter().enumerate();
        parameters.filter_map(|(index, parameter)| match &parameter.form {
            Form::Pointer(pointer) => Some((index, &**pointer)),
            _ => None,
        })
    }

    /// Whether a value that the library returned means success.
    pub fn succeeded(&self, value: u64) -> bool {
        self.returns != Returns::Status || value == 0
    }
}
