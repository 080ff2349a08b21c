//! Macros that declare C types, and the record they keep for comparing with NVIDIA's headers.

/// Named values that share a prefix in C.
#[derive(Debug)]
pub struct Constants {
    /// The name of the Rust type or module.
    pub name: &'static str,
    /// The C enumeration, or nothing for flags.
    pub c_type: &'static str,
    /// What C puts before each value's name.
    pub prefix: &'static str,
    /// The names without their prefix, and the values.
    pub values: &'static [(&'static str, u32)],
}

/// The layout of a structure.
#[derive(Debug)]
pub struct Layout {
    /// The name of the Rust type.
    pub name: &'static str,
    /// The C type; `TYPE.member` for one without a name; nothing for a run of fields that C
    /// spells out in the enclosing structure.
    pub c_type: &'static str,
    /// The size in bytes.
    pub size: usize,
    /// Names and offsets, in order. A name that starts with `padding` has no counterpart in C.
    pub fields: &'static [(&'static str, usize)],
}

/// Every enumeration and set of flags in this crate.
pub fn constants() -> impl Iterator<Item = &'static Constants> {
    let enums = crate::enums::DECLARED.into_iter().flatten();
    enums.chain(crate::flags::CONSTANTS)
}

/// Every structure in this crate.
pub fn layouts() -> impl Iterator<Item = &'static Layout> {
    crate::structs::DECLARED.into_iter().flatten()
}

/// Declares C enumerations as integers with named values, and lists them in `CONSTANTS`.
#[macro_export]
macro_rules! c_enums {
    ($($(#[$doc:meta])* $name:ident = $c_type:literal, $prefix:literal {
        $($variant:ident = $value:expr),* $(,)?
    })*) => {
        $(
            $(#[$doc])*
            #[repr(transparent)]
            #[derive(Clone, Copy, Default, PartialEq, Eq, Hash, $crate::Pod, $crate::Zeroable)]
            pub struct $name(pub u32);

            #[allow(non_upper_case_globals, reason = "the names are C's")]
            impl $name {
                $(
                    #[doc = concat!("`", $prefix, stringify!($variant), "`")]
                    pub const $variant: Self = Self($value);
                )*

                /// Every named value, without C's prefix.
                pub const VALUES: &[(&str, u32)] = &[$((stringify!($variant), $value)),*];

                /// The value's name without C's prefix, if it has one.
                pub fn name(self) -> Option<&'static str> {
                    let known = Self::VALUES.iter().find(|(_, value)| *value == self.0);
                    known.map(|(name, _)| *name)
                }
            }

            impl ::std::fmt::Debug for $name {
                fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                    match self.name() {
                        Some(name) => f.write_str(name),
                        None => write!(f, "{}", self.0),
                    }
                }
            }
        )*

        pub(crate) const CONSTANTS: &[$crate::declare::Constants] = &[$(
            $crate::declare::Constants {
                name: stringify!($name),
                c_type: $c_type,
                prefix: $prefix,
                values: $name::VALUES,
            }
        ),*];
    };
}

/// Declares modules of flag bits, and lists them in `CONSTANTS`.
#[macro_export]
macro_rules! c_flags {
    ($($(#[$doc:meta])* $name:ident = $prefix:literal {
        $($flag:ident = $value:expr),* $(,)?
    })*) => {
        $(
            $(#[$doc])*
            pub mod $name {
                $(
                    #[doc = concat!("`", $prefix, stringify!($flag), "`")]
                    pub const $flag: u32 = $value;
                )*

                /// Every bit that one of these flags has.
                pub const KNOWN: u32 = $($flag)|*;
            }
        )*

        pub(crate) const CONSTANTS: &[$crate::declare::Constants] = &[$(
            $crate::declare::Constants {
                name: stringify!($name),
                c_type: "",
                prefix: $prefix,
                values: &[$((stringify!($flag), $value)),*],
            }
        ),*];
    };
}

/// Declares C structures that have no hidden padding, and lists them in `LAYOUTS`.
#[macro_export]
macro_rules! c_structs {
    ($($(#[$doc:meta])* $name:ident = $c_type:literal {
        $($field:ident: $type:ty),* $(,)?
    })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug, PartialEq, $crate::Pod, $crate::Zeroable)]
            pub struct $name {
                $(
                    #[doc = concat!("The field that C declares in this place: ", stringify!($field), ".")]
                    pub $field: $type,
                )*
            }

            impl Default for $name {
                fn default() -> Self {
                    $crate::Zeroable::zeroed()
                }
            }
        )*

        pub(crate) const LAYOUTS: &[$crate::declare::Layout] = &[$(
            $crate::declare::Layout {
                name: stringify!($name),
                c_type: $c_type,
                size: size_of::<$name>(),
                fields: &[$((stringify!($field), ::std::mem::offset_of!($name, $field))),*],
            }
        ),*];
    };
}
