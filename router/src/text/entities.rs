//! Groups classified tokens into entities, as transformers' "simple" aggregation does.

use serde::Serialize;
use tokenizers::Encoding;
use utoipa::ToSchema;

const NOT_AN_ENTITY: &str = "O";

#[derive(Serialize, ToSchema)]
pub struct Entity {
    /// The label, without its `B-` or `I-`.
    entity_group: String,
    /// The mean probability of its tokens.
    score: f32,
    /// Its text, in lower case.
    word: String,
    /// In characters.
    start: usize,
    end: usize,
}

/// `probabilities` has one value for each label, for one token after another, without the special ones.
pub fn find_entities(
    text: &str,
    encoding: &Encoding,
    probabilities: &[f32],
    labels: &[String],
) -> Vec<Entity> {
    struct Tagged<'a> {
        group: &'a str,
        begins: bool,
        score: f32,
        offsets: (usize, usize),
    }
    let tagged: Vec<Tagged> = encoding
        .get_offsets()
        .iter()
        .zip(probabilities.chunks_exact(labels.len().max(1)))
        .filter_map(|(&offsets, scores)| {
            let (label, &score) = labels.iter().zip(scores).max_by(|a, b| a.1.total_cmp(b.1))?;
            let group = label.strip_prefix("B-").or(label.strip_prefix("I-")).unwrap_or(label);
            Some(Tagged { group, begins: label.starts_with("B-"), score, offsets })
        })
        .collect();

    let characters: Vec<char> = text.chars().collect();
    tagged
        .chunk_by(|previous, next| previous.group == next.group && !next.begins)
        .filter(|run| run[0].group != NOT_AN_ENTITY)
        .map(|run| {
            let (start, end) = (run[0].offsets.0, run[run.len() - 1].offsets.1);
            let word: String = characters.get(start..end).unwrap_or_default().iter().collect();
            Entity {
                entity_group: run[0].group.into(),
                score: run.iter().map(|token| token.score).sum::<f32>() / run.len() as f32,
                word: word.trim().to_lowercase(),
                start,
                end,
            }
        })
        .collect()
}
