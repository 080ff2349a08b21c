//! Many clients in several guests on one node, killed at random from inside and from outside.

use std::fs::File;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use margay_tests::stress;
use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Host, Vm, eventually};

/// The number after `word` in a crowd's report.
fn figure(report: &str, word: &str) -> u32 {
    let (_, rest) = report.rsplit_once(&format!("{word} ")).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// Kills the node's workers at random until the time is up, and returns how many.
fn kill_workers(node: &Host, duration: Duration) -> u32 {
    let (mut random, end, mut kills) = (stress::random(0), Instant::now() + duration, 0);
    while kills < 5 || Instant::now() < end {
        if let Some(worker) = random.choice(node.workers()) {
            let worker = Pid::from_raw(worker.parse().unwrap()).unwrap();
            kills += u32::from(kill_process(worker, Signal::KILL).is_ok());
        }
        thread::sleep(Duration::from_millis(random.u64(..1500)));
    }
    kills
}

fn crowd(guests: usize, clients_each: usize, duration: Duration) {
    let node = Host::node();
    let hosts: Vec<_> = (0..guests).map(|_| Host::on(&node)).collect();
    let boot = |host: &Host| {
        let mut vm = Vm::boot(host, "6.1", host.attach_options());
        // On a host with fewer cores than guests, a backend can be late without being dead.
        vm.run_as_root("echo 600 >/sys/module/margay/parameters/timeout");
        vm
    };
    let mut vms: Vec<_> = hosts.iter().map(boot).collect();
    let free_memory = |vm: &mut Vm| {
        eventually(|| node.workers().is_empty());
        vm.run("$STRESS prints_free_memory")
    };
    let free: Vec<_> = vms.iter_mut().map(free_memory).collect();
    let processes = || hosts.iter().chain([&node]);
    let idle: Vec<_> = processes().map(Host::at_rest).collect();

    let (kills, reports) = thread::scope(|scope| {
        let (mut stoppers, mut crowds) = (Vec::new(), Vec::new());
        let (gathered, all_gathered) = mpsc::channel();
        for (index, vm) in (0..).zip(&mut vms) {
            let seed = stress::random(index).u32(..);
            let script = format!("CLIENTS={clients_each} SEED={seed} $STRESS crowd");
            let ((stopper, stop), gathered) = (mpsc::channel::<()>(), gathered.clone());
            let mut signals = Some((gathered, stop));
            stoppers.push(stopper);
            crowds.push(scope.spawn(move || {
                vm.disturb(&script, move |_| {
                    let (gathered, stop) = signals.take().unwrap();
                    gathered.send(()).unwrap();
                    drop(gathered);
                    stop.recv().unwrap_err();
                })
            }));
        }
        drop(gathered);
        assert_eq!(all_gathered.iter().count(), guests);
        eventually(|| node.workers().len() >= guests * clients_each);
        for host in &hosts {
            File::create(host.folder.path().join("go")).unwrap();
        }
        let kills = kill_workers(&node, duration);
        drop(stoppers);
        let reports = crowds.into_iter().map(|crowd| crowd.join().unwrap());
        (kills, reports.collect::<Vec<_>>())
    });

    let total = |word| reports.iter().map(|said| figure(said, word)).sum::<u32>();
    let [rounds, killed, lost] = ["rounds", "killed", "lost"].map(total);
    println!(
        "{guests} guests of {clients_each} clients for {duration:?}: {rounds} rounds checked, \
         {killed} clients killed, {kills} workers killed, {lost} clients told so"
    );
    assert!(killed > 0 && lost <= kills, "a bystander failed");
    for (vm, free) in vms.iter_mut().zip(free) {
        vm.assert_healthy();
        assert_eq!(free_memory(vm), free);
    }
    for (process, idle) in processes().zip(idle) {
        process.assert_back_at(idle);
    }
}

#[test]
fn of_eight_in_two_guests() {
    crowd(2, 4, Duration::from_secs(3));
}

#[test]
#[ignore = "four guests start 64 clients"]
fn of_sixty_four_in_four_guests() {
    crowd(4, 16, Duration::from_secs(stress::length(20, 3600).into()));
}
