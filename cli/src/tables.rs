//! What `margay ps` and `margay top` print.

use std::time::Duration;

use margay_node::{Survey, TenantRow, UseRow, inert};

/// Lines up rows under headings. Those that begin with `>` are flush right.
pub fn table<const COLUMNS: usize>(
    headings: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> String {
    let first = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<_> = [first]
        .into_iter()
        .chain(rows.map(|row| row.map(|cell| inert(&cell))))
        .collect();
    let widths: [_; COLUMNS] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; COLUMNS]| {
        let cells = row
            .iter()
            .zip(widths)
            .zip(headings)
            .map(|((cell, width), heading)| match heading.starts_with('>') {
                true => format!("{cell:>width$}"),
                false => format!("{cell:<width$}"),
            });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn size(bytes: u64) -> String {
    let units = [("T", 40), ("G", 30), ("M", 20), ("K", 10)];
    match units.into_iter().find(|(_, shift)| bytes >> shift > 0) {
        Some((unit, shift)) => {
            format!("{:.1}{unit}", bytes as f64 / (1_u64 << shift) as f64).replace(".0", "")
        }
        None => bytes.to_string(),
    }
}

pub fn part(used: u64, limit: Option<u64>) -> String {
    limit.map_or_else(
        || size(used),
        |limit| format!("{}/{}", size(used), size(limit)),
    )
}

fn clock(seconds: u64) -> String {
    format!(
        "{}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}

/// A number of things.
pub fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

fn gpus(survey: &Survey) -> String {
    let rows = survey.gpus.iter().map(|row| {
        let used = row.memory_used.map_or("?".to_owned(), size);
        let memory = format!("{used}/{}", size(row.gpu.memory));
        [
            row.gpu.index.to_string(),
            row.gpu.name.clone(),
            memory,
            row.gpu.uuid.to_string(),
        ]
    });
    let note = if survey.draining {
        "The node is draining.\n\n"
    } else {
        ""
    };
    note.to_owned() + &table([">GPU", "NAME", ">MEMORY", "UUID"], rows)
}

fn uses(survey: &Survey) -> impl Iterator<Item = (&TenantRow, &UseRow)> {
    survey
        .tenants
        .iter()
        .flat_map(|tenant| tenant.gpus.iter().map(move |row| (tenant, row)))
}

/// The GPUs, each tenant's use of them, and the clients.
pub fn ps(survey: &Survey) -> String {
    let tenants = uses(survey).map(|(tenant, row)| {
        [
            tenant.name.clone(),
            row.gpu.to_string(),
            part(row.memory, row.memory_limit),
            row.weight.to_string(),
            format!("{:.1}s", row.gpu_seconds),
            part(tenant.pinned, tenant.pinned_limit),
            format!("{}/{}", tenant.clients.len(), tenant.client_limit),
        ]
    });
    let clients = survey.tenants.iter().flat_map(|tenant| {
        tenant.clients.iter().map(|client| {
            [
                client.id.to_string(),
                tenant.name.clone(),
                client.pid.map_or("-".to_owned(), |pid| pid.to_string()),
                size(client.memory),
                size(client.pinned),
                client.calls.to_string(),
                clock(client.age_seconds),
                format!(
                    "{}{}",
                    client.origin,
                    if client.paused { " (paused)" } else { "" }
                ),
            ]
        })
    });
    let tenants = table(
        [
            "TENANT",
            ">GPU",
            ">MEMORY",
            ">WEIGHT",
            ">GPU TIME",
            ">PINNED",
            ">CLIENTS",
        ],
        tenants,
    );
    let clients = table(
        [
            ">CLIENT", "TENANT", ">PID", ">MEMORY", ">PINNED", ">CALLS", ">AGE", "FROM",
        ],
        clients,
    );
    let mut tables = vec![gpus(survey), tenants, clients];
    if survey.far_capacity > 0 || !survey.far.is_empty() {
        let row = |(name, &bytes): (&String, &u64)| {
            [name.clone(), part(bytes, Some(survey.far_capacity))]
        };
        tables.push(table(["TENANT", ">FAR MEMORY"], survey.far.iter().map(row)));
    }
    tables.join("\n")
}

/// The GPUs, and each tenant's rates between two surveys, busiest first.
pub fn top(before: &Survey, now: &Survey, span: Duration) -> String {
    let rates = uses(now).map(|(tenant, row)| {
        let earlier =
            uses(before).find(|(other, old)| other.name == tenant.name && old.gpu == row.gpu);
        let rate = |of: fn(&UseRow) -> f64| {
            (of(row) - earlier.map_or(0.0, |(_, old)| of(old))).max(0.0) / span.as_secs_f64()
        };
        let busy = rate(|row| row.gpu_seconds);
        let copied = row
            .copied
            .saturating_sub(earlier.map_or(0, |(_, old)| old.copied));
        let copied = u128::from(copied) * 1000 / span.as_millis().max(1);
        let cells = [
            tenant.name.clone(),
            row.gpu.to_string(),
            format!("{:.0}", 100.0 * busy.min(1.0)),
            row.weight.to_string(),
            part(row.memory, row.memory_limit),
            tenant.clients.len().to_string(),
            format!("{:.0}", rate(|row| row.calls as f64)),
            format!("{:.0}", rate(|row| row.waits as f64)),
            size(copied.try_into().unwrap_or(u64::MAX)),
            row.errors.to_string(),
        ];
        (busy, cells)
    });
    let mut rates: Vec<_> = rates.collect();
    rates.sort_by(|a, b| b.0.total_cmp(&a.0));
    let headings = [
        "TENANT", ">GPU", ">GPU%", ">WEIGHT", ">MEMORY", ">CLIENTS", ">CALLS/S", ">WAITS/S",
        ">BYTES/S", ">ERRORS",
    ];
    gpus(now) + "\n" + &table(headings, rates.into_iter().map(|(_, cells)| cells))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_cells_cannot_steer_the_terminal() {
        let rows = [
            ["é\x1b[2J", &part(1536 << 20, Some(4 << 30))],
            ["b", &size(512)],
        ];
        let text = table(
            ["NAME", ">MEMORY"],
            rows.into_iter().map(|row| row.map(str::to_owned)),
        );
        assert_eq!(
            text,
            "NAME    MEMORY\né\u{fffd}[2J  1.5G/4G\nb          512\n"
        );
    }
}
