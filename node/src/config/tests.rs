//! The file's rules.
