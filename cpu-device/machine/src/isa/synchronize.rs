//! Barriers and fences.

use std::sync::atomic::{self, Ordering};

use super::memory::scope_is_wide;
use crate::code::{Action, Barrier, Kind, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::types::Type::{B32, Pred, U32};

/// Waits for the given lanes of the warp.
pub fn gather(d: &mut Decoder<'_, '_>, members: Slot) {
    d.emit(Kind::Collective(Box::new(|_, _, _| {})), &[], &[members]);
}

/// Waits for all lanes of the warp.
pub fn gather_warp(d: &mut Decoder<'_, '_>) {
    let all = d.constant(u64::MAX, B32);
    gather(d, all);
}

/// `bar` and `barrier`.
pub fn barrier(d: &mut Decoder<'_, '_>) -> Checked {
    if d.flag("warp") {
        d.require("sync")?;
        return d.input(0, B32).map(|members| gather(d, members));
    }
    d.flag("cta");
    d.flag("aligned");
    let (kind, result) = match d.one_of(&["sync", "arrive", "red"])? {
        "sync" => (Barrier::Sync, None),
        "arrive" => (Barrier::Arrive, None),
        _ => match d.one_of(&["popc", "and", "or"])? {
            "popc" => (Barrier::Count, Some(d.ty(&[U32])?)),
            "and" => (Barrier::All, Some(d.ty(&[Pred])?)),
            _ => (Barrier::Any, Some(d.ty(&[Pred])?)),
        },
    };
    let first = usize::from(result.is_some());
    let counted = kind == Barrier::Arrive || d.operand_count() > 2 * first + 1;
    let threads = if counted {
        d.input(first + 1, U32)?
    } else {
        d.constant(0, U32)
    };
    let mut inputs = vec![d.input(first, U32)?, threads];
    if result.is_some() {
        inputs.push(d.input(2 + usize::from(counted), Pred)?);
    }
    if counted {
        // Such a barrier counts warps, so it must be known which lanes exit instead of arriving.
        gather_warp(d);
    }
    let output = result.map(|ty| d.temporary(ty));
    d.emit(Kind::Barrier(kind), output.as_slice(), &inputs);
    result
        .zip(output)
        .map_or(Ok(()), |(ty, output)| d.finish(ty, output))
}

/// Adds a fence on the host.
pub fn order(d: &mut Decoder<'_, '_>, ordering: Ordering) {
    let fence = move |_: &mut crate::exec::Context<'_>, _: &_| {
        atomic::fence(ordering);
        Ok(())
    };
    d.perform(Action::new(fence), &[]);
}

/// `membar` and `fence`.
pub fn fence(d: &mut Decoder<'_, '_>) -> Checked {
    if d.flag("proxy") {
        d.require("alias")?;
    }
    d.choice(&["sc", "acq_rel", "acquire", "release"]);
    if scope_is_wide(d) {
        order(d, Ordering::SeqCst);
    }
    Ok(())
}
