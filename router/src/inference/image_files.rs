//! The files of open requests' images, and the room that they may take together.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::percent_decode_str;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::types::error::{ErrorKind, RequestError, Result};

/// Room is counted in these, since a permit's count has 32 bits.
const UNIT_BYTES: usize = 1 << 10;

pub struct ImageFolder {
    path: PathBuf,
    room: Arc<Semaphore>,
}

/// Removed when it is dropped.
pub struct TemporaryFile(PathBuf);

impl ImageFolder {
    /// Removes what an earlier router has left.
    pub fn open(path: &Path, most_bytes: usize) -> anyhow::Result<Self> {
        if path.exists() {
            std::fs::remove_dir_all(path).with_context(|| format!("cannot empty {}", path.display()))?;
        }
        Ok(Self { path: path.into(), room: Arc::new(Semaphore::new(most_bytes / UNIT_BYTES)) })
    }

    pub fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let units = u32::try_from(bytes.div_ceil(UNIT_BYTES)).unwrap_or(u32::MAX);
        self.room.clone().try_acquire_many_owned(units).map_err(|_| {
            ErrorKind::Overloaded.because("open requests' images fill --image-space. Retry shortly")
        })
    }

    /// The name of one that is yet to be written.
    pub fn new_file(&self) -> TemporaryFile {
        TemporaryFile(self.path.join(format!("{:032x}", rand::random::<u128>())))
    }
}

impl TemporaryFile {
    pub fn path(&self) -> String {
        self.0.to_string_lossy().into()
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        // Cleaners of /tmp remove empty folders. Any other failure shows in the writing.
        let _ = self.0.parent().map(std::fs::create_dir);
        std::fs::write(&self.0, bytes).map_err(|error| {
            tracing::error!("an image cannot be written to {}: {error}", self.0.display());
            ErrorKind::Unavailable.because(format!("the server cannot keep an image: {error}"))
        })
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Takes base64 in lines, without padding, in the alphabet for URLs, or escaped for one. A refusal's
/// message lacks its subject.
pub fn decode_base64(text: &str, most_bytes: usize) -> Result<Vec<u8>> {
    let standard = |symbol: u8| match symbol {
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ => (symbol != b'=' && !symbol.is_ascii_whitespace()).then_some(symbol),
    };
    let symbols: Vec<u8> = percent_decode_str(text).filter_map(standard).collect();
    let bytes = symbols.len() * 3 / 4;
    if bytes > most_bytes {
        return Err(refusal(format!(
            "has {bytes} bytes, but may have {most_bytes} (--max-image-size). Send a smaller file"
        )));
    }
    STANDARD_NO_PAD.decode(symbols).map_err(|error| refusal(format!("is not valid base64: {error}")))
}

fn refusal(complaint: String) -> RequestError {
    ErrorKind::Validation.because(complaint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn base64_is_read_however_it_was_written_and_only_up_to_the_limit() {
        for text in ["+/8A/w==", "+/8A/w", "-_8A_w", "+/8A\r\n/w==\n", "%2B%2F8A%2Fw%3D%3D"] {
            assert_eq!(decode_base64(text, 4).unwrap(), [0xfb, 0xff, 0, 0xff], "{text}");
            assert!(decode_base64(text, 3).unwrap_err().message.contains("has 4 bytes"));
        }
        assert!(decode_base64("b'AAAA'", 9).unwrap_err().message.contains("not valid base64"));
    }
}
