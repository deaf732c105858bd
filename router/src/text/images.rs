//! The images of a prompt, and their places in its text.
//!
//! A text has a mark in the place of each image. So messages can be joined, split and reordered for a chat
//! template as plain strings, and the images follow.

use crate::types::error::{Result, invalid};

/// Ends the refusal of an image.
pub const ONLY_TEXT: &str = "only text is supported by this model or route. Leave it out. If the model has a \
    vision tower, check that --max-images is not 0, and read the notice \"This model serves text only\" in the \
    server's startup log";
const MARKDOWN_OPENING: &str = "![](";
const MARK_END: char = ';';

pub struct ImageSource {
    /// Where the request has it.
    pub field: String,
    pub content: ImageContent,
}

pub enum ImageContent {
    Url(String),
    Base64(String),
}

pub enum Segment<'a> {
    Text(&'a str),
    Image(ImageSource),
}

#[derive(Default)]
pub struct ImageList {
    /// Random, so that no caller's text has it. Empty until there is an image.
    mark: String,
    sources: Vec<Option<ImageSource>>,
}

impl ImageSource {
    /// No complaint quotes the URL, which may hold a token.
    pub fn from_url(field: String, url: &str) -> Result<Self> {
        let url = url.trim();
        let content = match scheme(url).as_deref() {
            Some("data") => {
                let is_base64 = |(header, _): &(&str, &str)| header.to_ascii_lowercase().ends_with(";base64");
                let (_, data) = url.split_once(',').filter(is_base64).ok_or_else(|| {
                    invalid(&field, "has a `data:` URL that does not begin like `data:image/png;base64,`")
                })?;
                ImageContent::Base64(data.into())
            }
            Some(_) => ImageContent::Url(url.into()),
            None => {
                let complaint =
                    "must have a URL that begins with https://, http:// or data:image/png;base64,";
                return Err(invalid(&field, complaint));
            }
        };
        Ok(Self { field, content })
    }

    pub fn bytes(&self) -> usize {
        let (ImageContent::Url(text) | ImageContent::Base64(text)) = &self.content;
        text.len()
    }
}

pub fn has_markdown_image(text: &str) -> bool {
    text.split(MARKDOWN_OPENING).skip(1).any(|after| scheme(after).is_some())
}

/// In lower case, if an image may have it.
fn scheme(url: &str) -> Option<String> {
    let is_its = |scheme: &&str| url.get(..scheme.len()).is_some_and(|it| it.eq_ignore_ascii_case(scheme));
    ["data:", "http:", "https:"].into_iter().find(is_its).map(|scheme| scheme.trim_end_matches(':').into())
}

impl ImageList {
    /// Returns the mark that stands for it.
    pub fn add(&mut self, source: ImageSource) -> String {
        if self.mark.is_empty() {
            self.mark = format!("image{:032x}n", rand::random::<u128>());
        }
        self.sources.push(Some(source));
        format!("{}{}{MARK_END}", self.mark, self.sources.len() - 1)
    }

    /// Marks each of LoRAX's `![](URL)`. As there, one with a caption stays text, and so does a relative link.
    pub fn add_from_markdown(&mut self, field: &str, text: &str) -> Result<String> {
        let (mut marked, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once(MARKDOWN_OPENING) {
            marked += before;
            rest = after;
            if scheme(after).is_none() {
                marked += MARKDOWN_OPENING;
                continue;
            }
            let url;
            (url, rest) = after
                .split_once(')')
                .ok_or_else(|| invalid(field, "has an image whose `![](` is not closed with `)`"))?;
            marked += &self.add(ImageSource::from_url(field.into(), url)?);
        }
        Ok(marked + rest)
    }

    pub fn first(&self) -> Option<&ImageSource> {
        self.sources.iter().flatten().next()
    }

    pub fn bytes(&self) -> usize {
        self.sources.iter().flatten().map(ImageSource::bytes).sum()
    }

    pub fn is_marked_in(&self, text: &str) -> bool {
        !self.mark.is_empty() && text.contains(&self.mark)
    }

    pub fn without_marks(&self, text: &str) -> String {
        if self.mark.is_empty() {
            return text.into();
        }
        let mut pieces = text.split(self.mark.as_str());
        let first = pieces.next();
        first.into_iter().chain(pieces.filter_map(|piece| Some(piece.split_once(MARK_END)?.1))).collect()
    }

    /// Takes the images that `text` marks out of the list. No segment is an empty text.
    pub fn split<'a>(&mut self, text: &'a str) -> Vec<Segment<'a>> {
        if self.mark.is_empty() {
            return vec![Segment::Text(text)];
        }
        let mut pieces = text.split(self.mark.as_str());
        let mut segments = Vec::from_iter(pieces.next().map(Segment::Text));
        for (index, after) in pieces.filter_map(|piece| piece.split_once(MARK_END)) {
            let source = index.parse().ok().and_then(|index: usize| self.sources.get_mut(index)?.take());
            segments.extend(source.map(Segment::Image));
            segments.push(Segment::Text(after));
        }
        segments.retain(|segment| !matches!(segment, Segment::Text("")));
        segments
    }

    /// Writes the model's placeholder for each mark, and moves those images to `shown`.
    pub fn write_placeholders(
        &mut self,
        text: &str,
        placeholder: &str,
        shown: &mut Vec<ImageSource>,
    ) -> String {
        let write = |segment| match segment {
            Segment::Text(text) => text,
            Segment::Image(source) => {
                shown.push(source);
                placeholder
            }
        };
        self.split(text).into_iter().map(write).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<(String, Vec<String>)> {
        let (mut images, mut shown) = (ImageList::default(), Vec::new());
        let marked = images.add_from_markdown("inputs", text)?;
        let text = images.write_placeholders(&marked, "<image>", &mut shown);
        let describe = |source: ImageSource| match source.content {
            ImageContent::Url(url) => url,
            ImageContent::Base64(data) => format!("base64 {data}"),
        };
        Ok((text, shown.into_iter().map(describe).collect()))
    }

    #[test]
    fn only_a_url_without_a_caption_is_an_image() {
        let kept = "![cat](https://a/b.png) ![](b.png) ![](";
        let text = format!("é![](HTTPS://a/b?c=1;2)![](data:image/png;base64,AA==)7; {kept}");
        let images = vec!["HTTPS://a/b?c=1;2".into(), "base64 AA==".into()];
        assert_eq!(read(&text).unwrap(), (format!("é<image><image>7; {kept}"), images));
        assert!(read("![](data:image/png;base64,AA").unwrap_err().message.contains("not closed"));
        assert!(read("![](data:image/svg+xml,<svg/>)").unwrap_err().message.contains("base64"));
    }
}
