//! Which GPUs a claim takes, of those that it could.

use std::cmp::Reverse;

use margay_node::{Booking, Policy};

use crate::Reach;

/// The most nodes on which one program can have GPUs.
pub const MAX_NODES: usize = margay_wire::sites::MAX_SITES as usize;

/// A node that has GPUs on which the claim fits.
#[derive(Clone, Debug)]
pub struct Offer {
    /// What the caller knows it by.
    pub node: usize,
    pub reach: Reach,
    /// In hundredths.
    pub load: u32,
    /// How many GPUs it has, and how many holders they have between them.
    pub size: usize,
    pub holders: u32,
    pub gpus: Vec<Vacancy>,
}

/// One such GPU.
#[derive(Clone, Copy, Debug)]
pub struct Vacancy {
    pub index: usize,
    pub holders: u32,
    /// The memory that nobody has been promised.
    pub free: u64,
}

/// Nodes, each with the indices of the GPUs to take there, nearest first.
pub type Plan = Vec<(usize, Vec<usize>)>;

/// Finds a plan if there is any. Of nodes that are equally good, it takes the first.
pub fn choose(mut offers: Vec<Offer>, count: usize, each: Booking, policy: Policy) -> Option<Plan> {
    for offer in &mut offers {
        // Those with no limit always fit, so packing them would put all on one GPU.
        offer.gpus.sort_by_key(|gpu| match policy {
            Policy::Pack if !each.unlimited => (u32::from(gpu.holders == 0), gpu.free),
            _ => (gpu.holders, u64::MAX - gpu.free),
        });
    }
    let preferred = match policy {
        Policy::Pack => pack(&offers, count, each, |offer| offer.reach),
        Policy::Spread => spread(&offers, count),
    };
    // The preferences may need more nodes than a program can use.
    let mut takes = preferred.or_else(|| pack(&offers, count, each, |_| Reach::Tcp))?;
    takes.sort_by_key(|&(at, _)| offers[at].reach);
    let part = |(at, count): (usize, usize)| {
        let mut gpus: Vec<_> = offers[at].gpus[..count].iter().map(|it| it.index).collect();
        gpus.sort_unstable();
        (offers[at].node, gpus)
    };
    Some(takes.into_iter().map(part).collect())
}

/// Positions in the offers, each with how many of its first GPUs to take.
type Takes = Vec<(usize, usize)>;

fn pack(
    offers: &[Offer],
    mut count: usize,
    each: Booking,
    reach: impl Fn(&Offer) -> Reach,
) -> Option<Takes> {
    let mut takes = Takes::new();
    while count > 0 && takes.len() < MAX_NODES {
        let cost = |&at: &usize| {
            let offer = &offers[at];
            let taken = &offer.gpus[..count.min(offer.gpus.len())];
            let harm = |gpu: &Vacancy| match each.unlimited {
                true => u64::from(gpu.holders),
                false => u64::from(gpu.holders == 0),
            };
            let harm: u64 = taken.iter().map(harm).sum();
            let (is_idle, left) = (offer.holders == 0, offer.gpus.len());
            (
                reach(offer),
                Reverse(taken.len()),
                harm,
                is_idle,
                left,
                offer.load,
            )
        };
        let unused = (0..offers.len()).filter(|at| takes.iter().all(|(other, _)| other != at));
        let best = unused.min_by_key(cost)?;
        let taken = count.min(offers[best].gpus.len());
        takes.push((best, taken));
        count -= taken;
    }
    (count == 0).then_some(takes)
}

fn spread(offers: &[Offer], count: usize) -> Option<Takes> {
    let (mut takes, mut taken) = (Vec::new(), vec![0; offers.len()]);
    for _ in 0..count {
        let cost = |at: usize| {
            let (offer, taken) = (&offers[at], taken[at]);
            let next: &Vacancy = offer.gpus.get(taken)?;
            let fullness = (u64::from(offer.holders) + taken as u64) * 1024 / offer.size as u64;
            let cost = (offer.reach, next.holders, taken, fullness, offer.load, at);
            (taken > 0 || takes.len() < MAX_NODES).then_some(cost)
        };
        let (.., best) = (0..offers.len()).filter_map(cost).min()?;
        takes.extend((taken[best] == 0).then_some(best));
        taken[best] += 1;
    }
    Some(takes.into_iter().map(|at| (at, taken[at])).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use Policy::{Pack, Spread};
    use Reach::{Local, Rdma, Tcp};

    /// Nodes of 8 GPUs, each with this many free.
    fn offers(nodes: &[(Reach, usize)]) -> Vec<Offer> {
        let vacancy = |index| Vacancy {
            index,
            holders: 0,
            free: 8 << 30,
        };
        let offer = |(node, &(reach, free)): (usize, &(Reach, usize))| Offer {
            node,
            reach,
            load: 0,
            size: 8,
            holders: u32::try_from(8 - free).unwrap(),
            gpus: (0..free).map(vacancy).collect(),
        };
        nodes.iter().enumerate().map(offer).collect()
    }

    fn counts(nodes: &[(Reach, usize)], count: usize, policy: Policy) -> Option<Takes> {
        let plan = choose(offers(nodes), count, Booking::EXCLUSIVE, policy)?;
        Some(
            plan.iter()
                .map(|(node, gpus)| (*node, gpus.len()))
                .collect(),
        )
    }

    #[test]
    fn local_comes_before_rdma_and_that_before_tcp() {
        for policy in [Pack, Spread] {
            let plan = counts(&[(Tcp, 8), (Rdma, 2), (Local, 1)], 4, policy);
            assert_eq!(plan.unwrap(), [(2, 1), (1, 2), (0, 1)]);
        }
    }

    #[test]
    fn packing_takes_the_fullest_node_that_suffices_and_spreading_the_emptiest_ones() {
        let nodes = [(Tcp, 8), (Tcp, 1), (Tcp, 3), (Tcp, 6)];
        assert_eq!(counts(&nodes, 2, Pack).unwrap(), [(2, 2)]);
        assert_eq!(counts(&nodes, 9, Pack).unwrap(), [(0, 8), (1, 1)]);
        assert_eq!(counts(&nodes, 2, Spread).unwrap(), [(0, 1), (3, 1)]);
    }

    #[test]
    fn a_part_packs_onto_a_shared_gpu_unless_it_has_no_limit() {
        let mut nodes = offers(&[(Tcp, 2)]);
        nodes[0].gpus[1].holders = 1;
        let gpu = |size: &str, policy| {
            let each = Booking::shared(size.parse().ok());
            choose(nodes.clone(), 1, each, policy).unwrap()[0].1[0]
        };
        assert_eq!(
            [gpu("1G", Pack), gpu("1G", Spread), gpu("", Pack)],
            [1, 0, 0]
        );
    }

    #[test]
    fn a_plan_is_found_whenever_there_is_one() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..2000 {
            let most = random.usize(1..=8);
            let len = random.usize(..30);
            let node = |_| (Reach::ALL[random.usize(..3)], random.usize(1..=most));
            let nodes: Vec<_> = (0..len).map(node).collect();
            let count = random.usize(1..=64);
            let mut sizes: Vec<_> = nodes.iter().map(|&(_, free)| Reverse(free)).collect();
            sizes.sort_unstable();
            let room: usize = sizes.iter().take(MAX_NODES).map(|size| size.0).sum();
            for policy in [Pack, Spread] {
                let plan = counts(&nodes, count, policy);
                assert_eq!(plan.is_some(), count <= room, "{count} of {nodes:?}");
                if let Some(plan) = plan {
                    assert!(plan.len() <= MAX_NODES);
                    assert_eq!(plan.iter().map(|(_, taken)| taken).sum::<usize>(), count);
                }
            }
        }
    }
}
