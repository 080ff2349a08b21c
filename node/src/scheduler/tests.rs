//! The scheduler against a model of a GPU that slices its time equally among those who have work.

use std::collections::VecDeque;

use super::*;

const STEP: Duration = Duration::from_micros(100);
const STEPS_PER_TICK: u32 = 10;

#[derive(Default)]
struct Model {
    kernel: Duration,
    /// How long it thinks between launches.
    pause: Duration,
    /// Whether its worker reports that its kernels take no time.
    lies: bool,
    /// What is left of each queued kernel.
    queue: VecDeque<Duration>,
    next_launch: Duration,
    /// What an event would say of the running kernel so far.
    elapsed: Duration,
    /// The GPU time that it really had.
    served: Duration,
    report: Report,
    contender: Contender,
}

fn tenant(weight: u32, kernel_micros: u64) -> Model {
    Model {
        kernel: Duration::from_micros(kernel_micros),
        report: Report {
            weight,
            ..Report::default()
        },
        ..Model::default()
    }
}

impl Model {
    fn launch(&mut self, time: Duration) {
        let wants = time >= self.next_launch;
        let has_room = self.queue.len() < 2 || self.queue.iter().sum::<Duration>() < 10 * TICK;
        self.report.is_waiting = wants && self.contender.gate == Gate::Shut;
        if wants && has_room && !self.report.is_waiting {
            self.queue.push_back(self.kernel);
            self.report.launches += 1;
            self.next_launch = time + self.pause;
        }
        self.report.is_in_flight = !self.queue.is_empty();
    }

    fn run(&mut self, slice: Duration) {
        let Some(left) = self.queue.front_mut() else {
            return;
        };
        *left = left.saturating_sub(slice);
        self.served += slice;
        self.elapsed += STEP;
        if self.queue.pop_front_if(|left| left.is_zero()).is_some() {
            let elapsed = std::mem::take(&mut self.elapsed);
            self.report.finished += 1;
            self.report.busy += if self.lies { Duration::ZERO } else { elapsed };
        }
    }
}

/// Each tenant's part of twenty seconds.
fn shares<const COUNT: usize>(mut tenants: [Model; COUNT]) -> [f64; COUNT] {
    let (start, steps) = (Instant::now(), 200_000);
    for step in 0..steps {
        let time = STEP * step;
        tenants.iter_mut().for_each(|one| one.launch(time));
        let running = tenants
            .iter()
            .map(|one| u32::from(!one.queue.is_empty()))
            .sum::<u32>();
        tenants
            .iter_mut()
            .for_each(|one| one.run(STEP / running.max(1)));
        if step % STEPS_PER_TICK == 0 {
            tenants
                .iter_mut()
                .for_each(|one| _ = one.contender.observe(one.report, start + time));
            decide(
                &mut tenants.each_mut().map(|one| &mut one.contender),
                start + time,
            );
        }
    }
    tenants.map(|one| one.served.div_duration_f64(STEP * steps))
}

#[test]
fn time_follows_the_weights_whatever_the_length_of_kernels() {
    for [first, second] in [[1000, 1000], [100_000, 1000], [1000, 100_000]] {
        let [light, heavy] = shares([tenant(1, first), tenant(3, second)]);
        assert!(
            (heavy / light / 3.0 - 1.0).abs() < 0.05,
            "{first} {second}: {light} {heavy}"
        );
        assert!(light + heavy > 0.95, "{first} {second}: {light} {heavy}");
    }
}

#[test]
fn what_a_light_user_leaves_goes_to_a_busy_one() {
    let light = Model {
        pause: 10 * TICK,
        ..tenant(9, 500)
    };
    let [light, busy] = shares([light, tenant(1, 1000)]);
    assert!(light > 0.049 && busy > 0.9, "{light} {busy}");
}

#[test]
fn a_worker_that_reports_no_time_at_most_doubles_its_weight() {
    let [liar, honest] = shares([
        Model {
            lies: true,
            ..tenant(1, 1000)
        },
        tenant(2, 1000),
    ]);
    assert!(liar < 1.05 * honest, "{liar} {honest}");
}

#[test]
fn an_endless_kernel_shuts_nobody_out() {
    let [_, bystander] = shares([tenant(100, 3_600_000_000), tenant(1, 1000)]);
    assert!(bystander > 0.4, "{bystander}");
}

#[test]
fn a_tenant_is_free_once_its_rival_has_gone_quiet() {
    let (start, mut contenders) = (Instant::now(), [Contender::default(), Contender::default()]);
    let mut gates_at = |time: Duration, launches: [u64; 2]| {
        for (one, launches) in contenders.iter_mut().zip(launches) {
            one.observe(
                Report {
                    launches,
                    ..Report::default()
                },
                start + time,
            );
        }
        decide(&mut contenders.each_mut(), start + time);
        contenders.each_ref().map(|one| one.gate)
    };
    assert_eq!(gates_at(TICK, [1, 0]), [Gate::Free, Gate::Open]);
    assert_eq!(gates_at(2 * TICK, [2, 1]), [Gate::Open, Gate::Open]);
    assert_eq!(gates_at(2 * LINGER, [2, 2]), [Gate::Open, Gate::Free]);
}
