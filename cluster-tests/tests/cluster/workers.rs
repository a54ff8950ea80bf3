//! The client crate's worker, `raftlog work`, and the example that uses them.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use cluster_tests::queue::Queue;
use cluster_tests::{Cluster, Process, build_example, grpc, wait_until};
use parking_lot::Mutex;
use raftlog_client::{Action, Job, Verdict};
use raftlog_proto::v1::ReceiveRequest;
use raftlog_proto::v1::subscription_service_client::SubscriptionServiceClient;
use rustix::process::Signal;
use tokio::sync::Barrier;

async fn until_settled(queue: &Queue) {
    wait_until("all to be settled", async || {
        let details = queue.details().await;
        details.backlog + details.in_flight + details.retrying == 0
    })
    .await;
}

fn work(cluster: &Cluster, flags: &str, script: &str) -> Process {
    Process::spawn(
        cluster
            .command(&format!("work t s {flags} -- sh -c"))
            .arg(script)
            .current_dir(&cluster.root),
    )
}

#[tokio::test]
async fn each_of_a_workers_concurrent_jobs_is_settled_by_its_own_outcome() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |settings| settings.backoff_ms = vec![0]).await;
    queue.append("fine error panic reject").await;
    let all_four = Arc::new(Barrier::new(4));
    let seen = Mutex::new(Vec::new());
    let handler = |Job { record, attempt, .. }: Job| {
        seen.lock().push(format!("{}{attempt}", String::from_utf8_lossy(&record.value)));
        let all_four = all_four.clone();
        async move {
            if attempt > 1 {
                return Ok(Verdict::ack());
            }
            all_four.wait().await;
            match &record.value[..] {
                b"error" => Err("no"),
                b"panic" => panic!("on purpose"),
                b"reject" => Ok(Verdict::reject("never")),
                _ => Ok(Verdict::ack()),
            }
        }
    };
    let worker = queue.0.worker("t", "s").with_concurrency(4);
    worker.run_until(until_settled(&queue), handler).await.unwrap();
    seen.lock().sort();
    assert_eq!(seen.into_inner().join(" "), "error1 error2 fine1 panic1 panic2 reject1");
    assert_eq!(grpc::words(&cluster.nodes[0].records("t.s.dead").await), "reject");
}

#[tokio::test]
async fn a_stopping_worker_keeps_its_job_until_it_is_done() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |settings| settings.lease_ms = 3000).await;
    queue.append("slow").await;
    let mut worker =
        work(&cluster, "--concurrency 2", "echo begun; until [ -e go ]; do sleep 0.05; done");
    wait_until("the job", async || worker.stdout() == "begun\n").await;
    worker.signal(Signal::TERM);
    assert_eq!(queue.0.receive("t", "s", 1, Duration::from_secs(5)).await.unwrap(), []);
    std::fs::write(cluster.root.path().join("go"), "").unwrap();
    assert_eq!(worker.finish().await.ok(), "begun\n");
    assert_eq!(queue.details().await.positions, [1]);
}

#[tokio::test]
async fn a_command_gets_its_record_untouched_as_its_input() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |_| {}).await;
    queue.append_records(vec![grpc::record("$(touch hacked); `x`")]).await;
    let mut worker = work(&cluster, "--reject-on 4", r#"[ $RAFTLOG_OFFSET = 0 ] && exec cat"#);
    until_settled(&queue).await;
    worker.signal(Signal::INT);
    assert_eq!(worker.finish().await.ok(), "$(touch hacked); `x`");
}

#[tokio::test]
async fn the_last_words_of_a_command_that_fails_are_the_reason() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |settings| {
        settings.max_attempts = 2;
        settings.backoff_ms = vec![0];
    })
    .await;
    // More than a pipe holds, and the command reads none of it.
    queue.append_records(vec![grpc::record(vec![b'x'; 1 << 20])]).await;
    let script = r#"echo "first" >&2; echo "try $RAFTLOG_ATTEMPT" >&2; exit 3"#;
    let mut worker = work(&cluster, "--reject-on 4", script);
    until_settled(&queue).await;
    worker.signal(Signal::INT);
    assert_eq!(worker.finish().await.ok(), "");
    let dead = cluster.nodes[0].records("t.s.dead").await.remove(0).record.unwrap();
    assert_eq!(dead.headers[5].value, "exit status: 3: try 2");
}

#[tokio::test]
async fn a_worker_names_a_command_that_does_not_exist() {
    let cluster = Cluster::of(1).start().await;
    Queue::put(cluster.client(), |_| {}).await.append("a").await;
    cluster.run("work t s -- no-such-program", "").await.assert_failed(2, "no-such-program");
}

#[tokio::test]
async fn a_record_that_kills_its_worker_takes_no_other_with_it() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |settings| {
        settings.lease_ms = 1000;
        settings.max_attempts = 2;
    })
    .await;
    queue.append("a b poison c d").await;
    let start = || {
        work(&cluster, "--concurrency 8", r#"[ "$(cat)" = poison ] && kill -9 $PPID; sleep 0.1"#)
    };
    let mut worker = start();
    wait_until("all to be settled", async || {
        if !worker.is_running() {
            worker = start();
        }
        queue.details().await.positions == [5]
    })
    .await;
    assert_eq!(grpc::words(&cluster.nodes[0].records("t.s.dead").await), "poison");
}

#[tokio::test]
async fn a_last_attempt_that_ran_beside_other_jobs_is_not_the_last() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |settings| {
        settings.lease_ms = 1000;
        settings.max_attempts = 1;
    })
    .await;
    queue.append("innocent").await;
    work(&cluster, "--concurrency 2", "kill -9 $PPID").finish().await;
    assert_eq!(queue.next(1).await[0].attempt, 2);
}

#[tokio::test]
async fn a_worker_whose_output_is_closed_stops_at_the_first_record() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |_| {}).await;
    queue.append("a b c").await;
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = cluster.command("work t s -- cat").stdout(writer).output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("output has been closed"),
        "{output:?}"
    );
    assert!(queue.details().await.backlog > 0);
}

#[tokio::test]
async fn the_order_pipeline_bills_each_customers_orders_once_and_in_order() {
    let cluster = Cluster::of(1).start().await;
    let orders = [("ann", "25000"), ("ann", "700"), ("bo", "soon"), ("bo", "90")]
        .map(|(key, value)| grpc::keyed(key, value));
    let client = cluster.client();
    client.producer("orders").unwrap().send_batch(orders.into()).await.unwrap().await.unwrap();
    let _pipeline = Process::spawn(
        Command::new(build_example("orders")).env("RAFTLOG_ENDPOINTS", &cluster.nodes[0].address),
    );
    wait_until("the invoices", async || {
        client.describe_topic("invoices").await.is_ok_and(|topic| topic.end_offset == 3)
    })
    .await;
    assert_eq!(
        grpc::words(&client.find("invoices", "ann", None, 9).await.unwrap()),
        "charged 700 charged 25000"
    );
    assert_eq!(grpc::words(&cluster.nodes[0].records("orders.billing.dead").await), "soon");
}

#[tokio::test]
async fn a_released_record_keeps_its_attempts() {
    let cluster = Cluster::of(1).start().await;
    let queue = Queue::put(cluster.client(), |settings| settings.max_attempts = 1).await;
    queue.append("a").await;
    let first = queue.next(1).await;
    assert_eq!(queue.settle(&first, Action::Release).await, [true]);
    let second = queue.next(1).await;
    assert_eq!(second[0].attempt, 1);
    assert_eq!(queue.settle(&first, Action::Release).await, [false]);
    assert_eq!(queue.settle(&second, Action::Ack).await, [true]);
}

#[tokio::test]
async fn a_receive_that_is_repeated_gets_the_same_leases() {
    let cluster = Cluster::of(1).start().await;
    Queue::put(cluster.client(), |_| {}).await.append("a b").await;
    let receive = async |id| {
        let request = ReceiveRequest {
            topic: "t".into(),
            subscription: "s".into(),
            id,
            ..Default::default()
        };
        let mut calls = SubscriptionServiceClient::new(grpc::channel(&cluster.nodes[0]));
        calls.receive(request).await.unwrap().into_inner().deliveries
    };
    let first = receive(7).await;
    assert_eq!(receive(7).await, first);
    assert_eq!(
        [first, receive(8).await].map(|deliveries| cluster_tests::queue::words(&deliveries)),
        ["a", "b"]
    );
}
