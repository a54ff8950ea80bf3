//! A phase in which disks have a fixed size, and the clients fill them. Only a deletion makes room.

use std::time::Duration;

use cluster_tests::grpc::record;
use futures_util::FutureExt;
use raftlog_client::{Client, Error, Reason, Start, TopicSettings, Transaction};
use tokio::time::sleep;

use crate::cluster::Violation;
use crate::faults::Fault;
use crate::run::{RECOVERS_WITHIN, Run, SERVES_WITHIN, append_one};
use crate::world::random::{self, chance, one_of};
use crate::world::timeline::note;

const BALLAST: &str = "ballast";
/// What a disk has free above `storage.min_free`. Most of it must go to the ballast, since the other
/// clients' records stay.
const ROOM_SEGMENTS: u64 = 32;
/// A client that has been refused for so long takes the disks for full.
const REFUSED_FOR: Duration = Duration::from_secs(2);
/// A leader hears of a follower's free space only now and then. So, as on real disks, the clients take
/// some time to write as much as `storage.min_free`.
const MIN_FREE_LASTS: Duration = Duration::from_secs(2);
const FILLS_WITHIN: Duration = Duration::from_secs(600);

impl Run<'_> {
    /// The cluster must be whole.
    pub fn check_full_disks_are_freed(&mut self) -> Result<(), Violation> {
        self.expect("the ballast was not created", RECOVERS_WITHIN, async |client| {
            // It is refused while a member that has just restarted is out of reach.
            while let Err(error) = client.finish_upgrade().await {
                if error.reason() != Some(Reason::ChangeRefused) {
                    return Err(error);
                }
                sleep(Duration::from_millis(100)).await;
            }
            let kept = TopicSettings { max_age_ms: Some(0), ..Default::default() };
            client.create_topic(BALLAST, kept).await?;
            append_one(&client, BALLAST).await
        })?;
        let are_all_limited = self.limit_disks();
        // Nothing would refuse the others' records, which stay, before they outgrew the smaller disks.
        self.clients.pace.set_paused(!are_all_limited);
        let ballast = self.fill_disks()?;

        self.clients.pace.set_paused(true);
        self.expect_a_read("full disks served no read")?;
        if are_all_limited && chance(0.5) {
            self.wait_for_equal_states().map_err(|how| format!("on full disks, {how}"))?;
        }
        if chance(0.6) {
            self.restart_all();
            self.expect_a_read("a restart on full disks served no read")?;
        }
        self.delete_the_ballast()?;
        // Larger disks may hold twice what lives, so a smaller one must keep up only while little does.
        if !are_all_limited {
            self.wait_for_equal_states().map_err(|how| format!("after the deletion, {how}"))?;
        }
        self.refill(ballast)?;
        if are_all_limited {
            self.wait_for_equal_states().map_err(|how| format!("after room was made, {how}"))?;
        }

        note("the disks have no size again");
        let machines = &self.nemesis.cluster.world.machines;
        machines.iter().for_each(|machine| machine.drive.disk.leave_free(None));
        self.clients.pace.set_paused(false);
        self.expect("the ballast was not deleted", RECOVERS_WITHIN, async |client| {
            client.delete_topic(BALLAST).await
        })
    }

    fn free_bytes(&self) -> u64 {
        let plan = self.nemesis.cluster.plan;
        plan.min_free_bytes + ROOM_SEGMENTS * u64::from(plan.segment_bytes)
    }

    /// Returns whether every disk has got a size.
    fn limit_disks(&mut self) -> bool {
        let cluster = &self.nemesis.cluster;
        let mut hosts = random::shuffled(cluster.hosts());
        if chance(0.5) {
            hosts.truncate(random::within(1..=hosts.len()));
        }
        for &host in &hosts {
            cluster.world.machines[host].drive.disk.leave_free(Some(self.free_bytes()));
        }
        let are_all_limited = hosts.len() == cluster.plan.nodes;
        let details = format!("with {} bytes free", self.free_bytes());
        self.nemesis.record(Fault::FilledDisks, &hosts, &details);
        are_all_limited
    }

    /// First with records, and then with commits. A full minority gets neither refused.
    fn fill_disks(&mut self) -> Result<Ballast, Violation> {
        let plan = self.nemesis.cluster.plan;
        let batch_bytes = plan.segment_bytes as usize / one_of(&[2, 4, 8]);
        let batches = self.free_bytes() as usize / batch_bytes;
        let commit_bytes = one_of(&[0, 2 * plan.min_free_bytes as usize]);
        let time_per_byte = MIN_FREE_LASTS / plan.min_free_bytes as u32;
        let stored =
            self.expect("the disks were not filled", FILLS_WITHIN, async move |client| {
                let client = client.with_timeout(REFUSED_FOR);
                let stored = Ballast { batches, batch_bytes, time_per_byte }.append(&client).await;
                note(format!("of {batches} batches, the disks took {}", stored.batches));
                let is_refused = commit(&client, commit_bytes, time_per_byte).await;
                note(format!("the commits end, refused: {is_refused}"));
                Ok(stored)
            })?;
        self.nemesis.run_for(random::millis(1..1000))?;
        Ok(stored)
    }

    fn restart_all(&mut self) {
        note("all nodes restart on full disks");
        let cluster = &mut self.nemesis.cluster;
        let loses_power = !cluster.plan.is_async && chance(0.5);
        for host in cluster.hosts() {
            if loses_power { cluster.cut_power(host) } else { cluster.kill(host) }
        }
    }

    fn delete_the_ballast(&mut self) -> Result<(), Violation> {
        let truncates = chance(0.5);
        note(format!("the ballast is {}", if truncates { "truncated" } else { "deleted" }));
        self.expect("full disks took no deletion", SERVES_WITHIN, async move |client| {
            if !truncates {
                return client.delete_topic(BALLAST).await;
            }
            let end = client.describe_topic(BALLAST).await?.end_offset;
            client.truncate_topic(BALLAST, None, end).await
        })
    }

    /// Half of what was deleted must fit in again.
    fn refill(&mut self, deleted: Ballast) -> Result<(), Violation> {
        let refill = Ballast { batches: deleted.batches / 2, ..deleted };
        self.expect("a deletion made too little room", RECOVERS_WITHIN, async move |client| {
            let mut left = refill.batches;
            while left > 0 {
                left -= Ballast { batches: left, ..refill }.append(&client).await.batches;
            }
            append_one(&client, BALLAST).await
        })
    }

    fn expect_a_read(&mut self, otherwise: &str) -> Result<(), Violation> {
        self.expect(otherwise, SERVES_WITHIN, async |client| {
            client.read(BALLAST, Start::Oldest, 1).await.map(drop)
        })
    }

    /// Lets time pass until the calls have succeeded.
    fn expect<T: Send + 'static, F>(
        &mut self,
        otherwise: &str,
        limit: Duration,
        calls: impl FnOnce(Client) -> F,
    ) -> Result<T, Violation>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let cluster = &self.nemesis.cluster;
        let task = cluster.world.spawn(calls(cluster.client(&cluster.hosts(), limit)));
        self.nemesis.run_until(limit + REFUSED_FOR, |_| task.is_finished())?;
        let problem = match task.now_or_never().map(Result::unwrap) {
            Some(Ok(answer)) => return Ok(answer),
            Some(Err(error)) => error.to_string(),
            None => "no answer".to_owned(),
        };
        Err(format!("{otherwise} within {limit:?}: {problem}"))
    }
}

fn is_full<T>(answer: &Result<T, Error>) -> bool {
    answer.as_ref().is_err_and(|error| error.reason() == Some(Reason::DiskFull))
}

/// Equal batches of records.
#[derive(Clone, Copy, Debug)]
struct Ballast {
    batches: usize,
    batch_bytes: usize,
    time_per_byte: Duration,
}

impl Ballast {
    /// Returns the part that was acknowledged before the first refusal for space.
    async fn append(self, client: &Client) -> Self {
        let mut batches = 0;
        for _ in 0..self.batches {
            let batch = Transaction::new().append(BALLAST, vec![record(vec![1; self.batch_bytes])]);
            let pause = sleep(self.time_per_byte * self.batch_bytes as u32);
            let (answer, ()) = tokio::join!(client.transact(batch), pause);
            if is_full(&answer) {
                break;
            }
            batches += usize::from(answer.is_ok());
        }
        Self { batches, ..self }
    }
}

/// One position over and over, which takes room in the log and none in the state. Returns whether
/// that was refused for space.
async fn commit(client: &Client, bytes: usize, time_per_byte: Duration) -> bool {
    const AT_ONCE: usize = 16;
    let group = format!("{BALLAST:_<250}");
    for _ in 0..bytes / (AT_ONCE * group.len()) {
        let commits = (0..AT_ONCE).map(|_| client.commit_offset(&group, BALLAST, 0));
        let pause = sleep(time_per_byte * (AT_ONCE * group.len()) as u32);
        let (answers, ()) = tokio::join!(futures_util::future::join_all(commits), pause);
        if answers.iter().any(is_full) {
            return true;
        }
    }
    false
}
