//! What `margay ps` and `margay top` print of a whole pool.

use std::cmp::Reverse;

use margay_pool::{Census, NodeRecord, TenantUse};

use crate::tables::{part, size, table};

fn nodes(census: &Census) -> String {
    let row = |(name, node): (&String, &NodeRecord)| {
        let count = |is_counted: fn(u32) -> bool| {
            let groups = node.gpus.iter();
            let groups = groups.filter(|it| is_counted(it.claimed.and(it.unclaimed).holders));
            groups.map(|it| it.indices.len()).sum::<usize>().to_string()
        };
        let or_dash = |text: String| if text.is_empty() { "-".into() } else { text };
        [
            name.clone(),
            count(|_| true),
            count(|holders| holders == 0),
            format!("{:.1}", node.load),
            size(node.free_memory),
            or_dash(node.transports.join(",")),
            or_dash(node.address.clone()),
            if node.draining { "draining" } else { "up" }.to_owned(),
        ]
    };
    let headings = [
        "NODE",
        ">GPUS",
        ">FREE",
        ">LOAD",
        ">FREE RAM",
        "TRANSPORTS",
        "ADDRESS",
        "STATE",
    ];
    table(headings, census.nodes.iter().map(row))
}

fn gpus(census: &Census) -> String {
    let mut rows = Vec::new();
    for (name, node) in &census.nodes {
        let measured = census.usage.get(name).map(|usage| &usage.free_memory);
        for group in &node.gpus {
            rows.extend(group.indices.iter().map(|&index| {
                let free = measured
                    .into_iter()
                    .flatten()
                    .find(|(gpu, _)| *gpu == index);
                let used = free.map(|(_, free)| size(group.memory.saturating_sub(*free)));
                let cells = [
                    name.clone(),
                    index.to_string(),
                    group.model.clone(),
                    format!("{}/{}", used.as_deref().unwrap_or("?"), size(group.memory)),
                    group.claimed.and(group.unclaimed).to_string(),
                ];
                ((name, index), cells)
            }));
        }
    }
    rows.sort();
    let rows = rows.into_iter().map(|(_, cells)| cells);
    table(["NODE", ">GPU", "NAME", ">MEMORY", "BOOKED"], rows)
}

fn claims(census: &Census) -> String {
    let rows = census.claims.iter().flat_map(|(id, parts)| {
        parts.iter().map(move |(node, claim)| {
            let gpus: Vec<_> = claim.gpus.iter().map(ToString::to_string).collect();
            let is_lost = !census.nodes.contains_key(node);
            [
                id.clone(),
                claim.holder.clone(),
                claim.from.clone(),
                format!("{node}{}", if is_lost { " (lost)" } else { "" }),
                gpus.join(","),
                match claim.booking {
                    it if it.exclusive => "exclusive".to_owned(),
                    it if it.unlimited => "shared".to_owned(),
                    it => size(it.memory),
                },
                claim.transport.clone(),
            ]
        })
    });
    table(
        ["CLAIM", "HOLDER", "FROM", "NODE", "GPUS", "HAS", "BY"],
        rows,
    )
}

/// Each tenant's use of each GPU, after the cells that say whose and where it is.
fn uses(census: &Census) -> impl Iterator<Item = ([String; 3], &TenantUse)> {
    census.usage.iter().flat_map(move |(node, usage)| {
        usage.tenants.iter().map(move |row| {
            let id = row.tenant.rsplit_once('/').map(|(_, id)| id);
            let claim = id.and_then(|id| census.claims.get(id)?.get(node));
            let holder = claim.map_or("-", |claim| &claim.holder);
            ([row.tenant.clone(), holder.to_owned(), node.clone()], row)
        })
    })
}

/// The nodes, their GPUs, the claims, and each tenant's memory.
pub fn ps(census: &Census) -> String {
    let tenants = uses(census).map(|([tenant, holder, node], row)| {
        let memory = part(row.memory, row.memory_limit);
        [
            tenant,
            holder,
            node,
            row.gpu.to_string(),
            memory,
            row.clients.to_string(),
        ]
    });
    let tenants = table(
        ["TENANT", "HOLDER", "NODE", ">GPU", ">MEMORY", ">CLIENTS"],
        tenants,
    );
    let summary = format!("{census}\n");
    [
        summary,
        nodes(census),
        gpus(census),
        claims(census),
        tenants,
    ]
    .join("\n")
}

/// Each tenant's rates, busiest first, and then the nodes, for which a screen may have no room.
pub fn top(census: &Census) -> String {
    let mut uses: Vec<_> = uses(census).collect();
    uses.sort_by_key(|(_, row)| Reverse((row.busy, row.calls)));
    let rows = uses.into_iter().map(|([tenant, holder, node], row)| {
        [
            tenant,
            holder,
            node,
            row.gpu.to_string(),
            row.busy.to_string(),
            part(row.memory, row.memory_limit),
            row.clients.to_string(),
            row.calls.to_string(),
            size(row.copied),
        ]
    });
    let headings = [
        "TENANT", "HOLDER", "NODE", ">GPU", ">GPU%", ">MEMORY", ">CLIENTS", ">CALLS/S", ">BYTES/S",
    ];
    [format!("{census}\n"), table(headings, rows), nodes(census)].join("\n")
}
