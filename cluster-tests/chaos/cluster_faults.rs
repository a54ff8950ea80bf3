//! The faults that begin and end with a whole cluster: lost disks, removals and retention.
//!
//! The limit is the product's own: only a minority may lose its disks. So after a wipe, a rollback
//! or damage, that node must be whole again before the next such fault.

use std::fs;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::log_of;
use super::nemesis::Fault::{self, *};
use super::nemesis::Nemesis;
use crate::faults::{WornFile, flip};
use crate::{wait_for, wait_until};

/// How soon a node must notice that its files are gone.
const NOTICE_WITHIN: Duration = Duration::from_secs(10);

impl Nemesis<'_> {
    /// Retention so tight that a node which is away for a moment falls behind the boundary.
    pub(super) async fn trim(&mut self) {
        self.victims(Trim).await;
        let kibibytes = self.rng.random_range(64..500);
        self.configure(&format!("retention.max_size = '{kibibytes}KiB'")).await;
        self.wait_ms(0..600).await;
        let beside = *[Kill, Pause, Stop, Transfer].choose(&mut self.rng).unwrap();
        self.disturb(beside).await;
        self.configure("").await;
    }

    pub(super) async fn configure(&mut self, toml: &str) {
        self.cluster.settle().await;
        for node in &mut self.cluster.nodes {
            node.configure(toml).await;
        }
    }

    pub(super) async fn finish_upgrade(&mut self) {
        self.cluster.settle().await;
        // It is refused while a member that has just restarted is out of reach.
        let client = self.cluster.client();
        wait_until("the upgrade", async || client.finish_upgrade().await.is_ok()).await;
    }

    /// Stops a follower for as long as it takes to read its log.
    pub(super) async fn take_census(&mut self) {
        self.cluster.settle().await;
        let follower = self.cluster.follower().await;
        let node = &mut self.cluster.nodes[follower];
        node.stop().await;
        log_of(node).inspect(|log| self.clients.take_census(log));
        self.cluster.start_all().await;
    }

    /// Takes a node out, dead or alive, and later adds a blank one of the same name.
    pub(super) async fn remove_and_join(&mut self) {
        self.cluster.settle().await;
        let victim = self.victims(Remove).await[0];
        let client = self.cluster.client();
        let name = self.cluster.nodes[victim].name.clone();
        if self.rng.random() {
            self.cluster.nodes[victim].kill();
        }
        client.remove_member(&name).await.unwrap();
        self.wait_ms(0..1500).await;

        self.record(Join, &[victim]);
        let through = *self.cluster.others(victim).choose(&mut self.rng).unwrap();
        let through = self.cluster.nodes[through].peer_address.clone();
        let node = &mut self.cluster.nodes[victim];
        node.wipe();
        node.join = Some(through);
        node.start();
        if self.rng.random() {
            self.wait_ms(0..300).await;
            self.inflict(Kill).await;
            self.heal();
        }
        let is_member =
            async || client.members().await.unwrap().iter().any(|member| member.name == name);
        wait_until("it to join", is_member).await;
        self.cluster.settle().await;
        // From its next start on, it reaches the others through its relays again.
        self.cluster.nodes[victim].join = None;
    }

    pub(super) async fn lose_a_disk(&mut self, fault: Fault) {
        self.cluster.settle().await;
        let victim = self.victims(fault).await[0];
        let segment = self.rng.random::<f64>();
        let position = self.rng.random::<f64>();
        let node = &mut self.cluster.nodes[victim];
        let mut damaged = None;
        let mut acknowledged_at_most = None;
        match fault {
            Wipe => node.wipe(),
            Rollback => {
                // Only the leader that has seen it acknowledge more can tell.
                let copy = node.copy_folder().await;
                self.cluster.leader().await;
                self.cluster.nodes[victim].start();
                self.wait_until_it_has_flushed_more(victim).await;
                self.cluster.nodes[victim].put_back(copy);
                acknowledged_at_most = Some(self.end_of_the_leaders_log().await);
            }
            _ => {
                node.stop().await;
                let segments = node.files("commitlog", "seg");
                let path = segments[(segment * segments.len() as f64) as usize].clone();
                flip(&path, (position * path.metadata().unwrap().len() as f64) as u64);
                // Padding, markers and unused space are nobody's data.
                damaged = (node.inspect().await.code != Some(0)).then_some(path);
            }
        }
        self.cluster.nodes[victim].start();
        if fault == Wipe && self.rng.random() {
            self.wait_ms(0..300).await;
            self.inflict(Kill).await;
            self.heal();
        }
        let node = &self.cluster.nodes[victim];
        if let Some(path) = damaged {
            // If retention has passed the entry, the node deletes the file or reopens its log.
            let is_healed = async || {
                !path.exists() || node.count("repairs").await + node.count("reopens").await > 0
            };
            wait_until("the repair", is_healed).await;
        } else if let Some(index) = acknowledged_at_most {
            // A leader that can tell sends it nothing until it has a new id. If the node is past all
            // that it may have acknowledged, it got there by a snapshot or under another leader.
            let is_whole = async || {
                node.count("reopens").await > 0
                    || node
                        .own_status()
                        .await
                        .is_some_and(|status| status.flushed_index > Some(index))
            };
            wait_until("the rolled-back node to rejoin or catch up", is_whole).await;
        }
        node.wait_until_it_votes().await;
        self.cluster.settle().await;
    }

    /// The node must repair the segment, and `heal` finds it if it died of it.
    pub(super) async fn wear_out_a_sector(&mut self) {
        self.cluster.settle().await;
        let victim = self.victims(BadSector).await[0];
        let node = &mut self.cluster.nodes[victim];
        node.stop().await;
        // No earlier trim can be waiting to delete the last segment.
        let segment = node.files("commitlog", "seg").pop().unwrap();
        let position = self.rng.random_range(0..segment.metadata().unwrap().len());
        let worn = WornFile::in_place_of(&segment);
        worn.wear_out(position);
        node.start();
        wait_until("a repair", async || !segment.is_symlink() || !node.is_running()).await;
        self.heal();
        self.cluster.settle().await;
    }

    /// The running node must write the files again or stop. One that has stopped is wiped.
    pub(super) async fn delete_files(&mut self) {
        self.cluster.settle().await;
        let victim = self.victims(DeleteFiles).await[0];
        let node = &mut self.cluster.nodes[victim];
        // Paused, so that no file is renamed or purged between the listing and the deletion.
        node.pause();
        let segments = node.files("commitlog", "seg");
        let others = ["identity", "commitlog/manifest", "commitlog/vote"];
        let mut files = others.map(|name| node.data_dir.join(name)).to_vec();
        files.extend_from_slice(&segments[segments.len().saturating_sub(2)..]);
        let count = *[1, 1, files.len()].choose(&mut self.rng).unwrap();
        let deleted: Vec<_> = files.sample(&mut self.rng, count).collect();
        deleted.iter().for_each(|path| fs::remove_file(path).unwrap());
        node.resume();

        let began = Instant::now();
        while node.is_running() && !deleted.iter().all(|path| path.exists()) {
            if began.elapsed() > NOTICE_WITHIN {
                // An earlier trim may have purged any of the segments since, even the last one.
                // The folder is then whole without them.
                let lacks_only_segments =
                    deleted.iter().all(|path| path.exists() || segments.contains(path));
                println!("  {} has not missed {deleted:?}", node.name);
                node.stop().await;
                if !lacks_only_segments || node.inspect().await.code != Some(0) {
                    self.clients.complain(format!("{} runs on without {deleted:?}", node.name));
                }
                break;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        if !node.is_running() {
            node.wipe();
            node.start();
            wait_until("it to serve", async || node.client().topics().await.is_ok()).await;
        }
        self.cluster.settle().await;
    }

    async fn end_of_the_leaders_log(&self) -> u64 {
        wait_for("the leader's status", async || {
            self.cluster.nodes[self.cluster.leader().await].own_status().await?.written_index
        })
        .await
    }

    async fn wait_until_it_has_flushed_more(&self, node: usize) {
        let mut first = None;
        wait_until("a follower to make progress", async || {
            let status = self.cluster.client().status().await.unwrap_or_default();
            let row = status
                .nodes
                .get(node)
                .filter(|row| status.leader.as_ref().is_some_and(|leader| *leader != row.name));
            let Some(flushed) = row.and_then(|row| row.flushed_index) else { return false };
            flushed > *first.get_or_insert(flushed) + 50
        })
        .await;
    }
}
