use super::*;

fn with_image(key: &str, length: usize) -> Request {
    Request { images: vec![image(key, 4, length)], ..request(vec![1; 4 + length + 3], 1) }
}

fn encoding_steps(world: &World) -> usize {
    world.steps.iter().filter(|step| !step.encoding_requests.is_empty()).count()
}

#[test]
fn the_cache_tells_images_apart_and_spares_a_repeated_one_its_encoding() {
    let mut world = World::new(CONFIG);
    let costs = ["a", "b", "a"].map(|key| (world.cost_of(with_image(key, 8)), encoding_steps(&world)));
    assert_eq!(costs, [(15, 1), (11, 1), (3, 0)]);
}

#[test]
fn under_cross_attention_even_the_text_before_an_image_depends_on_it() {
    let images = ImageAttention { bidirectional: false, cross_attention: true };
    let mut world = World::new(Config { images, ..CONFIG });
    let costs = ["a", "b", "a"].map(|key| (world.cost_of(with_image(key, 8)), encoding_steps(&world)));
    assert_eq!(costs, [(15, 1), (15, 1), (3, 1)]);
}

#[test]
fn a_stream_has_a_row_in_each_step_that_encodes() {
    let mut world = World::new(CONFIG);
    world.submit(request([2], 20));
    world.send();
    let images = (0..5).map(|index| image("a", 2 * index, 2)).collect();
    world.submit(Request { images, ..request([1; 12], 1) });
    world.run_until_idle();
    let encoding = world.steps.iter().filter(|step| !step.encoding_requests.is_empty());
    assert_eq!(Vec::from_iter(encoding.map(|step| step.requests.clone())), [[0]; 5]);
}

#[test]
fn a_text_with_the_same_beginning_passes_a_flood_of_images() {
    let mut world = World::new(CONFIG);
    (0..9).for_each(|key| world.submit(with_image(&key.to_string(), 8)));
    world.submit(request([1; 12], 1));
    world.send();
    assert_eq!((&world.steps[0].encoding_requests, &world.steps[0].requests), (&vec![0, 1], &vec![9]));
}

#[test]
fn a_tenants_image_passes_anothers_flood() {
    let mut world = World::new(Config { has_tenants: true, ..CONFIG });
    let of = |tenant: &str, key: u8| Request {
        share: Share { tenant: tenant.into(), weight: 1.0 },
        cache_salt: tenant.into(),
        ..with_image(&key.to_string(), 8)
    };
    (0..9).for_each(|key| world.submit(of("first", key)));
    world.send();
    world.submit(of("second", 9));
    world.run_until_idle();
    assert_eq!(world.steps[1].encoding_requests[0], 9);
}

#[test]
fn an_image_that_no_chunk_may_cut_is_not_starved_by_streams() {
    let images = ImageAttention { bidirectional: true, cross_attention: false };
    let mut world = World::new(Config { images, ..CONFIG });
    (0..3).for_each(|token| world.submit(request([token], 40)));
    world.submit(with_image("a", 7));
    while !world.requests[3].1.ended {
        assert!(world.send() || world.receive());
    }
    assert!(world.requests[..3].iter().all(|(_, outcome)| !outcome.ended));
}

#[test]
fn an_image_that_cannot_be_encoded_fails_alone() {
    let mut world = World::new(Config { steps_in_flight: 2, ..CONFIG });
    ["", "a"].into_iter().for_each(|key| world.submit(with_image(key, 8)));
    world.run_until_idle();
    let outcomes = world.requests.iter().map(|(_, outcome)| (outcome.failed, outcome.tokens.len()));
    assert_eq!(Vec::from_iter(outcomes), [(true, 0), (false, 1)]);
}
