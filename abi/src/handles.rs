//! The driver's opaque handles.

use std::fmt;

use bytemuck::{Pod, Zeroable};

/// A value that names one of the driver's objects.
pub trait Handle: Pod + Eq + fmt::Debug {
    /// Which kind of object it names.
    const KIND: HandleKind;

    /// The handle with these bits.
    fn from_bits(bits: u64) -> Self {
        bytemuck::cast(bits)
    }

    /// The handle's bits.
    fn bits(self) -> u64 {
        bytemuck::cast(self)
    }
}

macro_rules! handles {
    ($($name:ident = $c_type:literal, $number:literal;)*) => {
        /// The kinds of handle. Their numbers are part of the wire protocol.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum HandleKind {
            $(#[doc = concat!("`", $c_type, "`")] $name = $number,)*
        }

        /// Each handle's Rust and C type names.
        pub const HANDLE_TYPES: &[(&str, &str)] = &[$((stringify!($name), $c_type)),*];

        $(
            #[doc = concat!("`", $c_type, "`")]
            #[repr(transparent)]
            #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
            pub struct $name(pub u64);

            impl $name {
                /// No object.
                pub const NULL: Self = Self(0);

                /// Whether this names no object.
                pub fn is_null(self) -> bool {
                    self == Self::NULL
                }
            }

            impl Handle for $name {
                const KIND: HandleKind = HandleKind::$name;
            }

            impl fmt::Debug for $name {
                fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                    write!(f, "{:#x}", self.0)
                }
            }
        )*
    };
}

handles! {
    Context = "CUcontext", 1;
    Stream = "CUstream", 2;
    Event = "CUevent", 3;
    Module = "CUmodule", 4;
    Function = "CUfunction", 5;
    Library = "CUlibrary", 6;
    Kernel = "CUkernel", 7;
    LinkState = "CUlinkState", 8;
    Array = "CUarray", 9;
    MipmappedArray = "CUmipmappedArray", 10;
    Allocation = "CUmemGenericAllocationHandle", 11;
    MemPool = "CUmemoryPool", 12;
    Graph = "CUgraph", 13;
    GraphNode = "CUgraphNode", 14;
    GraphExec = "CUgraphExec", 15;
    UserObject = "CUuserObject", 16;
    GreenContext = "CUgreenCtx", 17;
    TextureRef = "CUtexref", 18;
    SurfaceRef = "CUsurfref", 19;
}

impl Stream {
    /// The current context's default stream, which orders against every blocking stream.
    pub const LEGACY: Self = Self(1);
    /// The calling thread's own default stream.
    pub const PER_THREAD: Self = Self(2);

    /// This stream, or `default` in place of null.
    #[inline]
    pub fn or(self, default: Self) -> Self {
        if self.is_null() { default } else { self }
    }

    /// Whether this is null or one of the default streams, which no call creates.
    pub fn is_builtin(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}
