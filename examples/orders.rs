//! An order pipeline, with retries and dead letters. `docs/queues.md` says how to run it.

use raftlog_client::{Client, Job, Record, Subscription, Transaction, Verdict};

async fn bill(Job { record, attempt, .. }: Job) -> Verdict {
    let Ok(cents) = String::from_utf8_lossy(&record.value).parse::<u64>() else {
        return Verdict::reject("not an amount"); // to orders.billing.dead at once
    };
    if cents > 10_000 && attempt == 1 {
        return Verdict::retry("the bank is busy"); // only this customer's later orders wait
    }
    let invoice = Record { value: format!("charged {cents}").into(), ..record };
    Verdict::transact(Transaction::new().append("invoices", vec![invoice])) // exactly once
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let endpoints = std::env::var("RAFTLOG_ENDPOINTS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::new(endpoints.split(','))?;
    let mut billing = Subscription::default();
    (billing.topic, billing.name) = ("orders".into(), "billing".into());
    (billing.ordered_by_key, billing.max_attempts) = (true, 5);
    client.put_subscription(billing).await?;
    let worker = client.worker("orders", "billing").with_concurrency(16);
    Ok(worker.run_until(tokio::signal::ctrl_c(), bill).await?)
}
