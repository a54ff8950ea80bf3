//! `raftlog dev`: a local cluster to try things on, one real process per node.
//!
//! A node that dies is not restarted, since killing one is what people come here to try.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use raftlog_client::{Client, Record, Start};
use raftlog_runtime::config::UsageError;
use raftlog_runtime::format::{millis, quoted};
use raftlog_runtime::stage::Stage;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use crate::connection::DEV_ENDPOINTS;
use crate::output::{TextColumns, print, say, table};
use crate::signals::stop_signal;

/// How far each kind of port is above the node's client port.
const CLIENT_PORT_GAP: u16 = 0;
const PEER_PORT_GAP: u16 = 100;
const HTTP_PORT_GAP: u16 = 200;
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Another system's protocol.
struct Protocol {
    name: &'static str,
    flag: &'static str,
    port_gap: u16,
    /// The name of the setting in which the protocol's clients list the nodes' addresses.
    setting: &'static str,
    separator: &'static str,
}

const PROTOCOLS: [Protocol; 2] = [
    Protocol {
        name: "Kafka",
        flag: "--kafka-listen",
        port_gap: 300,
        setting: "bootstrap.servers",
        separator: ",",
    },
    Protocol {
        name: "RocketMQ",
        flag: "--rocketmq-listen",
        port_gap: 400,
        setting: "endpoints",
        separator: ";",
    },
];

#[derive(Args)]
pub struct Options {
    /// How many nodes to run
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=9))]
    nodes: u16,
    /// Where the nodes keep their data and logs
    #[arg(long, default_value = "raftlog-dev")]
    dir: PathBuf,
    /// The first client port. Peer ports are 100 higher, HTTP ports 200, Kafka ports 300, and RocketMQ ports 400
    #[arg(long, default_value_t = 7400, value_parser = clap::value_parser!(u16).range(1..=65_300))]
    port: u16,
}

struct Process {
    name: String,
    arguments: Vec<String>,
    log: PathBuf,
    child: Child,
    /// The node stops when this pipe closes, which happens however `dev` ends.
    _stdin: Option<tokio::process::ChildStdin>,
}

pub async fn run(options: Options) -> Result<()> {
    options.check_folder()?;
    options.check_ports(&[CLIENT_PORT_GAP, PEER_PORT_GAP, HTTP_PORT_GAP])?;
    let has_free_ports = |protocol: &&Protocol| options.has_free_ports(protocol);
    let protocols = Vec::from_iter(PROTOCOLS.iter().filter(has_free_ports));
    let stop = stop_signal()?;
    let mut nodes = (0..options.nodes)
        .map(|node| options.spawn(node, &protocols))
        .collect::<Result<Vec<_>>>()?;
    let outcome = tokio::select! {
        outcome = supervise(&options, &mut nodes, &protocols) => outcome,
        () = stop => Ok(()),
    };
    stop_all(&mut nodes).await.and(outcome)
}

impl Options {
    fn addresses(&self, gap: u16) -> Vec<String> {
        (0..self.nodes).map(|node| self.address(node, gap)).collect()
    }

    fn address(&self, node: u16, gap: u16) -> String {
        format!("127.0.0.1:{}", u32::from(self.port) + u32::from(gap + node))
    }

    /// Another protocol's ports are left out if one is taken, since a script may not know of them.
    fn has_free_ports(&self, protocol: &Protocol) -> bool {
        let checked = self.check_ports(&[protocol.port_gap]);
        if let Err(error) = &checked {
            say!("warning: running without the {} ports: {error}", protocol.name);
        }
        checked.is_ok()
    }

    fn check_folder(&self) -> Result<()> {
        let dir = self.dir.display();
        fs::create_dir_all(&self.dir).with_context(|| format!("cannot create {dir}"))?;
        let found = (1..=9).filter(|node| self.dir.join(format!("n{node}")).is_dir()).max();
        if let Some(found) = found.filter(|&found| found != self.nodes) {
            bail!(UsageError(format!(
                "{dir} holds a cluster of {found}: give --nodes {found}, or another --dir"
            )));
        }
        Ok(())
    }

    /// If another cluster had the ports, the greeting could go to that cluster.
    fn check_ports(&self, gaps: &[u16]) -> Result<()> {
        for node in 0..self.nodes {
            for &gap in gaps {
                let address = self.address(node, gap);
                if let Err(error) = std::net::TcpListener::bind(&address) {
                    bail!(
                        "cannot listen on {address}: {error}. Stop what is there, or change --port"
                    );
                }
            }
        }
        Ok(())
    }

    fn spawn(&self, node: u16, protocols: &[&Protocol]) -> Result<Process> {
        let name = format!("n{}", node + 1);
        let founder = |other| format!("n{}={}", other + 1, self.address(other, PEER_PORT_GAP));
        let data_dir = self.dir.join(&name);
        fs::create_dir_all(&data_dir)
            .with_context(|| format!("cannot create {}", data_dir.display()))?;
        let flags = [
            ("--name", name.clone()),
            ("--data-dir", data_dir.to_str().context("--dir is not UTF-8")?.to_owned()),
            ("--listen", self.address(node, CLIENT_PORT_GAP)),
            ("--peer-listen", self.address(node, PEER_PORT_GAP)),
            ("--http-listen", self.address(node, HTTP_PORT_GAP)),
            ("--cluster", (0..self.nodes).map(founder).collect::<Vec<_>>().join(",")),
        ];
        let protocol_flags =
            protocols.iter().map(|protocol| (protocol.flag, self.address(node, protocol.port_gap)));
        let mut arguments = vec!["serve".to_owned()];
        for (flag, value) in flags.into_iter().chain(protocol_flags) {
            arguments.extend([flag.to_owned(), value]);
        }

        let log = self.dir.join(format!("{name}.log"));
        let log_file = File::options().create(true).append(true).open(&log);
        let mut child = Command::new(std::env::current_exe()?)
            .args(&arguments)
            .arg("--until-stdin-closes")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log_file.with_context(|| format!("cannot write {}", log.display()))?)
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        Ok(Process { name, arguments, log, _stdin: child.stdin.take(), child })
    }
}

async fn supervise(
    options: &Options,
    nodes: &mut [Process],
    protocols: &[&Protocol],
) -> Result<()> {
    let endpoints = options.addresses(CLIENT_PORT_GAP);
    let rows = nodes.iter().zip(&endpoints).map(|(node, address)| {
        let pid = node.child.id().unwrap_or_default().to_string();
        [node.name.clone(), pid, address.clone(), node.log.display().to_string()]
    });
    let processes = table(["NODE", "PID", "CLIENTS", "LOG"], TextColumns(4), rows);
    let pids: Vec<_> = nodes.iter().map(|node| (node.name.clone(), node.child.id())).collect();
    let mut exits: FuturesUnordered<_> =
        nodes.iter_mut().map(|node| async { (node.child.wait().await, &*node) }).collect();

    let client = Client::new(&endpoints)?;
    let (greeting, leader) = tokio::select! {
        greeting = greet(&client) => greeting?,
        Some((_, node)) = exits.next() => bail!("{} did not start: {}", node.name, node.last_error()),
    };
    let leader = pids.into_iter().find(|(name, _)| Some(name) == leader.as_ref());
    let first_node = 0;
    let page = options.address(first_node, HTTP_PORT_GAP);
    let suggestions = suggestions(&endpoints, leader);
    let mut ports = format!("Watch it at http://{page}/");
    for Protocol { name, port_gap, setting, separator, .. } in protocols {
        let addresses = options.addresses(*port_gap);
        ports += &format!("\n{name} clients: {setting}={}", addresses.join(separator));
    }
    print(format!("{greeting}\n\n{processes}\n\n{ports}\n\n{suggestions}"))?;

    while let Some((status, node)) = exits.next().await {
        let arguments: Vec<String> = node.arguments.iter().map(|word| quoted(word)).collect();
        let command = format!("{} {}", program(), arguments.join(" "));
        say!("\n{} has ended ({}). To start it again:\n  {command}", node.name, status?);
    }
    bail!("every node has ended: start them again with `{} dev`", program())
}

/// Appends a record and reads it back. Returns what to tell the user, and the leader's name.
async fn greet(client: &Client) -> Result<(String, Option<String>)> {
    // Otherwise the timings would be those of the first election.
    client.topics().await?;
    let record = Record { value: "hello, raftlog".into(), ..Record::default() };
    let appended = client.producer("hello")?.send(record.clone()).await?.await?;
    let offset = appended.offset.context("the greeting got no offset")?;
    let max_records = 1;
    let page = client.read("hello", Start::Offset(offset), max_records).await?;
    let read = page.records.into_iter().next().and_then(|stored| stored.record);
    ensure!(read.as_ref() == Some(&record), "appended {record:?}, but read back {read:?}");

    let stages = Stage::ALL.map(|stage| {
        let name = stage.name().replace('_', " ");
        format!("{name} {:.2} ms", millis(stage.micros(&appended.timings)))
    });
    let stages = stages.join(", ");
    let text = format!(
        "Appended \"hello, raftlog\" to the topic hello at offset {offset}, and read it back.\n\
         Its time on the leader: {stages}."
    );
    Ok((text, client.status().await?.leader))
}

fn suggestions(endpoints: &[String], leader: Option<(String, Option<u32>)>) -> String {
    let program = program();
    let survives_a_failure = endpoints.len() > 2;
    let endpoints = endpoints.join(",");
    let mut lines = vec!["Try, in another terminal:".to_owned()];
    if endpoints != DEV_ENDPOINTS {
        lines.push(format!("  export RAFTLOG_ENDPOINTS={endpoints}"));
    }
    lines.push(format!("  seq 1000 | {program} append numbers"));
    if let Some((name, Some(pid))) = leader.filter(|_| survives_a_failure) {
        lines.push(format!("  kill -9 {pid}  # {name}, the leader"));
    }
    lines.extend(["read numbers", "status", "bench"].map(|rest| format!("  {program} {rest}")));
    lines.join("\n") + "\n\nCtrl-C stops the cluster. Its data will be there at the next start."
}

/// This program as the user called it.
fn program() -> String {
    quoted(&std::env::args_os().next().unwrap_or_default().to_string_lossy())
}

impl Process {
    /// The error with which the node has ended, or else where to look for it.
    fn last_error(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let error = log.lines().next_back().and_then(|line| line.strip_prefix("error: "));
        error.map_or_else(|| format!("see {}", self.log.display()), str::to_owned)
    }
}

async fn stop_all(nodes: &mut [Process]) -> Result<()> {
    // A child has no id once it has been waited for, so this cannot hit another process.
    for pid in nodes.iter().filter_map(|node| Pid::from_raw(node.child.id()? as i32)) {
        kill_process(pid, Signal::TERM)?;
        kill_process(pid, Signal::CONT)?;
    }
    for node in nodes {
        if tokio::time::timeout(STOP_TIMEOUT, node.child.wait()).await.is_err() {
            say!("{} did not stop, and is being killed", node.name);
            node.child.kill().await?;
        }
    }
    Ok(())
}
