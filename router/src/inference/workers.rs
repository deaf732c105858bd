//! Threads for slow text work. Each kind has its own, so that a short request waits only for its like.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Semaphore, oneshot};

use crate::text::COMPILER_STACK_BYTES;
use crate::types::error::{ErrorKind, RequestError, Result};

/// Ordinary grammars take a few milliseconds. One that runs for longer gives up its worker.
const QUICK_COMPILE_TIME: Duration = Duration::from_millis(200);
const MAX_SLOW_COMPILES: usize = 16;

pub struct Workers {
    short: Arc<Semaphore>,
    long: Arc<Semaphore>,
    grammars: Arc<Semaphore>,
    slow_grammars: Arc<Semaphore>,
}

impl Workers {
    /// Of work on the runtime's blocking pool.
    pub const KINDS: usize = 2;
    /// Some ten milliseconds of tokenizing.
    pub const SHORT_BYTES: usize = 32 << 10;

    pub fn new(of_each_kind: usize) -> Self {
        let kind = || Arc::new(Semaphore::new(of_each_kind));
        let slow_grammars = Arc::new(Semaphore::new(MAX_SLOW_COMPILES));
        Self { short: kind(), long: kind(), grammars: kind(), slow_grammars }
    }

    /// Runs work whose time grows with an input of this size.
    pub async fn read<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let workers = if bytes <= Self::SHORT_BYTES { &self.short } else { &self.long };
        let worker = workers.clone().acquire_owned().await;
        let outcome = tokio::task::spawn_blocking(move || {
            let _worker = worker;
            work()
        });
        outcome.await.map_err(crashed)?
    }

    /// `None` if it runs for longer than `time`. A thread cannot be stopped, so it counts as slow until the
    /// work ends, which llguidance's own limits see to.
    pub async fn compile<T: Send + 'static>(
        &self,
        time: Duration,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Option<Result<T>> {
        let worker = self.grammars.clone().acquire_owned().await;
        let ((answer, outcome), (running, mut ended)) = (oneshot::channel(), oneshot::channel::<()>());
        // If the thread cannot start, the channels close as they do after a panic.
        let _ = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn(move || {
            let _running = running;
            let _ = answer.send(work());
        });
        let slow_grammars = self.slow_grammars.clone();
        // A task of its own, since the thread outlives a caller who leaves.
        tokio::spawn(async move {
            let _slow = tokio::select! {
                _ = &mut ended => return,
                slow = tokio::time::sleep(QUICK_COMPILE_TIME).then(|()| slow_grammars.acquire()) => slow,
            };
            drop(worker);
            let _ = ended.await;
        });
        Some(tokio::time::timeout(time, outcome).await.ok()?.map_err(crashed).flatten())
    }
}

fn crashed<Cause>(_: Cause) -> RequestError {
    ErrorKind::Incomplete.because("the request's text could not be processed")
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn short_work_passes_a_long_input_and_a_grammar_that_never_end() {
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
        let small = workers.compile(Duration::from_secs(60), || Ok(8));
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), small).await.unwrap().unwrap().unwrap(), 8);
    }
}
