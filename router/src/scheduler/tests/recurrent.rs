//! What snapshots spare a recurrent model, and what they cost, at the sizes of a real server.

use super::*;

const RECURRENT: Config = Config {
    kv_blocks: 2000,
    block_size: 16,
    max_step_tokens: 4096,
    state: StateConfig { slots: 16, can_copy: true, min_snapshot_saving: 64 },
    ..CONFIG
};

fn with_slots(slots: u32) -> Config {
    Config { state: StateConfig { slots, ..RECURRENT.state }, ..RECURRENT }
}

/// A common start of 1,200 tokens, and then 100 that are its own.
fn question(own: u32) -> Request {
    request([1; 1200].into_iter().chain([own; 100]), 2)
}

/// Submits them at once, and returns how many tokens each took from the cache.
fn hits(world: &mut World, requests: impl IntoIterator<Item = Request>) -> Vec<usize> {
    world.steps.clear();
    requests.into_iter().for_each(|request| world.submit(request));
    world.run_until_idle();
    world.steps.iter().flat_map(|step| &step.added_requests).map(|it| it.cached_tokens.len()).collect()
}

fn chunks(world: &World) -> Vec<u32> {
    world.steps.iter().flat_map(|step| step.lengths.clone()).collect()
}

#[test]
fn a_third_prompt_reuses_what_two_have_shared() {
    const WINDOWED: &[CacheGroup] = &[SlidingWindow(100), FullAttention];
    for (max_step_tokens, second, third) in [(4096, 0, 1200), (512, 1024, 1200), (7, 1008, 1200)] {
        for cache_groups in [RECURRENT.cache_groups, WINDOWED] {
            let mut world = World::new(Config { max_step_tokens, cache_groups, ..RECURRENT });
            assert_eq!([2, 3, 4].map(|own| hits(&mut world, [question(own)])[0]), [0, second, third]);
        }
    }
}

#[test]
fn a_burst_computes_its_common_start_once() {
    for steps_in_flight in [1, 3] {
        let mut world = World::new(Config { steps_in_flight, ..RECURRENT });
        assert_eq!(hits(&mut world, (2..6).map(question)), [0, 1200, 1200, 1200]);
    }
}

#[test]
fn prompts_that_come_just_too_late_wait_for_the_first_of_them() {
    for max_step_tokens in [4096, 2000] {
        let mut world = World::new(Config { steps_in_flight: 2, max_step_tokens, ..RECURRENT });
        world.submit(question(2));
        world.send();
        assert_eq!(hits(&mut world, (3..6).map(question)), [0, 1200, 1200]);
    }
}

#[test]
fn each_turn_of_a_chat_goes_on_from_the_prompt_before() {
    let (mut world, mut history) = (World::new(RECURRENT), vec![1; 190]);
    let mut turn = |ending: &[u32]| {
        let hit = hits(&mut world, [request([&history, ending].concat(), 100)])[0];
        history.extend(&world.requests.last().unwrap().1.tokens);
        history.extend([2; 100]);
        hit
    };
    // The first prompt's last tokens cross into a new block, and are not in the history.
    assert_eq!([turn(&[9; 4]), turn(&[]), turn(&[])], [0, 176, 368]);
    assert_eq!(world.scheduler.totals.saved_snapshots, 3);
}

#[test]
fn copies_compute_their_prompt_once_even_without_the_prefix_cache() {
    for (prefix_caching, prompt_logprobs, again) in [(true, false, 32), (true, true, 0), (false, false, 0)] {
        let mut world = World::new(Config { prefix_caching, ..RECURRENT });
        let copy = |group| Request { group: Some(group), ..request([1; 45], 2) };
        let first = |group| Request { prompt_logprobs, ..copy(group) };
        assert_eq!(hits(&mut world, [first(1), copy(1), copy(1)]), [0, 32, 32]);
        assert_eq!(hits(&mut world, [first(2)]), [again]);
    }
}

#[test]
fn a_prompt_is_cut_only_for_a_snapshot_that_is_worth_a_step() {
    let chunks_of = |config, request| {
        let mut world = World::new(config);
        hits(&mut world, [request]);
        chunks(&world)
    };
    let long = || request([1; 200], 1);
    assert_eq!(chunks_of(RECURRENT, long()), [192, 8]);
    assert_eq!(chunks_of(RECURRENT, request([1; 70], 1)), [70]);
    assert_eq!(chunks_of(RECURRENT, Request { prompt_logprobs: true, ..long() }), [200]);
    assert_eq!(chunks_of(RECURRENT, embedding([1; 200])), [200]);
    assert_eq!(chunks_of(Config { prefix_caching: false, ..RECURRENT }, long()), [200]);
    assert_eq!(chunks_of(with_slots(1), long()), [200]);
}

#[test]
fn a_long_prompt_in_small_chunks_takes_few_snapshots() {
    let mut world = World::new(Config { max_step_tokens: 50, ..RECURRENT });
    hits(&mut world, [request([1; 8000], 1)]);
    assert_eq!(world.scheduler.totals.saved_snapshots, 4);
    assert!(chunks(&world).len() <= 8000 / 50 + 2);
}

#[test]
fn a_shared_snapshot_outlasts_a_flood_of_other_prompts() {
    let mut world = World::new(RECURRENT);
    hits(&mut world, [question(2), question(3)]);
    hits(&mut world, (10..70).map(|token| request([token; 100], 5)));
    assert_eq!(rows_per_step(&world).iter().max(), Some(&14), "requests take all but the reserve");
    assert_eq!(hits(&mut world, [question(4)]), [1200]);
}

#[test]
fn a_request_takes_a_snapshots_slot_rather_than_wait() {
    let mut world = World::new(with_slots(2));
    hits(&mut world, [question(2)]);
    assert_eq!(hits(&mut world, [request([3], 2), question(2)]), [0, 1280]);
    assert_eq!(rows_per_step(&world)[0], 2);
}

#[test]
fn a_preempted_request_resumes_from_its_prompts_snapshot() {
    let mut world = World::new(Config { kv_blocks: 12, ..RECURRENT });
    assert_eq!(hits(&mut world, [request([1], 60), request([2; 100], 60)]), [0, 0, 80]);
}

#[test]
fn states_that_cannot_be_copied_are_never_shared_and_use_few_slots() {
    let state = StateConfig { can_copy: false, ..RECURRENT.state };
    let mut world = World::new(Config { state, ..RECURRENT });
    for _ in 0..2 {
        assert_eq!(hits(&mut world, vec![Request { group: Some(1), ..question(2) }; 2]), [0, 0]);
        assert_eq!(chunks(&world)[..2], [1300, 1300]);
        assert!(world.steps[0].added_requests.iter().all(|added| added.state_slot < 2));
    }
}
