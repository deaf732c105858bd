mod fairness;
mod images;
mod recurrent;
mod savings;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::CacheGroup::{FullAttention, SlidingWindow};
use super::fake_shard::{FakeShard, VOCABULARY, expected_output, mask_after};
use super::*;
use crate::types::proto::{ImageFile, ImageSpan, Sampling, StepReply, Task};

const LONGEST_PROMPT: usize = 20;
const MOST_NEW_TOKENS: usize = 12;
const TOKEN_TIME: Duration = Duration::from_millis(1);
const CONFIG: Config = Config {
    kv_blocks: 64,
    block_size: 4,
    max_step_tokens: 8,
    steps_in_flight: 1,
    runs_ahead: false,
    stages: 1,
    cache_groups: &[FullAttention],
    state: StateConfig { slots: 0, can_copy: true, min_snapshot_saving: 1 },
    rope: RopeRegimes { fixed_until: 0, only_two: false },
    images: ImageAttention { bidirectional: false, cross_attention: false },
    prefix_caching: true,
    speculation: Speculation { tokens: 0, max_batch_size: 0 },
    max_token_gap: None,
    has_tenants: false,
};

#[derive(Default)]
struct Outcome {
    scores: Vec<f32>,
    tokens: Vec<u32>,
    vector: Vec<f32>,
    ended: bool,
    failed: bool,
    cancelled: bool,
}

/// A scheduler with its shard and its callers.
struct World {
    scheduler: Scheduler,
    shard: FakeShard,
    steps: Vec<Step>,
    replies: VecDeque<StepReply>,
    due_masks: VecDeque<(RequestId, TokenBitmask)>,
    requests: Vec<(Request, Outcome)>,
    blamed: Vec<RequestId>,
}

impl World {
    fn new(config: Config) -> Self {
        let mut scheduler = Scheduler::new(config);
        (1..=3).for_each(|handle| scheduler.install_adapter(handle));
        let (steps, replies, due_masks, requests, blamed) = Default::default();
        Self { scheduler, shard: FakeShard::new(config), steps, replies, due_masks, requests, blamed }
    }

    fn submit(&mut self, mut request: Request) {
        let Config { images, max_step_tokens, .. } = self.scheduler.config;
        request.images.retain(|span| !images.bidirectional || span.length as usize <= max_step_tokens);
        self.scheduler.submit(self.requests.len() as RequestId, request.clone());
        self.requests.push((request, Outcome::default()));
    }

    fn cancel(&mut self, index: usize) {
        if let Some((_, outcome)) = self.requests.get_mut(index) {
            outcome.cancelled = true;
            self.scheduler.cancel(index as RequestId);
        }
    }

    fn send(&mut self) -> bool {
        let Some(step) = self.scheduler.schedule() else { return false };
        self.replies.push_back(self.shard.run(&step));
        let Config { steps_in_flight, runs_ahead, .. } = self.scheduler.config;
        assert!(self.replies.len() <= steps_in_flight + usize::from(runs_ahead));
        self.steps.push(step);
        true
    }

    fn receive(&mut self) -> bool {
        let Some(reply) = self.replies.pop_front() else { return false };
        let tokens =
            self.steps.iter().rfind(|step| step.number == reply.number).map_or(0, |it| it.tokens.len());
        for (id, event) in self.scheduler.complete(reply, TOKEN_TIME * tokens as u32).unwrap() {
            let (request, outcome) = &mut self.requests[id as usize];
            assert!(!outcome.ended && !outcome.cancelled, "request {id} got an event after its end");
            outcome.ended = event.is_last();
            match event {
                Event::PromptLogprobs(scores) => outcome.scores.extend(scores.iter().map(|it| it.logprob)),
                Event::Token { token, .. } => {
                    outcome.tokens.push(token.id);
                    self.due_masks.extend(request.first_mask.as_ref().map(|_| (id, mask_after(token.id))));
                }
                Event::Pooled(vector) => outcome.vector = vector,
                Event::Failed(_) | Event::GrammarFailed(_) | Event::Aborted => outcome.failed = true,
            }
        }
        true
    }

    /// The steps in flight are lost with the shard.
    fn crash(&mut self) {
        self.replies.clear();
        self.shard = FakeShard::new(self.scheduler.config);
        for id in self.scheduler.lose_shards() {
            self.cancel(id as usize);
            self.blamed.push(id);
        }
        self.scheduler.begin_epoch(self.steps.len() as u64);
        (1..=3).for_each(|handle| self.scheduler.install_adapter(handle));
    }

    fn give_mask(&mut self) -> bool {
        self.due_masks.pop_front().map(|(id, mask)| self.scheduler.set_mask(id, mask)).is_some()
    }

    fn run_until_idle(&mut self) {
        while self.send() || self.receive() || self.give_mask() {
            assert!(self.steps.len() < 10_000, "the scheduler makes no progress");
        }
        assert!(self.scheduler.pool.in_use() == 0 && self.shard.is_empty());
        assert_eq!(self.scheduler.state_slots_in_use(), 0);
        assert!(self.requests.iter().all(|(_, outcome)| outcome.ended || outcome.cancelled));
    }

    /// Runs one request on its own, and counts the tokens that were computed for it.
    fn cost_of(&mut self, request: Request) -> usize {
        self.steps.clear();
        self.submit(request);
        self.run_until_idle();
        self.steps.iter().map(|step| step.tokens.len()).sum()
    }
}

fn rows_per_step(world: &World) -> Vec<usize> {
    world.steps.iter().map(|step| step.requests.len()).filter(|&rows| rows > 0).collect()
}

fn embedding(prompt: impl IntoIterator<Item = u32>) -> Request {
    Request { task: Task::Embed, ..request(prompt, 0) }
}

fn request(prompt: impl IntoIterator<Item = u32>, max_new_tokens: usize) -> Request {
    Request { prompt: prompt.into_iter().collect(), max_new_tokens, ..Request::default() }
}

fn image(cache_key: &str, start: usize, length: usize) -> ImageSpan {
    let image = Some(ImageFile { cache_key: cache_key.into(), ..ImageFile::default() });
    ImageSpan { image, start: start as u32, length: length as u32 }
}

fn adapter(handle: AdapterHandle) -> Option<InstalledAdapter> {
    (handle > 0).then(|| InstalledAdapter { handle, digest: (handle % 2).to_string(), start: 0 })
}

#[derive(Clone, Debug)]
enum Move {
    Submit(Box<Request>),
    Cancel(usize),
    Send,
    Receive,
    GiveMask,
    PauseFrom(Option<RequestId>),
    Crash,
}

prop_compose! {
    fn any_request()(
        // Prompts often start alike, so that the prefix cache is used.
        shared in 0..LONGEST_PROMPT - 4,
        own in vec(0..VOCABULARY, 1..=4),
        max_new_tokens in 1..=MOST_NEW_TOKENS,
        (handle, salt, seed) in (prop_oneof![Just(0), 0..4_u64], prop_oneof![Just(0), 0..2_u32], 0..3_u64),
        (prompt_logprobs, constrained) in (prop::bool::weighted(0.2), prop::bool::weighted(0.2)),
        (can_end, fails) in (any::<bool>(), prop::bool::weighted(0.05)),
        start in prop_oneof![Just(0), 0..LONGEST_PROMPT],
        // The last of these is never installed.
        medusa in prop::option::weighted(0.3, 1..5_u64),
        tenant in prop_oneof![Just(0), 0..3_u8],
        keys in prop_oneof![Just(Vec::new()), vec(prop::option::of(0..2_usize), 3)],
    ) -> Request {
        // An image's key decides its length.
        let spans = keys.iter().zip([0, 6, 11]).filter_map(|(key, at)| key.map(|it| image(["a", "b"][it], at, 2 + 3 * it)));
        Request {
            images: spans.filter(|span| span.positions().end <= shared + own.len()).collect(),
            adapter: adapter(handle).map(|adapter| InstalledAdapter { start: start.min(shared), ..adapter }),
            cache_salt: salt.to_string(),
            // So light that a few tokens put a tenant far ahead.
            share: Share { tenant: tenant.to_string().into(), weight: 0.01 * f64::from(1 + tenant) },
            group: (seed > 0).then_some(salt.into()),
            sampling: Sampling { seed, top_k: salt, watermark: fails, ..Sampling::default() },
            end_tokens: if can_end { vec![0] } else { Vec::new() },
            prompt_logprobs,
            medusa,
            first_mask: constrained.then(|| mask_after(0)),
            ..request(std::iter::repeat_n(1, shared).chain(own), max_new_tokens)
        }
    }
}

fn any_move() -> impl Strategy<Value = Move> {
    prop_oneof![
        1 => Just(Move::Crash),
        3 => any_request().prop_map(|request| Move::Submit(request.into())),
        1 => (0..30_usize).prop_map(Move::Cancel),
        8 => Just(Move::Send),
        6 => Just(Move::Receive),
        2 => Just(Move::GiveMask),
        1 => prop::option::weighted(0.3, prop_oneof![Just(0), 0..30_u64]).prop_map(Move::PauseFrom),
    ]
}

prop_compose! {
    /// Slots are often so few that snapshots are evicted while they are being saved.
    fn any_state()(
        slots in prop_oneof![Just(0), 1..5_u32, 1..20_u32],
        can_copy in prop::bool::weighted(0.9),
        min_snapshot_saving in prop_oneof![Just(1), 1..8_usize],
    ) -> StateConfig {
        StateConfig { slots, can_copy, min_snapshot_saving }
    }
}

prop_compose! {
    /// The pool may be only just large enough for the longest request.
    fn any_config()(
        block_size in 1..6_usize,
        extra_blocks in prop_oneof![0..3_usize, 0..40_usize],
        max_step_tokens in 1..24_usize,
        steps_in_flight in prop_oneof![Just(1), 2..5_usize],
        prefix_caching in prop::bool::weighted(0.8),
        (bidirectional, cross_attention) in any::<(bool, bool)>(),
        ([is_pipeline, has_tenants, runs_ahead], state) in (any::<[bool; 3]>(), any_state()),
        windows in vec(prop::option::of(1..12_usize), 1..4),
        (tokens, max_batch_size) in (0..5_usize, 1..12_usize),
        max_token_gap in prop::option::weighted(0.2, (1..20_u32).prop_map(|tokens| TOKEN_TIME * tokens)),
    ) -> Config {
        let kv_blocks = ((LONGEST_PROMPT + MOST_NEW_TOKENS).div_ceil(block_size) + extra_blocks) as u32;
        Config {
            rope: CONFIG.rope,
            images: ImageAttention { bidirectional, cross_attention },
            kv_blocks,
            block_size,
            max_step_tokens,
            steps_in_flight,
            runs_ahead: runs_ahead && steps_in_flight == 1,
            stages: if is_pipeline { steps_in_flight } else { 1 },
            cache_groups: Vec::from_iter(windows.into_iter().map(|it| it.map_or(FullAttention, SlidingWindow))).leak(),
            state,
            prefix_caching,
            speculation: Speculation { tokens, max_batch_size },
            max_token_gap,
            has_tenants,
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_gets_what_it_would_get_alone(config in any_config(), moves in vec(any_move(), 0..200)) {
        let mut world = World::new(config);
        for next in moves {
            match next {
                Move::Submit(request) => world.submit(*request),
                Move::Cancel(index) => world.cancel(index),
                Move::Send => _ = world.send(),
                Move::Receive => _ = world.receive(),
                Move::Crash => world.crash(),
                Move::GiveMask => _ = world.give_mask(),
                Move::PauseFrom(first) => world.scheduler.paused_from = first,
            }
        }
        world.scheduler.paused_from = None;
        world.run_until_idle();
        for (request, outcome) in &world.requests {
            let (scores, tokens) = expected_output(request);
            if outcome.cancelled {
                prop_assert!(scores.starts_with(&outcome.scores) && tokens.starts_with(&outcome.tokens));
            } else if request.sampling.watermark {
                prop_assert!(outcome.failed && outcome.tokens.is_empty());
            } else {
                prop_assert_eq!((&outcome.scores, &outcome.tokens), (&scores, &tokens));
            }
        }
    }

    #[test]
    fn only_the_request_that_crashes_the_shards_is_refused(
        config in any_config(),
        requests in vec(any_request(), 1..8),
        choice in any::<prop::sample::Index>(),
    ) {
        let mut world = World::new(config);
        let poison = choice.index(requests.len()) as RequestId;
        requests.into_iter().for_each(|request| world.submit(request));
        let mut crashes = 0;
        while world.send() || world.receive() || world.give_mask() {
            if world.steps.pop().is_some_and(|step| [step.requests, step.encoding_requests].concat().contains(&poison)) {
                world.crash();
                crashes += 1;
            }
        }
        prop_assert_eq!((crashes, &world.blamed), (3, &vec![poison]));
        for (request, outcome) in world.requests.iter().filter(|(_, outcome)| !outcome.cancelled && !outcome.failed) {
            prop_assert_eq!(&outcome.tokens, &expected_output(request).1);
        }
    }

    #[test]
    fn tasks_share_steps_through_chunks_and_preemption(
        jobs in vec((1..=LONGEST_PROMPT, any::<bool>()), 0..12),
        steps_in_flight in 1..3_usize,
        state in any_state(),
    ) {
        let mut world = World::new(Config { kv_blocks: 9, steps_in_flight, state, ..CONFIG });
        for &(length, embeds) in &jobs {
            let prompt = vec![1; length];
            world.submit(if embeds { embedding(prompt) } else { request(prompt, MOST_NEW_TOKENS) });
        }
        world.run_until_idle();
        for (request, outcome) in &world.requests {
            let vector = Vec::from_iter((!request.generates()).then_some(request.prompt.len() as f32));
            prop_assert_eq!((&outcome.tokens, &outcome.vector), (&expected_output(request).1, &vector));
        }
    }

    #[test]
    fn an_encoder_gets_whole_inputs(lengths in vec(1..=8_usize, 0..20), steps_in_flight in 1..3_usize) {
        let config = Config { cache_groups: &[], block_size: 0, steps_in_flight, ..CONFIG };
        let mut world = World::new(config);
        lengths.iter().for_each(|&length| world.submit(embedding(vec![1; length])));
        world.run_until_idle();
        for (length, (_, outcome)) in lengths.iter().zip(&world.requests) {
            prop_assert_eq!(&outcome.vector, &[*length as f32]);
        }
    }
}

#[test]
fn a_request_that_crashes_the_shards_only_when_it_decodes_is_refused_too() {
    let mut world = World::new(CONFIG);
    world.submit(request([1, 2], 10));
    world.submit(request([3, 4], 10));
    let mut crashes = 0;
    while world.send() || world.receive() {
        let is_poisoned = |step: Step| {
            let is_new = step.added_requests.iter().any(|added| added.id == 1);
            step.requests.contains(&1) && !is_new
        };
        if world.steps.pop().is_some_and(is_poisoned) {
            world.crash();
            crashes += 1;
        }
    }
    assert_eq!((crashes, world.blamed), (3, vec![1]));
}

#[test]
fn decoding_rows_come_before_a_long_prompts_chunks() {
    let mut world = World::new(CONFIG);
    world.submit(request([1, 2], 10));
    world.submit(request([3; 20], 1));
    world.run_until_idle();
    let lengths: Vec<_> = world.steps.iter().take(4).map(|step| step.lengths.clone()).collect();
    assert_eq!(lengths, [vec![2, 6], vec![1, 7], vec![1, 7], vec![1]]);
}

#[test]
fn the_cache_is_shared_by_content_and_salt_and_never_holds_the_last_token() {
    let mut world = World::new(CONFIG);
    let prompt = || request([1; 12], 1);
    assert_eq!(world.cost_of(prompt()), 12);
    assert_eq!(world.cost_of(prompt()), 4);
    assert_eq!(world.cost_of(Request { prompt_logprobs: true, ..prompt() }), 12);
    assert_eq!(world.cost_of(Request { cache_salt: "other".into(), ..prompt() }), 12);
    assert_eq!(world.cost_of(Request { adapter: adapter(1), ..prompt() }), 12);
    assert_eq!(world.cost_of(Request { adapter: adapter(2), ..prompt() }), 12);
    assert_eq!(world.cost_of(Request { adapter: adapter(3), ..prompt() }), 4);
    let activated = adapter(1).map(|adapter| InstalledAdapter { start: 5, ..adapter });
    assert_eq!(
        world.cost_of(Request { adapter: activated, ..prompt() }),
        8,
        "it shares the base's first block"
    );

    let mut uncached = World::new(Config { prefix_caching: false, ..CONFIG });
    assert_eq!([uncached.cost_of(prompt()), uncached.cost_of(prompt())], [12, 12]);
}

#[test]
fn the_least_recently_used_prefix_leaves_the_cache_first() {
    let mut world = World::new(Config { kv_blocks: 5, ..CONFIG });
    let costs = [1, 2, 1, 3, 1, 2].map(|token| world.cost_of(request([token; 9], 1)));
    assert_eq!(costs, [9, 9, 1, 9, 1, 9]);
}

#[test]
fn the_youngest_request_is_preempted() {
    let mut world = World::new(Config { kv_blocks: 4, ..CONFIG });
    world.submit(request([1], 12));
    world.submit(request([2], 12));
    world.run_until_idle();
    let added: Vec<_> = world.steps.iter().flat_map(|step| &step.added_requests).map(|it| it.id).collect();
    assert_eq!(added, [0, 1, 1]);
}

#[test]
fn a_second_step_is_sent_before_the_first_ones_token_is_known() {
    let mut world = World::new(Config { steps_in_flight: 2, ..CONFIG });
    world.submit(request([1], 5));
    assert_eq!([world.send(), world.send(), world.send()], [true, true, false]);
    assert_eq!(world.steps[1].tokens, [-1]);
}

#[test]
fn an_adapter_that_is_evicted_before_its_step_is_never_installed() {
    let mut world = World::new(CONFIG);
    world.scheduler.evict_adapter(2);
    world.run_until_idle();
    assert_eq!(world.shard.adapters, [1, 3].into());
}

fn admission_order(world: &mut World) -> Vec<RequestId> {
    world.run_until_idle();
    world.steps.iter().flat_map(|step| &step.added_requests).map(|it| it.id).collect()
}

#[test]
fn another_adapters_request_does_not_wait_behind_a_flood() {
    let mut world = World::new(CONFIG);
    (0..9).for_each(|token| world.submit(Request { adapter: adapter(1), ..request([token % 4; 6], 9) }));
    world.submit(Request { adapter: adapter(2), ..request([1; 6], 9) });
    assert_eq!(admission_order(&mut world)[..3], [0, 9, 1]);
}

#[test]
fn an_encoders_query_does_not_wait_behind_batches() {
    let mut world = World::new(Config { cache_groups: &[], block_size: 0, ..CONFIG });
    for end in [100, 200] {
        (0..100).for_each(|_| world.submit(Request { group: Some(end), ..embedding([1; 8]) }));
    }
    world.send();
    world.submit(embedding([1; 8]));
    assert_eq!(admission_order(&mut world)[..5], [0, 100, 200, 1, 101]);
}

#[test]
fn a_decoders_query_does_not_wait_behind_a_batch_to_pool() {
    let mut world = World::new(Config { max_step_tokens: 16, ..CONFIG });
    (0..20).for_each(|_| world.submit(Request { group: Some(20), ..embedding([1; 8]) }));
    world.send();
    world.submit(embedding([1; 8]));
    assert_eq!(admission_order(&mut world)[..5], [0, 1, 2, 20, 3]);
}

#[test]
fn a_short_prompt_does_not_wait_behind_long_ones() {
    let mut world = World::new(CONFIG);
    (0..4).for_each(|token| world.submit(request([token; 20], 1)));
    world.send();
    world.submit(request([1, 2, 3], 1));
    assert_eq!(admission_order(&mut world), [0, 4, 1, 2, 3]);
    assert_eq!(world.steps[1].requests, [4, 0]);
}
