//! Keeps one node's settings and clock from deciding for the cluster.
//!
//! Any voter may come to lead, and the leader stamps records and deletes them. A typing error in one
//! node's `retention.max_age`, or a clock that is a year ahead, must not cost every node its data.
//!
//! So the nodes tell each other their settings and their time when they greet each other, and a
//! leader goes by the majority. `shared_settings.rs` has that rule for the settings, and the
//! runtime's `env/clock.rs` for the time. Before a leader first stamps or deletes anything, it must
//! have heard from a majority.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use raftlog_core::Flush;
use raftlog_state::Topic;
use tokio::time::{sleep, timeout};

use crate::Shard;
use crate::peer_api::SharedSettings;
use crate::peers::{Greeting, Peer};
use crate::shared_settings::differences;

const GREETING_BACKOFF: Duration = Duration::from_millis(20);
/// How soon the flush mode follows another node's setting.
const FLUSH_MODE_INTERVAL: Duration = Duration::from_millis(250);

impl Shard {
    /// `None` until this node knows the members.
    fn other_voters(&self) -> Option<Vec<Peer>> {
        let report = self.report();
        let is_other_voter = |id| report.voters.contains(&id) && id != self.member.node_id;
        let others = report.members.iter().filter(|member| is_other_voter(member.node_id));
        (!report.members.is_empty()).then(|| others.map(|member| self.peers.get(member)).collect())
    }

    fn own_settings(&self) -> SharedSettings {
        SharedSettings::of(&self.dynamic.borrow())
    }

    /// The settings that this node goes by while it leads.
    pub(crate) fn agreed_settings(&self) -> SharedSettings {
        let own = self.own_settings();
        let settings_of = |voter: &Peer| {
            // A peer of version 2 tells no settings, and assumes that all nodes have the same.
            voter.greeting().map(|Greeting { settings }| settings.unwrap_or(own))
        };
        match self.other_voters() {
            Some(others) => own.agreed_with(others.iter().map(settings_of)),
            // As with one other voter that has not been heard from, nothing may be deleted.
            None => own.agreed_with([None].into_iter()),
        }
    }

    /// As [`Shard::agreed_settings`], but asks the others again before it lets them overrule this
    /// node's own settings. An operator may just have raised a limit on all nodes.
    pub(crate) async fn confirmed_settings(&self) -> SharedSettings {
        let own = self.own_settings();
        if self.agreed_settings() != own {
            let others = self.other_voters().unwrap_or_default();
            let greetings = join_all(others.iter().map(|voter| voter.greet(self.env())));
            timeout(self.timing().round_trip, greetings).await.ok();
        }
        self.agreed_settings()
    }

    /// Whether a topic has a size limit: its own, or the nodes'.
    pub fn limits_size_of(&self, topic: &Topic) -> bool {
        let settings = topic.settings;
        let max_bytes = if settings.follows_nodes_size() {
            self.agreed_settings().max_bytes
        } else {
            settings.max_bytes
        };
        max_bytes.is_some()
    }

    /// A sentence for each setting on which the members differ.
    pub fn differing_settings(&self) -> Vec<String> {
        let own = (self.member.name.clone(), self.own_settings());
        let settings_of = |peer: Peer| Some((peer.name.clone(), peer.greeting()?.settings?));
        let others = self.peers.roster().into_iter().filter_map(settings_of);
        differences(&others.chain([own]).collect())
    }

    fn has_met_a_majority(&self) -> bool {
        self.has_met_a_majority.load(Ordering::Acquire)
    }

    /// Returns once a majority of the voters has answered a greeting, which may be never.
    pub(crate) async fn meet_a_majority(&self) {
        if self.has_met_a_majority() {
            return;
        }
        let _alone = self.greeting_voters.lock().await;
        while !self.has_met_a_majority() {
            let Some(others) = self.other_voters() else {
                sleep(GREETING_BACKOFF).await;
                continue;
            };
            // With this node itself, half of the others make a majority.
            let is_majority = || {
                let answered = others.iter().filter(|voter| voter.greeting().is_some()).count();
                2 * answered >= others.len()
            };
            let mut greetings =
                FuturesUnordered::from_iter(others.iter().map(|voter| voter.greet(self.env())));
            while !is_majority() && greetings.next().await.is_some() {}
            if !is_majority() || self.needs_the_log_to_tell_the_time() {
                sleep(GREETING_BACKOFF).await;
                continue;
            }
            self.env().clock().note_past(self.state().topics.latest_timestamp_ms());
            self.apply_flush_mode().await;
            let own = self.own_settings();
            if self.agreed_settings() != own {
                tracing::info!("leading by the settings of the majority, and not by its own");
            }
            self.has_met_a_majority.store(true, Ordering::Release);
        }
    }

    /// Between two clocks that disagree, the log's latest timestamp decides. A new leader may not
    /// have applied that entry yet.
    fn needs_the_log_to_tell_the_time(&self) -> bool {
        self.env().clock().is_disputed(self.env().wall_clock_ms())
            && self.applied() < self.log_progress().written
    }

    async fn apply_flush_mode(&self) {
        let lazy = self.dynamic.borrow().lazy;
        let flush = if self.agreed_settings().is_async { Flush::Lazily(lazy) } else { Flush::Now };
        if let Err(error) = self.storage.set_flush_mode(flush).await {
            self.storage.exit.fail(error);
        }
    }

    /// Keeps the flush mode in line with the settings. The others' settings matter only to a node
    /// that wants the async mode, so only such a node polls them.
    pub(crate) async fn follow_flush_mode(self: Arc<Self>) {
        let mut dynamic = self.dynamic.clone();
        loop {
            let wants_async = dynamic.borrow_and_update().is_async;
            self.apply_flush_mode().await;
            let interval = if wants_async { FLUSH_MODE_INTERVAL } else { Duration::MAX };
            if let Ok(Err(_)) = timeout(interval, dynamic.changed()).await {
                return;
            }
        }
    }

    /// Whether this node, while it leads, acknowledges appends before they are flushed.
    pub fn is_async(&self) -> bool {
        self.storage.flush_mode.current().flush != Flush::Now
    }
}
