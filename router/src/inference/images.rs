//! A prompt with images, from its text to its tokens: the store checks each image, and the model's own
//! processor says how many tokens stand for it.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Code;

use super::Workers;
use super::image_files::{ImageFolder, TemporaryFile, decode_base64};
use super::in_flight::Admission;
use crate::adapters::{Lease, Store};
use crate::shards::Shards;
use crate::telemetry::{Span, metrics};
use crate::text::{ImageContent, ImageSource};
use crate::types::error::{ErrorKind, RequestError, Result, invalid};
use crate::types::options::{ImageOptions, Options};
use crate::types::proto::{ExpandPromptRequest, ExpandedPrompt, ImageFile, ImageLocation, Vision};

/// A fetch takes its room only once its size is known, so this bounds the rest.
const MAX_FETCHES: usize = 32;
const IMAGES_AT_ONCE: usize = 4;

/// A text with a placeholder for each image.
pub struct ImagePrompt {
    pub field: &'static str,
    pub text: String,
    pub images: Vec<ImageSource>,
    pub add_special_tokens: bool,
}

/// What a request's images take until it ends.
#[derive(Default)]
pub struct HeldImages {
    files: Vec<Arc<TemporaryFile>>,
    room: Vec<OwnedSemaphorePermit>,
}

pub struct Images {
    pub vision: Vision,
    pub limits: ImageOptions,
    prefix_caching: bool,
    folder: ImageFolder,
    store: Store,
    shards: Arc<Shards>,
    workers: Workers,
    fetches: Semaphore,
    expansions: Semaphore,
}

impl Images {
    /// `None` if the server takes none.
    pub fn new(options: &Options, shards: &Arc<Shards>, store: &Store) -> anyhow::Result<Option<Self>> {
        let limits = options.images.clone();
        let Some(vision) = shards.state.vision.clone().filter(|_| limits.max_images > 0) else {
            return Ok(None);
        };
        Ok(Some(Self {
            vision,
            prefix_caching: options.prefix_caching,
            folder: ImageFolder::open(&limits.image_folder, limits.image_space_bytes)?,
            limits,
            store: store.clone(),
            shards: shards.clone(),
            workers: Workers::new(1),
            fetches: Semaphore::new(MAX_FETCHES),
            expansions: Semaphore::new(options.validation_workers.get()),
        }))
    }

    /// For an input of this size, before it waits for anything. That also covers its files, which are smaller.
    pub(super) fn reserve(&self, bytes: usize) -> Result<HeldImages> {
        let room = (bytes > Workers::SHORT_BYTES).then(|| self.folder.reserve(bytes)).transpose()?;
        Ok(HeldImages { files: Vec::new(), room: room.into_iter().collect() })
    }

    pub(super) fn check_count(&self, field: &str, count: usize) -> Result<()> {
        let most = self.limits.max_images;
        if count > most {
            return Err(invalid(
                field,
                format!("may have at most {most} images (--max-images), but has {count}"),
            ));
        }
        Ok(())
    }

    pub(super) async fn expand(
        &self,
        prompt: ImagePrompt,
        cache_salt: &str,
        admission: &mut Admission,
    ) -> Result<ExpandedPrompt> {
        let (span, deadline) = (admission.report.span().clone(), admission.deadline);
        let ImagePrompt { field, text, images, add_special_tokens } = prompt;
        self.check_placeholders(field, &text, images.len())?;
        let tokenizer = admission.lease.as_ref().and_then(Lease::tokenizer).and_then(|own| own.file());
        let tokenizer_file = tokenizer.map(|file| file.to_string_lossy().into()).unwrap_or_default();
        let expanding = async {
            let kept = images
                .into_iter()
                .zip(1..)
                .map(|(source, number)| self.keep(source, number, cache_salt, &span));
            let kept: Vec<_> =
                stream::iter(Vec::from_iter(kept)).buffered(IMAGES_AT_ONCE).try_collect().await?;
            let mut images = Vec::new();
            for (image, held) in kept {
                images.push(image);
                admission.images.files.extend(held.files);
                admission.images.room.extend(held.room);
            }
            metrics::count_images(images.len());
            let request = ExpandPromptRequest { text, images, add_special_tokens, tokenizer_file };
            let _turn = self.expansions.acquire().await;
            self.shards.expand_prompt(&request, &span).await.map_err(|status| match status.code() {
                Code::InvalidArgument => {
                    invalid(field, format!("cannot be read by the model: {}", status.message()))
                }
                Code::Unavailable => ErrorKind::Unavailable.because(status.message()),
                _ => ErrorKind::Generation
                    .because(format!("the model failed on an image: {}", status.message())),
            })
        };
        deadline.wait_for("its images", expanding).await
    }

    /// Otherwise the scheduler could never give the image a row.
    pub(super) fn check_step_size(&self, field: &str, expanded: &ExpandedPrompt) -> Result<()> {
        let most = self.shards.plan.max_step_tokens;
        match expanded.spans.iter().find(|span| self.vision.bidirectional && span.length > most) {
            Some(span) => Err(ErrorKind::Unservable.in_field(
                field,
                format!(
                    "has an image of {} tokens, but a step takes {most}. Raise --max-step-tokens",
                    span.length
                ),
            )),
            None => Ok(()),
        }
    }

    fn check_placeholders(&self, field: &str, text: &str, images: usize) -> Result<()> {
        let placeholder = &self.vision.placeholder;
        let complaint = match text.matches(placeholder).count() {
            found if found > images => {
                format!(
                    "has the text {placeholder}, which the server itself writes for each image. Leave it out"
                )
            }
            found if found < images => {
                "has an image that the chat template leaves out. Put it in a user's message".into()
            }
            _ => return Ok(()),
        };
        Err(invalid(field, complaint))
    }

    async fn keep(
        &self,
        ImageSource { field, content }: ImageSource,
        number: usize,
        cache_salt: &str,
        span: &Span,
    ) -> Result<(ImageFile, HeldImages)> {
        let naming = |error: RequestError| match error.kind {
            ErrorKind::Validation => RequestError {
                message: format!("image {number}, in `{field}`, {}", error.message),
                field: Some(field.clone()),
                ..error
            },
            _ => error,
        };
        let (url, data) = match content {
            ImageContent::Url(url) => (Some(url), String::new()),
            ImageContent::Base64(data) => (None, data),
        };
        let (file, most_bytes) = (Arc::new(self.folder.new_file()), self.limits.max_image_bytes);
        let (written, length) = (file.clone(), data.len());
        let write = move || written.write(&decode_base64(&data, most_bytes)?);
        self.workers.read(length, write).await.map_err(naming)?;

        let fetch = if url.is_some() { Some(self.fetches.acquire().await) } else { None };
        let path = file.path();
        let checked =
            self.store.check_image(ImageLocation { path: path.clone(), url }, span).await.map_err(naming)?;
        let room = fetch.map(|_| self.folder.reserve(checked.bytes as usize)).transpose()?;
        // The shards cache what they encode, and a hit there shows in a reply's timing too.
        let scope = if self.prefix_caching { cache_salt } else { &path };
        let cache_key = blake3::hash(format!("{}{scope}", checked.digest).as_bytes()).to_string();
        let image = ImageFile { path, cache_key, width: checked.width, height: checked.height };
        Ok((image, HeldImages { files: vec![file], room: room.into_iter().collect() }))
    }
}
