//! The instruction set: for each opcode, its forms and its meaning.
//!
//! Common forms become vectorized actions. Rare ones are computed lane by lane, and modifiers such
//! as `.ftz` become ops of their own, which keeps the amount of vectorized code small.

mod asynchronous;
mod atomic;
mod bits;
mod compare;
mod convert;
mod directed;
mod elementary;
mod float;
mod integer;
mod memory;
mod mma;
mod printf;
mod synchronize;
mod system;
mod texture;
mod video;
mod warp;
mod wmma;

pub use convert::resize;
pub use integer::add;
pub use system::Builtin;

use crate::compile::Decoder;
use crate::error::Checked;
use crate::types::Type::{self, *};

/// The integer types of arithmetic.
const INTEGERS: &[Type] = &[U16, U32, U64, S16, S32, S64];
/// The types that a register of 16 bits or more can be moved as.
const WORDS: &[Type] = &[B16, B32, B64, U16, U32, U64, S16, S32, S64, F32, F64];
const FLOATS: &[Type] = &[F16, F16x2, Bf16, Bf16x2, F32, F64];

/// Turns an instruction that does not transfer control into ops.
pub fn lower(d: &mut Decoder<'_, '_>) -> Checked {
    let is_float = d.next_type().is_some_and(Type::is_float);
    match d.opcode() {
        "add" | "sub" | "mul" | "mad" | "div" if is_float => float::arithmetic(d),
        "fma" | "rcp" | "sqrt" => float::arithmetic(d),
        "abs" | "neg" if is_float => float::sign(d),
        "min" | "max" if is_float => float::extreme(d),
        "copysign" => float::copysign(d),
        "testp" => float::classify(d),
        "rsqrt" | "sin" | "cos" | "lg2" | "ex2" | "tanh" => elementary::approximate(d),

        "add" | "sub" | "addc" | "subc" => integer::sum(d),
        "mul" | "mad" | "madc" => integer::product(d),
        "mul24" | "mad24" => integer::product24(d),
        "div" | "rem" => integer::quotient(d),
        "abs" | "neg" => integer::sign(d),
        "min" | "max" => integer::extreme(d),
        "sad" => integer::absolute_difference(d),
        "dp4a" | "dp2a" => integer::dot_product(d),

        "and" | "or" | "xor" | "not" => bits::boolean(d),
        "cnot" => bits::logical_not(d),
        "lop3" => bits::look_up(d),
        "shl" | "shr" => bits::shift(d),
        "shf" => bits::funnel_shift(d),
        "popc" | "clz" | "brev" | "bfind" => bits::scan(d),
        "fns" => bits::find_nth(d),
        "bfe" => bits::extract(d),
        "bfi" => bits::insert(d),
        "bmsk" | "szext" => bits::mask(d),
        "prmt" => bits::permute(d),

        "setp" => compare::set_predicate(d),
        "set" => compare::set(d),
        "selp" => compare::select(d),
        "slct" => compare::select_by_sign(d),

        "mov" => convert::r#move(d),
        "cvt" => convert::convert(d),

        "ld" | "ldu" => memory::load(d),
        "st" => memory::store(d),
        "cvta" => memory::convert_address(d),
        "isspacep" => memory::test_space(d),
        "prefetch" | "prefetchu" | "applypriority" | "discard" | "createpolicy" => memory::hint(d),
        "atom" | "red" => atomic::atomic(d),
        "cp" => asynchronous::copy(d),
        "mbarrier" => asynchronous::barrier(d),

        "bar" | "barrier" => synchronize::barrier(d),
        "membar" | "fence" => synchronize::fence(d),
        "shfl" => warp::shuffle(d),
        "vote" => warp::vote(d),
        "match" => warp::r#match(d),
        "redux" => warp::reduce(d),
        "activemask" => warp::active_mask(d),
        "wmma" => wmma::lower(d),
        "mma" => mma::multiply(d),
        "ldmatrix" => mma::load(d),

        "tex" | "tld4" => texture::fetch(d),
        "txq" | "suq" => texture::query(d),
        "suld" | "sust" => texture::surface(d),

        "trap" | "brkpt" => system::trap(d),
        "nanosleep" => system::sleep(d),
        "pmevent" => system::count_event(d),
        opcode if opcode.starts_with('v') => video::lower(d),
        _ => Err(d.unknown()),
    }
}
