//! A short run of the chaos runner, with the faults that need no root.

use cluster_tests::{chaos, seed};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn no_guarantee_breaks_under_one_of_each_fault() {
    // Three nodes with relays, on either write path, that begin at version 2.
    let seed = seed() & !6 | 8;
    let episodes = 23;
    let as_root = false;
    let report = chaos::run(seed, episodes, as_root, &[]).await;
    report.assert_clean();
    for kind in [
        "logged appends without headers",
        "logged entries that appends share",
        "repacked Kafka batches",
        "packed batches fetched",
        "incremental fetches",
    ] {
        assert!(report.count(kind) > 0, "there were no {kind}: {report}");
    }
}
