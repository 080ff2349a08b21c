//! Generates the exports, and the driver's functions with safe types.

use margay_cudart_table::emit;

fn main() {
    margay_table::generate("exports.rs", emit::exports);
    margay_table::generate("cu.rs", emit::safe_driver);
}
