//! Seeded fuzzing of a real worker on the CPU device: its decoder, and its end of a queue.
//!
//! Whatever it is sent, a worker must answer or dismiss its client. It must not crash, hang, grow
//! without bound or trip over its sandbox, and another tenant must not notice.

mod grammar;
mod libraries;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;
use margay_abi::{Status, Stream};
use margay_node::Node;
use margay_table::Entry;
use margay_tests::{Result, stress};
use margay_wire::calls::{self, Call};
use margay_wire::command::Header;
use margay_wire::queue::QUEUE_LEN;

use crate::log;
use crate::raw::{Bystander, Fate, PATIENCE, RawClient, arguments, node, stranger};
use grammar::Grammar;
use libraries::Requests;

const COMMANDS_PER_WORKER: usize = 250;
/// All the maths libraries share one call, which is sent this often for each time of the others.
const LIBRARY_SHARE: usize = 80;
const MAX_RESIDENT_KIB: u64 = 512 << 10;
/// How long to wait for a call that may rightly never return.
const GLANCE: Duration = Duration::from_millis(100);

/// They give later commands something to name.
const OPENING: &str = "cuMemAlloc_v2 cuMemAlloc_v2 cuStreamCreateWithPriority cuEventCreate \
    margayLoadModule cuModuleGetFunction cuModuleGetTexRef cuModuleGetSurfRef margayLoadLibrary \
    cuLibraryGetKernel margayLinkCreate cuArrayCreate_v2 cuMipmappedArrayCreate cuMemCreate \
    cuMemPoolCreate cuGraphCreate cuGraphAddMemsetNode cuGraphAddKernelNode_v2 \
    cuGraphInstantiateWithParams";

/// Whether a call can make a stream wait for the client, or run a kernel of any size.
fn may_block(name: &str) -> bool {
    let parts = "Hold WaitValue MemOp HostCall HostNode NextCallback Launch AddNode NodeSetParams";
    parts.split(' ').any(|part| name.contains(part))
}

/// One worker, and all that it has been sent.
struct Session {
    client: RawClient,
    grammar: Grammar,
    history: Vec<(&'static str, Vec<u8>)>,
    /// Whether it has been given a reason not to answer.
    may_block: bool,
}

impl Session {
    fn new(node: &Node, random: Rng) -> Self {
        let client = RawClient::new(&stranger(node));
        Self {
            grammar: Grammar::new(random, client.context.0),
            client,
            history: Vec::new(),
            may_block: false,
        }
    }

    /// Returns the call's status, or none if this worker is of no more use.
    fn send(&mut self, call: Call, arguments: Vec<u8>) -> Option<Status> {
        let position = self.client.send(call.number, &arguments);
        self.history.push((call.name, arguments));
        let may_block = self.may_block || may_block(call.name);
        let patience = if may_block { GLANCE } else { PATIENCE };
        match self.client.await_answer(position, patience) {
            Fate::Reply(reply, results) => {
                if reply.status == Status::SUCCESS {
                    self.may_block = may_block;
                    self.grammar.learn(&results);
                }
                Some(reply.status)
            }
            Fate::Silence if !may_block => {
                let words = log::end(&self.client.worker);
                self.fail("it hangs", &words)
            }
            Fate::Silence | Fate::Gone => None,
        }
    }

    fn fail(&self, complaint: &str, words: &[String]) -> ! {
        let last = &self.history[self.history.len().saturating_sub(3)..];
        let mut names: Vec<_> = self.history.iter().map(|(name, _)| *name).collect();
        names.dedup();
        panic!("{complaint}: {words:#?}\nafter {names:?}\nending in {last:x?}")
    }

    fn finish(self) {
        let worker = &self.client.worker;
        let resident = peak_resident_kib(worker.id());
        let mut words = log::end(worker);
        // It names what it does not support.
        words.retain(|line| !line.starts_with("CPU device: "));
        if !words.is_empty() && !log::is_dismissal(&words) {
            self.fail("it did not end cleanly", &words);
        }
        if resident > MAX_RESIDENT_KIB {
            self.fail(&format!("it grew to {resident} KiB"), &words);
        }
    }
}

/// Zero for a process that has ended.
fn peak_resident_kib(process: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    peak.map_or(0, |peak| peak.replace("kB", "").trim().parse().unwrap())
}

/// Cuts, extends or changes a command without regard to its form.
fn garble(random: &mut Rng, arguments: &mut Vec<u8>) {
    let at = random.usize(..=arguments.len());
    match (random.u8(..3), arguments.get_mut(at)) {
        (0, _) => arguments.truncate(at),
        (1, Some(byte)) => *byte ^= 1 << random.u8(..8),
        _ => arguments.insert(at, random.u8(..)),
    }
}

pub fn no_command_crashes_a_worker() -> Result<()> {
    let (node, table) = (node()?, margay_table::entries());
    let mut bystander = Bystander::new(&node);
    let line = |name: &str| table.iter().find(|entry: &&Entry| entry.name == name);
    let opening = OPENING.split_whitespace().map(|name| {
        let call = calls::ALL.iter().find(|call| call.name == name);
        (*call.unwrap(), line(name).unwrap())
    });
    let (mut random, mut agenda) = (stress::random(1), Vec::new());
    for _ in 0..stress::length(8, 2000) {
        let start = agenda.len();
        agenda.extend(calls::ALL.iter().copied());
        agenda.extend([calls::margayLibraryCall; LIBRARY_SHARE]);
        random.shuffle(&mut agenda[start..]);
    }
    let (mut decoded, mut succeeded, mut workers) = (BTreeSet::new(), BTreeSet::new(), 0);
    let commands = agenda.len();
    while !agenda.is_empty() {
        let mut session = Session::new(&node, random.fork());
        for (call, entry) in opening.clone() {
            // Without wildness some values are still refused.
            (0..60).find(|_| {
                let arguments = session.grammar.command(entry);
                session.send(call, arguments).expect(call.name) == Status::SUCCESS
            });
        }
        session.may_block = false;
        let mut requests = Requests::default();
        for _ in 0..COMMANDS_PER_WORKER {
            let Some(call) = agenda.pop() else { break };
            session.grammar.wildness = random.choice([0, 40, 12]).unwrap();
            let mut arguments = match call == calls::margayLibraryCall {
                true => requests.next(&mut session.grammar),
                false => session.grammar.command(line(call.name).unwrap()),
            };
            if random.u8(..100) == 0 {
                garble(&mut random, &mut arguments);
            }
            let Some(status) = session.send(call, arguments) else {
                break;
            };
            decoded.insert(call.name);
            succeeded.extend((status == Status::SUCCESS).then_some(call.name));
            if status.is_fault() {
                break;
            }
        }
        session.finish();
        workers += 1;
    }
    bystander.assert_unharmed();

    let (all, reached, passed) = (calls::ALL.len(), decoded.len(), succeeded.len());
    println!(
        "{commands} commands, {workers} workers; of {all} calls, {reached} were answered and {passed} succeeded"
    );
    let missed = table.iter().filter(|entry| entry.number().is_some());
    let missed = missed.filter(|entry| !decoded.contains(&*entry.name) && !may_block(&entry.name));
    let missed: Vec<_> = missed.map(|entry| &entry.name).collect();
    assert!(missed.is_empty(), "the grammar cannot spell {missed:?}");
    assert!(passed > 150, "too few calls succeed to test much");
    Ok(())
}

/// While honest commands flow, another thread rewrites the indices, the descriptors and the
/// commands themselves.
pub fn no_state_of_a_queue_crashes_a_worker() -> Result<()> {
    // The doze flag, the available ring, descriptors, the used ring, the reply, and the arena.
    const TARGETS: [(usize, usize); 7] = [
        (0, 2),
        (0x1000, 8),
        (0x2000, 0x400),
        (0x4000, 8),
        (0x6000, 32),
        (0x1_0000, 0x1000),
        (0, QUEUE_LEN),
    ];
    let node = node()?;
    let mut bystander = Bystander::new(&node);
    let (mut random, mut dismissed) = (stress::random(2), 0);
    let rounds = stress::length(21, 3000);
    for (start, len) in TARGETS.into_iter().cycle().take(rounds as usize) {
        let mut client = RawClient::new(&stranger(&node));
        let address = client.allocate();
        let upload = arguments![address, 4_usize, *b"data", 4_usize, Stream::LEGACY, 1_u32];
        let (queue, is_over) = (client.queue.bytes(), AtomicBool::new(false));
        let mut scribbler = random.fork();
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let byte = &queue[start + scribbler.usize(..len)];
                    byte.fetch_xor(1 << scribbler.u8(..8), Ordering::Relaxed);
                    thread::sleep(Duration::from_micros(10));
                }
            });
            for sequence in 1..=100 {
                let header = Header {
                    sequence,
                    call: calls::margayUpload.number,
                    flags: random.u16(..16) & !Header::MORE,
                    context: client.context,
                    ..Header::default()
                };
                client.producer.push(&header, upload);
                client.bells.doorbell.ring();
                thread::sleep(Duration::from_micros(100));
            }
            is_over.store(true, Ordering::Relaxed);
        });
        let words = log::end(&client.worker);
        assert!(words.is_empty() || log::is_dismissal(&words), "{words:#?}");
        dismissed += words.len();
    }
    bystander.assert_unharmed();
    println!("{dismissed} of {rounds} workers dismissed their clients");
    assert!(dismissed > 0, "no worker saw the damage");
    Ok(())
}
