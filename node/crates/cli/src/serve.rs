//! `raftlog serve`: runs one node.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use raftlog_runtime::NodeSetup;
use raftlog_runtime::auth::Reloader;
use raftlog_runtime::config::sources::{self, Setting};
use raftlog_runtime::config::{Config, DynamicConfig, UsageError};
use raftlog_runtime::env::Env;
use raftlog_runtime::metrics::Metrics;
use tokio::signal::unix::{Signal, SignalKind, signal as signal_stream};
use tokio::sync::watch;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::output::exit_status;
use crate::signals::stop_signal;

/// Lines that wait for a slow standard error. More are dropped, so that logging never stalls Raft.
const LOG_QUEUE_LINES: usize = 4096;
/// How long an ending process may take to write its last lines.
const FINAL_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Args, Clone)]
#[command(after_help = "Each flag can also be a key in the TOML file (data_dir) or a variable \
    (RAFTLOG_DATA_DIR). Flags beat variables, which beat the file.")]
pub struct Options {
    /// This node's name [default: n1]
    #[arg(long)]
    name: Option<String>,
    /// Where the node keeps its data
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
    /// Where to listen for clients [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Where to listen for other nodes [default: 127.0.0.1:7500]
    #[arg(long, value_name = "ADDR")]
    peer_listen: Option<String>,
    /// Where to listen for HTTP [default: 127.0.0.1:7600]
    #[arg(long, value_name = "ADDR")]
    http_listen: Option<String>,
    /// Where to listen for Kafka clients [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    kafka_listen: Option<String>,
    /// Where to listen for RocketMQ 5 clients [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    rocketmq_listen: Option<String>,
    /// The founders' peer addresses. Without it, an empty folder founds a cluster of one
    #[arg(long, value_name = "NAME=ADDR,...")]
    cluster: Option<String>,
    /// Peer addresses of a running cluster, which this node joins on its first start
    #[arg(long, value_name = "PEER_ADDR,...")]
    join: Option<String>,
    /// The client address that others are told [default: --listen]
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// The peer address that others are told [default: as in --cluster, or --peer-listen]
    #[arg(long, value_name = "ADDR")]
    peer_advertise: Option<String>,
    /// The address that Kafka clients are told [default: --kafka-listen]
    #[arg(long, value_name = "ADDR")]
    kafka_advertise: Option<String>,
    /// The address that RocketMQ clients are told, with those of the other nodes [default: the ones that they were given]
    #[arg(long, value_name = "ADDR")]
    rocketmq_advertise: Option<String>,
    /// Allow listening on other interfaces than loopback, without both TLS and tokens
    #[arg(long)]
    insecure: bool,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE", env = "RAFTLOG_CONFIG")]
    config: Option<PathBuf>,
    /// One setting, such as storage.segment_size=64MiB
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// For `dev`, whose nodes must not outlive it.
    #[arg(long, hide = true)]
    until_stdin_closes: bool,
}

impl Options {
    fn config(&self) -> Result<Config, UsageError> {
        let mut settings = self.config.as_deref().map_or(Ok(Vec::new()), sources::from_file)?;
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        settings.extend(sources::from_variables(variable)?);
        for assignment in &self.set {
            settings.push(Setting::assignment(assignment, "in --set")?);
        }
        for (flag, text) in [
            ("name", &self.name),
            ("data-dir", &self.data_dir),
            ("listen", &self.listen),
            ("peer-listen", &self.peer_listen),
            ("http-listen", &self.http_listen),
            ("kafka-listen", &self.kafka_listen),
            ("rocketmq-listen", &self.rocketmq_listen),
            ("cluster", &self.cluster),
            ("join", &self.join),
            ("advertise", &self.advertise),
            ("peer-advertise", &self.peer_advertise),
            ("kafka-advertise", &self.kafka_advertise),
            ("rocketmq-advertise", &self.rocketmq_advertise),
            ("insecure", &self.insecure.then(|| "true".to_owned())),
        ] {
            if let Some(text) = text {
                settings.push(Setting::new(flag, text, &format!("in --{flag}")));
            }
        }
        Config::new(&settings)
    }
}

/// Runs a node until the second argument completes. The binary supplies this function, so that this
/// crate need not be rebuilt with the server.
pub type RunNode = fn(NodeSetup, BoxFuture<'static, ()>) -> LocalBoxFuture<'static, Result<()>>;

pub async fn run(options: Options, run_node: RunNode) -> Result<()> {
    let config = options.config();
    let _log_guard = config.as_ref().ok().map(start_logging);
    let outcome = async { serve(options, config?, run_node).await }.await;
    let status = match &outcome {
        Ok(()) => 0,
        Err(error) => exit_status(error),
    };
    end_soon(move || std::process::exit(status.into()));
    outcome
}

async fn serve(options: Options, config: Config, run_node: RunNode) -> Result<()> {
    let reloader =
        Reloader::start(&config.secrets).map_err(|error| UsageError(format!("{error:#}")))?;
    let security = reloader.security().clone();
    die_on_panic();
    let signal = stop_signal()?;
    let until_stdin_closes = options.until_stdin_closes;
    let stop = async move {
        tokio::select! {
            () = signal => {}
            () = stdin_closed(), if until_stdin_closes => {}
        }
    };
    let hangups = signal_stream(SignalKind::hangup())?;
    let dynamic = watch::Sender::new(config.dynamic.clone());
    let metrics = Arc::<Metrics>::default();
    let setup = NodeSetup {
        env: Env::os(),
        config: config.clone(),
        security,
        dynamic: dynamic.subscribe(),
        metrics: metrics.clone(),
    };
    let outcome = tokio::select! {
        outcome = run_node(setup, Box::pin(stop)) => outcome,
        () = reload(&options, &config, hangups, reloader, &dynamic, &metrics) => Ok(()),
    };
    // `main` prints the error as plain text, which a collector of JSON logs would drop.
    if config.log_json
        && let Err(error) = &outcome
    {
        tracing::error!("{error:#}");
    }
    outcome
}

/// Loads the certificates and tokens when their files change. On each SIGHUP, loads them and the
/// settings at once. A mistake in one of the three leaves only that one as it was.
async fn reload(
    options: &Options,
    started: &Config,
    mut hangups: Signal,
    mut reloader: Reloader,
    dynamic: &watch::Sender<DynamicConfig>,
    metrics: &Metrics,
) {
    let env = Env::os();
    loop {
        let got_hangup = tokio::time::timeout(Reloader::INTERVAL, hangups.recv()).await.is_ok();
        if !got_hangup {
            let load = move || {
                reloader.load_changes();
                reloader
            };
            reloader = env.blocking(load).await;
            continue;
        }
        let options = options.clone();
        let load = move || {
            let config = options.config();
            let has_secrets = reloader.load_now(config.as_ref().ok().map(|config| &config.secrets));
            (reloader, config, has_secrets)
        };
        let (returned, config, has_secrets) = env.blocking(load).await;
        reloader = returned;
        match &config {
            Ok(config) => apply_settings(config, started, dynamic),
            Err(error) => tracing::error!("keeping the old settings: {error}"),
        }
        if config.is_ok() && has_secrets {
            metrics.counters.reloads.inc();
        } else {
            metrics.counters.failed_reloads.inc();
        }
    }
}

fn apply_settings(config: &Config, started: &Config, dynamic: &watch::Sender<DynamicConfig>) {
    dynamic.send_replace(config.dynamic.clone());
    let flush_mode = if config.dynamic.is_async { "async" } else { "sync" };
    tracing::info!(%flush_mode, "reloaded the settings");
    let fixed = Config {
        dynamic: started.dynamic.clone(),
        secrets: started.secrets.clone(),
        ..config.clone()
    };
    if fixed != *started {
        tracing::warn!("some of the changes take a restart: docs/cli.md says which");
    }
}

fn start_logging(&Config { log_level: level, log_json, .. }: &Config) -> WorkerGuard {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(LOG_QUEUE_LINES);
    let (writer, guard) = builder.thread_name("logger").finish(std::io::stderr());
    // openraft reports every failed heartbeat, and a clean stop, as trouble. We say once that a
    // peer is out of reach, and whatever stops Raft ends the process.
    let libraries = if level == LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let targets = Targets::new().with_default(libraries).with_target("raftlog", level);
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let lines = if log_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    tracing_subscriber::registry().with(lines).with(targets).init();
    guard
}

/// A node that has lost a thread or a task must not go on looking alive.
fn die_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        end_soon(|| std::process::abort());
        report(panic);
        std::process::abort();
    }));
}

/// Ends the process after a moment, if it is still there. Its last lines go to standard error, and
/// that write never returns if nobody reads the pipe.
fn end_soon(end: impl Fn() + Copy + Send + 'static) {
    let watchdog = std::thread::Builder::new().spawn(move || {
        std::thread::sleep(FINAL_OUTPUT_TIMEOUT);
        end();
    });
    if watchdog.is_err() {
        end();
    }
}

async fn stdin_closed() {
    // An error is as good as the end.
    Env::os().blocking(|| std::io::stdin().lock().bytes().map_while(Result::ok).count()).await;
}
