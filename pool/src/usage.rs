//! What a node's tenants use, as rates.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Instant;

use margay_node::{GpuRow, Survey, TenantRow, UseRow};

use crate::record::VERSION;
use crate::{TenantUse, UsageRecord};

/// The most rows that a node publishes. `margay ps` on the node itself shows all.
const MAX_ROWS: usize = 256;

/// The last survey, and when it was taken.
pub struct Meter(Survey, Instant);

fn uses(survey: &Survey) -> impl Iterator<Item = (&TenantRow, &UseRow)> {
    let tenants = survey.tenants.iter();
    tenants.flat_map(|tenant| tenant.gpus.iter().map(move |row| (tenant, row)))
}

impl Meter {
    pub fn new(survey: Survey) -> Self {
        Self(survey, Instant::now())
    }

    /// The use since the last reading.
    pub fn read(&mut self, survey: Survey) -> UsageRecord {
        let Self(before, then) = std::mem::replace(self, Self::new(survey));
        let seconds = (self.1 - then).as_secs_f64().max(0.1);
        let before = uses(&before).map(|(tenant, row)| ((&tenant.name, row.gpu), row));
        let before: HashMap<_, _> = before.collect();
        let row = |(tenant, row): (&TenantRow, &UseRow)| {
            let old = before.get(&(&tenant.name, row.gpu));
            #[allow(clippy::cast_possible_truncation, reason = "it saturates")]
            let rate = |of: fn(&UseRow) -> f64| {
                ((of(row) - old.map_or(0.0, |old| of(old))) / seconds).round() as u64
            };
            TenantUse {
                tenant: tenant.name.clone(),
                gpu: row.gpu,
                memory: row.memory,
                memory_limit: row.memory_limit,
                clients: tenant.clients.len(),
                busy: rate(|row| row.gpu_seconds * 100.0).min(100),
                calls: rate(|row| row.calls as f64),
                copied: rate(|row| row.copied as f64),
            }
        };
        let mut tenants: Vec<_> = uses(&self.0).map(row).collect();
        tenants.sort_by_key(|row| Reverse((row.busy, row.memory)));
        tenants.truncate(MAX_ROWS);
        let free = |row: &GpuRow| {
            Some((
                row.gpu.index,
                row.gpu.memory.saturating_sub(row.memory_used?),
            ))
        };
        UsageRecord {
            version: VERSION,
            free_memory: self.0.gpus.iter().filter_map(free).collect(),
            tenants,
        }
    }
}
