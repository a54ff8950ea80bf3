//! An event-sourced account. Ten tellers race to withdraw 30 from a balance of 100.
//!
//! Each decides on the events that it has read, and appends only if none has been added since.
//! With `raftlog dev` running: `cargo run -p raftlog-client --example account`

use std::error::Error;

use futures_util::future::try_join_all;
use raftlog_client::{Client, Reason, Record, Start, TopicSettings};

/// Leaves the size of a page to the node.
const ANY_COUNT: u32 = 0;

/// The balance, and the offset of the next event.
async fn replay(client: &Client, account: &str) -> Result<(i64, u64), Box<dyn Error>> {
    let mut balance = 0;
    let mut next = 0;
    loop {
        let page = match client.read(account, Start::Offset(next), ANY_COUNT).await {
            Err(error) if error.reason() == Some(Reason::TopicNotFound) => return Ok((0, 0)),
            page => page?,
        };
        for event in page.records.into_iter().filter_map(|stored| stored.record) {
            balance += str::from_utf8(&event.value)?.parse::<i64>()?;
        }
        next = page.next_offset;
        if next == page.end_offset {
            return Ok((balance, next));
        }
    }
}

fn event(amount: i64) -> Vec<Record> {
    vec![Record { value: amount.to_string().into(), ..Record::default() }]
}

/// Returns whether the balance allowed it.
async fn withdraw(client: &Client, account: &str, amount: i64) -> Result<bool, Box<dyn Error>> {
    loop {
        let (balance, next) = replay(client, account).await?;
        if balance < amount {
            return Ok(false);
        }
        match client.append_if(account, next, event(-amount)).await {
            Err(error) if error.reason() == Some(Reason::OffsetMismatch) => {}
            outcome => return Ok(outcome.map(|_| true)?),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let endpoints = std::env::var("RAFTLOG_ENDPOINTS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::new(endpoints.split(','))?;
    let account = format!("account-{}", rand::random::<u32>());
    // The balance needs every event, so the nodes' retention must not apply.
    let for_ever = TopicSettings { max_age_ms: Some(0), ..TopicSettings::default() };
    client.create_topic(&account, for_ever).await?;
    client.append_if(&account, 0, event(100)).await?;

    let granted = try_join_all((0..10).map(|_| withdraw(&client, &account, 30))).await?;
    let granted = granted.into_iter().filter(|&granted| granted).count();
    println!("{granted} withdrawals, and {} left", replay(&client, &account).await?.0);
    Ok(())
}
