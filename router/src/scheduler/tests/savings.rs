//! Work and memory that the scheduler spares. That the results stay right is a property, one level up.

use super::*;

#[test]
fn blocks_that_leave_the_window_are_freed() {
    let mut world = World::new(Config { cache_groups: &[SlidingWindow(6)], ..CONFIG });
    world.submit(request([1; 40], 60));
    let mut held = Vec::new();
    while world.send() && world.receive() {
        held.push(world.scheduler.kv_cache_tokens());
    }
    assert_eq!(held[..5], [40, 32, 24, 16, 8]);
    assert_eq!(held[5..].iter().max(), Some(&8));
}

#[test]
fn a_group_with_a_window_frees_its_blocks_beside_one_that_keeps_all() {
    const GROUPS: &[CacheGroup] = &[SlidingWindow(4), FullAttention, SlidingWindow(4), SlidingWindow(4)];
    let mut world = World::new(Config { cache_groups: GROUPS, max_step_tokens: 256, ..CONFIG });
    world.submit(request([1; 201], 2));
    assert!(world.send() && world.receive());
    assert_eq!(world.scheduler.kv_cache_tokens(), (204 + 3 * 8) / 4);
    world.run_until_idle();
    assert_eq!(world.cost_of(request([1; 201], 1)), 1);
}

#[test]
fn a_prefix_is_reused_as_long_as_its_last_window_is_cached() {
    let mut world = World::new(Config { cache_groups: &[SlidingWindow(6)], kv_blocks: 11, ..CONFIG });
    assert_eq!(world.cost_of(request([1; 41], 1)), 41);
    assert_eq!(world.cost_of(request([2; 24], 1)), 24, "which takes the first prompt's first blocks");
    assert_eq!(world.cost_of(request([1; 41], 1)), 1);
    assert_eq!(world.cost_of(request([1; 9], 1)), 9);
}

#[test]
fn blocks_that_are_computed_again_count_as_just_used() {
    let mut world = World::new(Config { kv_blocks: 7, ..CONFIG });
    world.cost_of(request([1; 9], 1));
    world.cost_of(request([2; 9], 1));
    world.cost_of(Request { prompt_logprobs: true, ..request([1; 9], 1) });
    world.cost_of(request([3; 17], 1));
    assert_eq!(world.cost_of(request([1; 9], 1)), 1);
}

#[test]
fn copies_compute_their_prompt_once_even_without_the_prefix_cache() {
    for (prefix_caching, again) in [(true, 1), (false, 21)] {
        let mut world = World::new(Config { prefix_caching, max_step_tokens: 64, ..CONFIG });
        let copy = |group| Request { group: Some(group), ..request([1; 21], 1) };
        (0..3).for_each(|_| world.submit(copy(1)));
        assert_eq!(world.cost_of(copy(1)), 21 + 3);
        assert_eq!(world.cost_of(copy(2)), again);
    }
}

#[test]
fn only_a_head_that_reads_the_last_token_takes_a_prefix_from_the_cache() {
    let mut world = World::new(CONFIG);
    let classified = Request { task: Task::Classify, reads_last_token_only: true, ..embedding([1; 21]) };
    let costs = [classified.clone(), classified, embedding([1; 21])].map(|request| world.cost_of(request));
    assert_eq!(costs, [21, 1, 21]);
}

#[test]
fn a_pipelines_stages_each_get_a_share_of_the_streams() {
    let mut world = World::new(Config { stages: 3, steps_in_flight: 3, ..CONFIG });
    (0..6).for_each(|_| world.submit(request([1], 4)));
    world.run_until_idle();
    assert_eq!(rows_per_step(&world)[..7], [6, 2, 2, 2, 2, 2, 2]);
}

#[test]
fn only_short_steps_that_repeat_themselves_run_ahead() {
    let runs_ahead = |requests: Vec<Request>| {
        let mut world = World::new(Config { runs_ahead: true, max_step_tokens: 64, ..CONFIG });
        requests.into_iter().for_each(|request| world.submit(request));
        assert!(world.send() && !world.send() && world.receive());
        while world.give_mask() {}
        assert!(world.send() && world.receive());
        while world.give_mask() {}
        world.send() && world.send() && !world.send()
    };
    let stream = request([1], 9);
    let constrained = Request { first_mask: Some(mask_after(1)), ..stream.clone() };
    assert!(runs_ahead(vec![stream.clone(); 2]));
    assert!(!runs_ahead(vec![stream.clone(); 40]));
    assert!(!runs_ahead(vec![stream, constrained]));
}

#[test]
fn right_drafts_save_steps_unless_the_batch_is_too_large() {
    let steps = |requests, steps_in_flight, medusa: Option<AdapterHandle>| {
        let speculation = Speculation { tokens: if medusa.is_some() { 0 } else { 3 }, max_batch_size: 1 };
        let mut world = World::new(Config { speculation, steps_in_flight, max_step_tokens: 64, ..CONFIG });
        let sampling = Sampling { seed: 1, ..Sampling::default() };
        (0..requests).for_each(|_| {
            world.submit(Request { sampling: sampling.clone(), medusa, ..request([1; 3], 100) })
        });
        world.run_until_idle();
        (rows_per_step(&world).len(), world.scheduler.totals.accepted_draft_tokens as usize)
    };
    for (steps_in_flight, medusa) in [(1, None), (2, None), (1, Some(1)), (2, Some(1))] {
        let (count, accepted) = steps(1, steps_in_flight, medusa);
        assert!(count + accepted == 100 && accepted > 20, "{count} steps and {accepted} drafts");
        assert_eq!(steps(2, steps_in_flight, medusa), (100, 0));
    }
}

#[test]
fn a_long_prompt_is_paced_only_while_a_stream_runs() {
    let max_token_gap = Some(90 * TOKEN_TIME);
    let mut world = World::new(Config { max_token_gap, max_step_tokens: 100, kv_blocks: 200, ..CONFIG });
    world.submit(request([1], 6));
    world.send();
    world.submit(request([2; 300], 1));
    world.run_until_idle();
    let tokens: Vec<_> = world.steps.iter().map(|step| step.tokens.len()).collect();
    assert_eq!(tokens[..7], [1, 31, 30, 30, 30, 30, 100]);
}

#[test]
fn prompts_share_blocks_only_within_one_regime_of_rope() {
    for (only_two, cost_of_another_long_one) in [(true, 1), (false, 17)] {
        let mut world = World::new(Config { rope: RopeRegimes { fixed_until: 12, only_two }, ..CONFIG });
        let costs = [12, 9, 21, 21, 17].map(|length| world.cost_of(request(vec![1; length], 1)));
        assert_eq!(costs, [12, 1, 21, 1, cost_of_another_long_one]);
    }
}
