//! Beam search as vLLM does it: each round asks for one token after each beam, and the prefix cache does the rest.

use std::collections::VecDeque;

use super::in_flight::{Admission, InFlightRequest};
use crate::engine::Engine;
use crate::scheduler::{Event, Request, TokenLogprobs};
use crate::text::Grammar;
use crate::types::error::Result;

#[derive(Clone, Default)]
struct Beam {
    tokens: Vec<TokenLogprobs>,
    logprob: f64,
}

/// Each prompt comes as one request for each beam. Returns the events of those, a prompt's best beam first.
pub(super) async fn run(
    engine: &Engine,
    mut admission: Admission,
    mut requests: Vec<(Request, Option<Grammar>)>,
    width: usize,
    length_penalty: f64,
) -> Result<(InFlightRequest, VecDeque<(usize, Event)>)> {
    admission.adopt(&mut requests, width)?;
    let mut in_flight = InFlightRequest::new(engine, admission, Vec::new(), width);
    let mut events = VecDeque::new();
    for (first, (request, _)) in requests.into_iter().enumerate().step_by(width) {
        let mut beams = search(engine, &mut in_flight, &request, width).await?;
        let score = |beam: &Beam| {
            let length = request.prompt.len() + beam.tokens.len() - usize::from(beam.has_ended(&request));
            beam.logprob / (length as f64).powf(length_penalty)
        };
        beams.sort_by(|a, b| score(b).total_cmp(&score(a)));
        // With few allowed tokens, there may be fewer beams than choices.
        for (sequence, beam) in (first..first + width).zip(beams.into_iter().cycle()) {
            events.extend(beam.into_events(&request).map(|event| (sequence, event)));
        }
    }
    Ok((in_flight, events))
}

async fn search(
    engine: &Engine,
    in_flight: &mut InFlightRequest,
    request: &Request,
    width: usize,
) -> Result<Vec<Beam>> {
    let (mut beams, mut ended) = (vec![Beam::default()], Vec::new());
    while beams.first().is_some_and(|beam| beam.tokens.len() < request.max_new_tokens) {
        in_flight.submit_again(engine, beams.iter().map(|beam| beam.next_request(request, width)).collect());
        let mut choices = Vec::new();
        for _ in 0..beams.len() {
            if let (index, Event::Token { token, .. }) = in_flight.next().await? {
                choices.push((index, token));
            }
        }
        // So that ties do not depend on the order of the replies.
        choices.sort_by_key(|(index, _)| *index);
        let mut longer = Vec::new();
        for (index, token) in choices {
            let reported = token.top_logprobs.iter().take(request.sampling.top_logprobs as usize);
            for &(id, logprob) in token.top_logprobs.iter().take(2 * width) {
                let (mut beam, top_logprobs) = (beams[index].clone(), reported.clone().copied().collect());
                beam.tokens.push(TokenLogprobs { id, logprob, top_logprobs, ..token });
                beam.logprob += f64::from(logprob);
                if beam.has_ended(request) { &mut ended } else { &mut longer }.push(beam);
            }
        }
        longer.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        longer.truncate(width);
        beams = longer;
    }
    ended.append(&mut beams);
    Ok(ended)
}

impl Beam {
    fn has_ended(&self, request: &Request) -> bool {
        self.tokens.last().is_some_and(|last| request.end_tokens.contains(&last.id))
    }

    fn next_request(&self, request: &Request, width: usize) -> Request {
        let mut next = Request { max_new_tokens: 1, ..request.clone() };
        next.prompt.extend(self.tokens.iter().map(|token| token.id));
        next.sampling.top_logprobs = next.sampling.top_logprobs.max(2 * width as u32);
        next
    }

    fn into_events(self, request: &Request) -> impl Iterator<Item = Event> {
        (1..).zip(self.tokens).map(|(count, token): (usize, TokenLogprobs)| Event::Token {
            is_end_token: request.end_tokens.contains(&token.id),
            at_limit: count == request.max_new_tokens,
            token,
        })
    }
}
