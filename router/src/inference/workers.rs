//! Threads for slow text work. Each kind has its own, so that a short request waits only for its like.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::error::{ErrorKind, Result};

pub struct Workers {
    short: Arc<Semaphore>,
    long: Arc<Semaphore>,
    grammars: Arc<Semaphore>,
}

impl Workers {
    pub const KINDS: usize = 3;
    /// Some ten milliseconds of tokenizing.
    pub const SHORT_BYTES: usize = 32 << 10;

    pub fn new(of_each_kind: usize) -> Self {
        let kind = || Arc::new(Semaphore::new(of_each_kind));
        Self { short: kind(), long: kind(), grammars: kind() }
    }

    /// Runs work whose time grows with an input of this size.
    pub async fn read<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        start(if bytes <= Self::SHORT_BYTES { &self.short } else { &self.long }, work).await.await
    }

    /// `None` if it runs for longer than `time`. A thread cannot be stopped, so it stays taken until the
    /// work ends, which llguidance's own limits see to.
    pub async fn compile<T: Send + 'static>(
        &self,
        time: Duration,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Option<Result<T>> {
        let running = start(&self.grammars, work).await;
        tokio::time::timeout(time, running).await.ok()
    }
}

/// Waits for a thread, and returns the running work.
async fn start<T: Send + 'static>(
    workers: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let worker = workers.clone().acquire_owned().await;
    let outcome = tokio::task::spawn_blocking(move || {
        let _worker = worker;
        work()
    });
    async {
        outcome
            .await
            .map_err(|_| ErrorKind::Incomplete.because("the request's text could not be processed"))?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_short_input_passes_a_long_one_and_a_grammar_that_never_end() {
        let workers = Workers::new(1);
        let stuck = || {
            let (hold, released) = mpsc::channel::<()>();
            (hold, move || Ok(released.recv()))
        };
        let ((_long, long), (_grammar, grammar)) = (stuck(), stuck());
        assert!(workers.read(Workers::SHORT_BYTES + 1, long).now_or_never().is_none());
        assert!(workers.compile(Duration::from_millis(1), grammar).await.is_none());
        assert_eq!((workers.long.available_permits(), workers.grammars.available_permits()), (0, 0));
        let short = tokio::time::timeout(Duration::from_secs(60), workers.read(1, || Ok(7))).await;
        assert_eq!(short.unwrap().unwrap(), 7);
    }
}
