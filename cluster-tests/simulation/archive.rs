//! Compares the archive that the state lists with what the disks and the bucket really hold.
//!
//! Reads show only what a client happens to ask for, on the node that it asks. These checks look at every copy.

use std::collections::BTreeSet;
use std::time::Duration;

use cluster_tests::chaos::History;
use raftlog_state::archive::Archive;
use raftlog_state::stored::{ArchiveFile, FileId};
use raftlog_state::version::Version;

use crate::cluster::{Cluster, Violation};
use crate::nemesis::Nemesis;
use crate::world::clock;
use crate::world::drive::Drive;
use crate::world::timeline::{name, note};

/// After `raftlog clean`, the bucket has so long to lose what was cleaned away.
const SWEPT_WITHIN: Duration = Duration::from_secs(30);
/// No run waits for a deadline that is further off.
const MAX_DEADLINE: Duration = Duration::from_secs(60);
/// A deadline of seconds is shorter than the pauses and timeouts that follow a fault, so it gets this much more.
const DEADLINE_SLACK: Duration = Duration::from_secs(20);
/// A look copies every disk.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Every listed file must come to be whole, on every node or in the bucket.
pub fn check_it_is_whole(nemesis: &mut Nemesis, limit: Duration) -> Result<(), Violation> {
    wait_until_none(nemesis, limit, missing_file)
}

/// With no operator's help, all that is hidden by now must leave the disks and the bucket in time. `hidden` has the
/// serial numbers of those records.
pub fn check_the_deadline(nemesis: &mut Nemesis, hidden: &BTreeSet<u64>) -> Result<(), Violation> {
    let erase_within = nemesis.cluster.plan.erase_within;
    if erase_within > MAX_DEADLINE || is_before_version_3(&nemesis.cluster) {
        return Ok(());
    }
    note("all that is hidden must go by its deadline");
    wait_until_none(nemesis, erase_within + DEADLINE_SLACK, |cluster| {
        hidden_record(cluster, hidden).or_else(|| garbage(cluster))
    })
}

/// The cluster must just have been told to clean.
pub fn check_it_is_swept(nemesis: &mut Nemesis) -> Result<(), Violation> {
    if is_before_version_3(&nemesis.cluster) {
        return Ok(());
    }
    wait_until_none(nemesis, SWEPT_WITHIN, garbage)
}

/// Shows each object that the state lists. The others may stay for a while after a cleaning.
pub fn read_listed_objects(cluster: &Cluster, mut visit: impl FnMut(&[u8])) {
    let archive = archive_on(cluster, 0).unwrap_or_default();
    let service = cluster.world.bucket.service();
    let names = archive.in_bucket().values().map(|file| object_name(&archive, file));
    names.filter_map(|name| service.objects.get(&name)).for_each(|content| visit(content));
}

/// Such a cluster has no archive and no sweeper yet, and a deadline only for erasures.
fn is_before_version_3(cluster: &Cluster) -> bool {
    let mut states = cluster.hosts().into_iter().filter_map(|host| cluster.node(host)?.state());
    states.all(|state| state.version() < Version::THIRD)
}

fn wait_until_none(
    nemesis: &mut Nemesis,
    limit: Duration,
    find_problem: impl Fn(&Cluster) -> Option<String>,
) -> Result<(), Violation> {
    let deadline = clock::now() + limit;
    while let Some(problem) = find_problem(&nemesis.cluster) {
        if clock::now() >= deadline {
            return Err(format!("after {limit:?}, {problem}"));
        }
        nemesis.run_for(LOOK_INTERVAL)?;
    }
    Ok(())
}

fn archive_on(cluster: &Cluster, host: usize) -> Result<Archive, String> {
    let state = cluster.node(host).and_then(|node| node.state());
    state.map(|state| state.archive).ok_or_else(|| format!("{} has no state", name(host)))
}

fn object_name(archive: &Archive, file: &ArchiveFile) -> String {
    format!("{}/0/{}", archive.owner_of(file).unwrap(), file.id())
}

fn missing_file(cluster: &Cluster) -> Option<String> {
    cluster.hosts().into_iter().find_map(|host| {
        let archive = match archive_on(cluster, host) {
            Ok(archive) => archive,
            Err(problem) => return Some(problem),
        };
        let on_disk = cluster.world.machines[host].drive.archive();
        let service = cluster.world.bucket.service();
        let missing = archive.files().find(|file| {
            let content = if file.is_in_bucket() {
                service.objects.get(&object_name(&archive, file)).map(|content| &content[..])
            } else {
                on_disk.get(&file.id().to_string()).and_then(Option::as_deref)
            };
            content.map(crc32c::crc32c) != Some(file.checksum)
        })?;
        let place = if missing.is_in_bucket() { "the bucket".to_owned() } else { name(host) };
        Some(format!("{place} has no good copy of the listed file {}", missing.id()))
    })
}

fn garbage(cluster: &Cluster) -> Option<String> {
    cluster.hosts().into_iter().find_map(|host| {
        let archive = match archive_on(cluster, host) {
            Ok(archive) => archive,
            Err(problem) => return Some(problem),
        };
        let is_listed =
            |file: &str| FileId::parse(file).is_some_and(|id| archive.on_disks().contains_key(&id));
        let mut files = cluster.world.machines[host].drive.archive().into_keys();
        if let Some(file) = files.find(|file| !is_listed(file)) {
            return Some(format!("{} keeps the unlisted file {file}", name(host)));
        }
        let listed = archive.in_bucket().values().map(|file| object_name(&archive, file));
        let listed = BTreeSet::from_iter(listed);
        let service = cluster.world.bucket.service();
        let mut objects = service.objects.keys();
        let orphan = objects.find(|object| !listed.contains(*object) && !is_probe(cluster, object));
        orphan.map(|object| format!("the bucket keeps the unlisted object {object}"))
    })
}

/// Each member writes the one object of its id again and again.
fn is_probe(cluster: &Cluster, object: &str) -> bool {
    let mut nodes = cluster.hosts().into_iter().filter_map(|host| cluster.node(host));
    nodes.any(|node| object.ends_with(&format!("/probes/{:016x}", node.id())))
}

fn hidden_record(cluster: &Cluster, hidden: &BTreeSet<u64>) -> Option<String> {
    let found_in = |place: String, search: History| {
        let serial = search.serials_in_files.intersection(hidden).next()?;
        Some(format!("{place} still holds the hidden record {serial}"))
    };
    let on_a_disk = cluster.hosts().into_iter().find_map(|host| {
        let mut search = History::default();
        search_disk(&cluster.world.machines[host].drive, &mut search);
        found_in(name(host), search)
    });
    on_a_disk.or_else(|| {
        let mut search = History::default();
        let service = cluster.world.bucket.service();
        service.objects.values().for_each(|content| search.search_file(content));
        found_in("the bucket".to_owned(), search)
    })
}

/// Notes in `history` which records the disk holds.
pub fn search_disk(drive: &Drive, history: &mut History) {
    drive.read_files(|content| history.search_file(content));
    drive.log().iter().for_each(|log| history.search_log(log));
}
