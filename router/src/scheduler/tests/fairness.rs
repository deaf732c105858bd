//! What tenants get of a server that they share.

use super::*;

const SHARED: Config =
    Config { has_tenants: true, kv_blocks: 4096, max_step_tokens: 64, prefix_caching: false, ..CONFIG };

fn submit(world: &mut World, (tenant, weight): (&str, f64), count: usize, new_tokens: usize) {
    let share = Share { tenant: tenant.into(), weight };
    (0..count).for_each(|_| world.submit(Request { share: share.clone(), ..request([1; 32], new_tokens) }));
}

fn run(world: &mut World, steps: usize) {
    (0..steps).for_each(|_| assert!(world.send() && world.receive()));
}

#[test]
fn backlogged_tenants_get_tokens_in_proportion_to_their_weights() {
    let mut world = World::new(SHARED);
    submit(&mut world, ("light", 1.0), 400, 8);
    submit(&mut world, ("heavy", 3.0), 400, 8);
    run(&mut world, 200);
    let ended =
        |first: usize| world.requests[first..first + 400].iter().filter(|(_, it)| it.ended).count() as f64;
    assert!((2.7..3.3).contains(&(ended(400) / ended(0))), "{} and {}", ended(0), ended(400));
}

#[test]
fn a_quiet_tenants_prompt_has_the_next_step_to_itself_and_then_the_streams_go_on() {
    let mut world = World::new(SHARED);
    submit(&mut world, ("flood", 1.0), 200, 40);
    run(&mut world, 30);
    submit(&mut world, ("quiet", 1.0), 1, 4);
    run(&mut world, 2);
    assert_eq!((&world.steps[30].requests, &world.steps[30].lengths), (&vec![200], &vec![32]));
    assert!(world.steps[31].requests.len() > 10 && world.steps[31].requests.contains(&200));
}

#[test]
fn a_tenant_that_holds_all_blocks_gives_up_some_to_another() {
    let mut world = World::new(Config { kv_blocks: 100, ..SHARED });
    submit(&mut world, ("flood", 1.0), 50, 200);
    run(&mut world, 12);
    assert!(world.scheduler.short_of_memory);
    submit(&mut world, ("quiet", 1.0), 1, 20);
    run(&mut world, 22);
    assert!(world.requests[50].1.ended && world.requests[..50].iter().all(|(_, outcome)| !outcome.ended));
}
