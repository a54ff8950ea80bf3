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
    let billing = Subscription {
        topic: "orders".into(),
        name: "billing".into(),
        ordered_by_key: true,
        max_attempts: 5,
        ..Subscription::default()
    };
    client.put_subscription(billing).await?;
    let worker = client.worker("orders", "billing").with_concurrency(16);
    Ok(worker.run_until(tokio::signal::ctrl_c(), bill).await?)
}
