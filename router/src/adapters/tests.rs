use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::files::Files;
use super::residency::{Action, Budget, MAX_LOADS, Residency, Ticket};
use crate::types::AdapterHandle;
use crate::types::error::ErrorKind;
use crate::types::proto::StoredAdapter;

const CYCLE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
enum State {
    Waiting,
    Running(AdapterHandle),
    Refused(String),
    Done,
}

/// A residency with its shards and its requests. An adapter's name is a letter and its size.
struct World {
    budget: Budget,
    residency: Residency,
    now: Instant,
    reading: VecDeque<AdapterHandle>,
    /// On the shards, and whether installed.
    held: BTreeMap<AdapterHandle, (String, bool)>,
    offloaded: BTreeSet<AdapterHandle>,
    load_count: usize,
    requests: Vec<(String, State)>,
}

fn size(name: &str) -> u64 {
    name[1..].parse().unwrap()
}

impl World {
    fn new(bytes: u64, adapters: usize) -> Self {
        Self::with_host(bytes, adapters, 0)
    }

    fn with_host(bytes: u64, adapters: usize, host_bytes: u64) -> Self {
        let budget = Budget { bytes, host_bytes, adapters, cycle_time: CYCLE };
        let (reading, held, requests) = Default::default();
        Self {
            budget,
            residency: Residency::new(budget),
            now: Instant::now(),
            reading,
            held,
            offloaded: BTreeSet::new(),
            load_count: 0,
            requests,
        }
    }

    fn claim(&mut self, name: &str, permanent: bool) -> usize {
        let stored = StoredAdapter { digest: name.into(), folder: String::new() };
        self.residency.claim(
            self.requests.len() as Ticket,
            name.into(),
            Files::single(stored),
            permanent,
            self.now,
        );
        self.requests.push((name.into(), State::Waiting));
        self.wait(Duration::from_millis(1));
        self.requests.len() - 1
    }

    /// Claims an adapter, and lets all reading finish.
    fn ask(&mut self, name: &str) -> usize {
        let request = self.claim(name, false);
        while self.finish_reading() {}
        request
    }

    fn finish(&mut self, request: usize) {
        let (name, state) = &mut self.requests[request];
        if std::mem::replace(state, State::Done) != State::Done {
            self.residency.release(request as Ticket, name, self.now);
            self.wait(Duration::from_millis(1));
        }
    }

    /// Adapters whose letter is `x` are broken.
    fn finish_reading(&mut self) -> bool {
        let Some(handle) = self.reading.pop_front() else { return false };
        let name = &self.held[&handle].0;
        let bytes =
            if name.starts_with('x') { Err(ErrorKind::Unservable.because("broken")) } else { Ok(size(name)) };
        self.residency.prepared(name, bytes);
        self.wait(Duration::ZERO);
        true
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        for action in self.residency.settle(self.now) {
            match action {
                Action::Prepare(handle, stored) => {
                    assert!(self.held.values().all(|(name, _)| *name != stored.digest), "read twice");
                    assert!(self.held.insert(handle, (stored.digest, false)).is_none());
                    self.reading.push_back(handle);
                    self.load_count += 1;
                }
                Action::Install(handle) => {
                    self.held.get_mut(&handle).unwrap().1 = true;
                    self.offloaded.remove(&handle);
                }
                Action::Offload(handle) => {
                    self.assert_unused(handle);
                    assert!(
                        std::mem::take(&mut self.held.get_mut(&handle).unwrap().1)
                            && self.offloaded.insert(handle)
                    );
                }
                Action::Evict(handle) => {
                    self.assert_unused(handle);
                    self.offloaded.remove(&handle);
                    assert!(!self.reading.contains(&handle) && self.held.remove(&handle).is_some());
                }
                Action::Grant(ticket, handle) => {
                    let (name, state) = &mut self.requests[ticket as usize];
                    assert_eq!(self.held[&handle], (name.clone(), true));
                    assert_eq!(std::mem::replace(state, State::Running(handle)), State::Waiting);
                }
                Action::Refuse(ticket, error) => {
                    self.requests[ticket as usize].1 = State::Refused(error.message)
                }
            }
            let installed = self.installed();
            assert!(
                installed.len() <= self.budget.adapters
                    && self.held.len() - installed.len() - self.offloaded.len() <= MAX_LOADS
            );
            assert!(installed.into_iter().map(size).sum::<u64>() <= self.budget.bytes);
        }
        assert!(
            self.offloaded.iter().map(|it| size(&self.held[it].0)).sum::<u64>() <= self.budget.host_bytes
        );
    }

    fn assert_unused(&self, handle: AdapterHandle) {
        assert!(self.requests.iter().all(|(_, state)| *state != State::Running(handle)), "in use");
    }

    fn installed(&self) -> Vec<&str> {
        self.held.values().filter(|(_, installed)| *installed).map(|(name, _)| name.as_str()).collect()
    }

    fn is_running(&self, request: usize) -> bool {
        matches!(self.requests[request].1, State::Running(_))
    }

    fn running(&self) -> Vec<usize> {
        (0..self.requests.len()).filter(|&request| self.is_running(request)).collect()
    }
}

#[test]
fn waiters_share_one_load() {
    let mut world = World::new(100, 2);
    let requests = [world.claim("a10", false), world.claim("a10", false), world.ask("a10")];
    assert_eq!((world.running(), world.load_count), (requests.into(), 1));
}

#[test]
fn idle_adapters_are_evicted_by_size_least_recently_used_first() {
    let mut world = World::new(100, 10);
    for name in ["a30", "b30", "c30", "a30", "d60"] {
        let request = world.ask(name);
        world.finish(request);
    }
    assert_eq!(world.installed(), ["a30", "d60"]);
}

#[test]
fn an_adapter_waits_for_one_that_is_in_use() {
    let mut world = World::new(100, 1);
    let (first, second) = (world.ask("a10"), world.ask("b10"));
    world.wait(CYCLE * 100);
    assert_eq!(world.running(), [first]);
    world.finish(first);
    assert_eq!(world.running(), [second]);
}

#[test]
fn a_busy_adapter_stops_taking_requests_after_the_cycle_time() {
    let mut world = World::new(100, 1);
    let (first, newcomer, in_time) = (world.ask("a10"), world.ask("b10"), world.ask("a10"));
    let deadline = world.residency.next_deadline(world.now).unwrap();
    world.wait(deadline - world.now);
    let late = world.ask("a10");
    assert_eq!(world.running(), [first, in_time]);
    world.finish(first);
    world.finish(in_time);
    assert_eq!(world.running(), [newcomer]);
    world.finish(newcomer);
    world.finish_reading();
    assert_eq!(world.running(), [late]);
}

#[test]
fn draining_ends_when_the_waiter_leaves() {
    let mut world = World::new(100, 1);
    let (first, newcomer) = (world.ask("a10"), world.ask("b10"));
    world.wait(CYCLE);
    let held_back = world.ask("a10");
    world.finish(newcomer);
    assert_eq!((world.running(), world.held.len()), (vec![first, held_back], 1));
}

#[test]
fn an_adapter_that_can_never_fit_is_refused_and_evicts_nothing() {
    let mut world = World::new(100, 2);
    world.claim("p60", true);
    let idle = world.ask("a10");
    world.finish(idle);
    let request = world.ask("b50");
    let cause = "it needs 50 bytes, and adapters may use 40. Raise --adapter-memory";
    assert_eq!(world.requests[request].1, State::Refused(cause.into()));
    assert_eq!(world.installed(), ["p60", "a10"]);
}

#[test]
fn an_adapter_comes_back_from_host_memory_without_a_read() {
    let mut world = World::with_host(30, 10, 60);
    for (name, load_count) in
        [("a30", 1), ("b30", 2), ("c30", 3), ("b30", 3), ("d30", 4), ("c30", 4), ("a30", 5)]
    {
        let request = world.ask(name);
        assert_eq!((world.running(), world.load_count), (vec![request], load_count), "{name}");
        world.finish(request);
    }
}

#[test]
fn a_discarded_adapter_goes_once_its_requests_end() {
    let mut world = World::with_host(100, 2, 100);
    let request = world.ask("a10");
    world.residency.discard("a10");
    world.wait(CYCLE);
    assert_eq!(world.installed(), ["a10"]);
    world.finish(request);
    assert!(world.held.is_empty());
}

const NAMES: [&str; 9] = ["p20", "a10", "b10", "c30", "d50", "e80", "f5", "g90", "x10"];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_budget_is_exceeded_and_no_request_starves(
        places in 2..6_usize,
        host_bytes in prop_oneof![Just(0), 0..120_u64],
        moves in vec((0..5, 0..60_usize), 0..100),
    ) {
        let mut world = World::with_host(100, places, host_bytes);
        world.claim("p20", true);
        world.finish_reading();
        for (kind, choice) in moves {
            match kind {
                0 => _ = world.claim(NAMES[choice % NAMES.len()], false),
                1 if choice > 0 && choice < world.requests.len() => world.finish(choice),
                2 => _ = world.finish_reading(),
                3 => world.residency.discard(NAMES[choice % NAMES.len()]),
                _ => world.wait(Duration::from_millis(choice as u64 * 20)),
            }
        }
        // From here on a request is only finished once another for its adapter has been made, so
        // no adapter becomes idle by itself.
        let early = world.requests.len();
        for _ in 0..2 * NAMES.len() + 2 {
            while world.finish_reading() {}
            world.wait(CYCLE);
            for request in world.running().into_iter().skip(1) {
                world.claim(&world.requests[request].0.clone(), false);
                world.finish(request);
            }
        }
        for (name, state) in &world.requests[..early] {
            prop_assert_ne!(state, &State::Waiting, "{} starved", name);
            prop_assert!(!matches!(state, State::Refused(_)) || ["g90", "x10"].contains(&name.as_str()));
        }
        prop_assert!(world.is_running(0));
    }
}
