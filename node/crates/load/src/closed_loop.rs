//! Closed-loop load: each writer keeps one batch in flight, so the system sets the pace.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

/// Runs the writers until `next_batch` has no more, and shows each answer to `on_answer` with the
/// time that it took. A writer ends at its first error. Returns those errors.
pub async fn run<Writer, Batch, Answer, Error>(
    writers: impl IntoIterator<Item = Writer>,
    next_batch: impl Fn() -> Option<Batch>,
    append: impl AsyncFn(&Writer, Batch) -> Result<Answer, Error>,
    on_answer: impl Fn(Answer, Duration),
) -> Vec<Error> {
    let write = async |writer| {
        while let Some(batch) = next_batch() {
            let sent = Instant::now();
            let answer = append(&writer, batch).await?;
            on_answer(answer, sent.elapsed());
        }
        Ok(())
    };
    let writing = FuturesUnordered::from_iter(writers.into_iter().map(write));
    writing.filter_map(async |outcome| outcome.err()).collect().await
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test]
    async fn a_writer_that_fails_leaves_the_rest_to_the_others() {
        let batches = RefCell::new(0..5);
        let answered = RefCell::new(Vec::new());
        let append =
            async |&is_broken: &bool, batch| if is_broken { Err(batch) } else { Ok(batch) };
        let next_batch = || batches.borrow_mut().next();
        let is_each_writer_broken = [true, false];
        let on_answer = |batch, _| answered.borrow_mut().push(batch);
        let errors = run(is_each_writer_broken, next_batch, append, on_answer);
        assert_eq!(errors.await, [0]);
        assert_eq!(answered.into_inner(), [1, 2, 3, 4]);
    }
}
