//! A worker that does some jobs and exits. The next run resumes from its group's position.
//!
//! It commits only after a job is done. So a crash may repeat one job, but never skips one.
//! With `raftlog dev` running:
//!
//! ```sh
//! seq 10 | raftlog append jobs
//! cargo run -p raftlog-client --example worker -- 4
//! ```

use std::error::Error;

use raftlog_client::{Client, Start};

const GROUP: &str = "workers";
const TOPIC: &str = "jobs";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let count: u64 = std::env::args().nth(1).ok_or("say how many jobs to do")?.parse()?;
    let endpoints = std::env::var("RAFTLOG_ENDPOINTS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::new(endpoints.split(','))?;

    let start = client.fetch_offset(GROUP, TOPIC).await?.map_or(Start::Oldest, Start::Offset);
    let mut jobs = client.consumer(TOPIC, start);
    for _ in 0..count {
        let job = jobs.next().await?;
        println!("{}", String::from_utf8_lossy(&job.record.unwrap_or_default().value));
        client.commit_offset(GROUP, TOPIC, job.offset + 1).await?;
    }
    Ok(())
}
