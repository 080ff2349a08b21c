//! Special registers.

use std::time::{SystemTime, UNIX_EPOCH};

use super::decoder::Decoder;
use super::entry::RESERVED_SHARED_BYTES;
use crate::code::{Preset, Slot};
use crate::exec::lanewise::scalar;
use crate::limits;
use crate::types::Type;

/// Nanoseconds since 1970.
fn global_timer() -> u64 {
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    u64::try_from(now.as_nanos()).unwrap_or(u64::MAX)
}

fn preset(name: &str) -> Option<Preset> {
    if let Some((vector, axis)) = name.split_once('.') {
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        return match vector {
            "tid" => Some(Preset::ThreadIndex(axis)),
            "ntid" => Some(Preset::BlockSize(axis)),
            "ctaid" => Some(Preset::BlockIndex(axis)),
            "nctaid" => Some(Preset::GridSize(axis)),
            _ => None,
        };
    }
    let constant = |value: u32| Preset::Constant(value.into());
    let numbered = |prefix, count| {
        name.strip_prefix(prefix)
            .is_some_and(|n: &str| n.parse().is_ok_and(|n: u32| n < count))
    };
    Some(match name {
        "laneid" => Preset::Lane,
        "warpid" => Preset::Warp,
        "nwarpid" => constant(limits::MAX_THREADS_PER_MULTIPROCESSOR / limits::WARP_SIZE),
        "smid" => Preset::Multiprocessor,
        "nsmid" => constant(limits::multiprocessors()),
        "lanemask_eq" => Preset::LaneMask([false, true, false]),
        "lanemask_lt" => Preset::LaneMask([true, false, false]),
        "lanemask_le" => Preset::LaneMask([true, true, false]),
        "lanemask_gt" => Preset::LaneMask([false, false, true]),
        "lanemask_ge" => Preset::LaneMask([false, true, true]),
        "dynamic_smem_size" => Preset::DynamicSharedBytes,
        "total_smem_size" => Preset::TotalSharedBytes,
        "reserved_smem_offset_begin" | "reserved_smem_offset_0" => constant(0),
        "reserved_smem_offset_1" => constant(RESERVED_SHARED_BYTES / 2),
        "reserved_smem_offset_end" | "reserved_smem_offset_cap" => constant(RESERVED_SHARED_BYTES),
        // The cooperative groups header finds its grid's workspace in these two.
        "envreg1" => Preset::Workspace(32),
        "envreg2" => Preset::Workspace(0),
        _ if numbered("envreg", 32) || numbered("pm", 8) => constant(0),
        _ => return None,
    })
}

impl Decoder<'_, '_> {
    /// The value of a special register as a `ty`, if `name` is one.
    pub(super) fn special(&mut self, name: &str, ty: Type) -> Option<Slot> {
        let name = name.strip_prefix('%').filter(|_| ty != Type::Pred)?;
        let clock: fn() -> u64 = match name {
            "gridid" => return Some(self.builder.preset(Preset::LaunchSerial, ty.class())),
            "clock" | "clock64" => limits::clock,
            "clock_hi" => || limits::clock() >> 32,
            "globaltimer" | "globaltimer_lo" => global_timer,
            "globaltimer_hi" => || global_timer() >> 32,
            _ => {
                let value = self.builder.preset(preset(name)?, Type::U32.class());
                self.builder.uses.reserved_shared |= name.starts_with("reserved_smem");
                return Some(self.resize(value, Type::U32, ty.class()));
            }
        };
        let value = self.apply(scalar(move |_| clock()), ty, &[]);
        self.mark_polling();
        Some(value)
    }
}
