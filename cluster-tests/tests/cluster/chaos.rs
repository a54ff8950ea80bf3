//! A short run of the chaos runner, with the faults that need no root.

use cluster_tests::{chaos, seed};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn no_guarantee_breaks_under_one_of_each_fault() {
    // Three nodes with relays, on either write path.
    let seed = seed() & !6;
    let episodes = 23;
    let as_root = false;
    chaos::run(seed, episodes, as_root, &[]).await.assert_clean();
}
