//! A mistake in the set-up either works, or is refused at the start with its cure.

use std::fs;
use std::io::{PipeReader, PipeWriter};
use std::process::{Command, Stdio};

use cluster_tests::grpc::*;
use cluster_tests::{Cluster, Finished, Node, Process, wait_for, wait_until};
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, Issuer, KeyPair, date_time_ymd};
use rustix::process::{Pid, Signal, kill_process};

async fn refusal(command: &mut Command) -> Finished {
    Process::spawn(command).finish().await
}

#[tokio::test]
async fn a_wildcard_to_advertise_is_refused() {
    for wildcard in ["0.0.0.0", "0", "[::]"] {
        let cluster = Cluster::of(1).set(&format!("advertise={wildcard}:7400")).build();
        let refusal = refusal(&mut cluster.nodes[0].command()).await;
        refusal.assert_failed(2, "give --advertise an address");
    }
}

#[tokio::test]
async fn no_port_leaves_loopback_without_both_tls_and_tokens() {
    let mut cluster = Cluster::of(1).build();
    cluster.secure().await;
    let node = &cluster.nodes[0];
    for (omitted, cure) in [("auth.", "set auth.tokens"), ("tls.", "set up TLS")] {
        for key in ["listen", "peer_listen", "http_listen", "kafka_listen", "rocketmq_listen"] {
            let on_loopback = ["listen", "peer_listen", "http_listen"]
                .map(|other| format!("--set={other}=127.0.0.1:0"));
            let settings = node.settings.iter().filter(|setting| !setting.starts_with(omitted));
            let mut command = cluster_tests::raftlog();
            command.arg("serve").arg("--data-dir").arg(&node.data_dir).args(on_loopback);
            command.args(settings.flat_map(|setting| ["--set", setting]));
            // No host has this address, so nothing would listen even if the node tried.
            command.arg(format!("--set={key}=192.0.2.1:0"));
            refusal(&mut command).await.assert_failed(2, cure);
        }
    }
}

#[tokio::test]
async fn an_unfit_certificate_is_refused_for_what_is_wrong_with_it() {
    let mut cluster = Cluster::of(1).build();
    cluster.secure().await;
    let read = |name| fs::read_to_string(cluster.secret(name)).unwrap();
    let authority =
        Issuer::from_ca_cert_pem(&read("ca.pem"), KeyPair::from_pem(&read("ca.key")).unwrap())
            .unwrap();
    let key = KeyPair::from_pem(&read("n1.key")).unwrap();
    let issue = |key: &KeyPair, change: fn(&mut CertificateParams)| {
        let mut parameters = CertificateParams::new(["localhost".to_owned()]).unwrap();
        change(&mut parameters);
        parameters.signed_by(key, &authority).unwrap().pem()
    };
    for (certificate, reason) in [
        (issue(&key, |params| params.not_after = date_time_ymd(2001, 1, 1)), "it expired on"),
        (
            issue(&key, |params| params.not_before = date_time_ymd(3001, 1, 1)),
            "check this host's clock",
        ),
        (issue(&key, |params| params.subject_alt_names.clear()), "it names no host"),
        (
            issue(&key, |params| {
                params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]
            }),
            "lacks clientAuth",
        ),
        (issue(&KeyPair::generate().unwrap(), |_| ()), "cannot be the key of"),
        (read("n1.key"), "holds no certificate"),
    ] {
        fs::write(cluster.secret("n1.pem"), certificate).unwrap();
        refusal(&mut cluster.nodes[0].command()).await.assert_failed(2, reason);
    }
}

#[tokio::test]
async fn credentials_that_a_windows_editor_has_saved_work() {
    let as_utf8 = |text: &str| text.as_bytes().to_vec();
    let as_utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for encode in [as_utf8, as_utf16] {
        let mut cluster = Cluster::of(1).build();
        cluster.secure().await;
        for name in ["ca.pem", "n1.pem", "n1.key", "tokens.toml", "admin.token"] {
            let text = fs::read_to_string(cluster.secret(name)).unwrap().replace('\n', "\r\n");
            fs::write(cluster.secret(name), encode(&format!("\u{feff}{text}"))).unwrap();
        }
        cluster.start_all().await;
        cluster.run("append t", "x").await.ok();
    }
}

#[tokio::test]
async fn authorities_that_were_joined_on_windows_all_count() {
    let mut cluster = Cluster::of(1).build();
    cluster.secure().await;
    let another = rcgen::generate_simple_self_signed(["another".to_owned()]).unwrap().cert.pem();
    let own = fs::read_to_string(cluster.secret("ca.pem")).unwrap();
    fs::write(cluster.secret("ca.pem"), format!("\u{feff}{another}\u{feff}{own}")).unwrap();
    cluster.start_all().await;
    cluster.run("append t", "x").await.ok();
}

fn with_open_files(node: &Node, limit: u32) -> Command {
    let serve = node.command();
    let mut command = Command::new("prlimit");
    command.arg(format!("--nofile={limit}")).arg(serve.get_program()).args(serve.get_args());
    command
}

#[tokio::test]
async fn too_few_open_files_are_refused() {
    let cluster = Cluster::of(1).build();
    refusal(&mut with_open_files(&cluster.nodes[0], 64)).await.assert_failed(2, "ulimit -n");
}

#[tokio::test]
async fn a_crowd_of_connections_leaves_the_log_its_files() {
    let cluster = Cluster::of(1).build();
    let node = &cluster.nodes[0];
    let _process = Process::spawn(&mut with_open_files(node, 128));
    let log = connect(node);
    wait_until("the node to serve", async || append(&log, batch("t", "x")).await.is_ok()).await;
    let mut crowd = Vec::new();
    for address in [&node.address, &node.peer_address, &node.http_address] {
        for _ in 0..128 {
            crowd.push(tokio::net::TcpStream::connect(address).await.unwrap());
        }
    }
    for _ in 0..40 {
        append(&log, batch_of("t", vec![vec![1; 1 << 20].into()])).await.unwrap();
    }
}

fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, writer) = std::io::pipe().unwrap();
    let set_nonblocking = |is_on| rustix::io::ioctl_fionbio(&writer, is_on).unwrap();
    set_nonblocking(true);
    while rustix::io::write(&writer, b".").is_ok() {}
    set_nonblocking(false);
    (reader, writer)
}

#[tokio::test]
async fn a_node_whose_standard_error_is_blocked_still_refuses_a_mistake() {
    let cluster = Cluster::of(1).set("no.such=setting").build();
    let (_never_read, pipe) = full_pipe();
    let mut child = cluster.nodes[0].command().stderr(pipe).spawn().unwrap();
    wait_for("the node to end", async || child.try_wait().unwrap()).await;
    assert_eq!(child.wait().unwrap().code(), Some(2));
}

#[tokio::test]
async fn a_blocked_standard_error_holds_up_neither_appends_nor_a_clean_stop() {
    let cluster = Cluster::of(1).set("log.level=debug").build();
    let node = &cluster.nodes[0];
    let (_never_read, pipe) = full_pipe();
    // It ends with its standard input, if the test fails.
    let mut child = node.command().stdin(Stdio::piped()).stderr(pipe).spawn().unwrap();

    let log = connect(node);
    wait_until("the node to serve", async || append(&log, batch("t", "x")).await.is_ok()).await;
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    wait_for("the node to stop", async || child.try_wait().unwrap()).await;
    assert!(child.wait().unwrap().success());
    assert_eq!(node.inspect().await.json()["stopped_cleanly"], true);
}
