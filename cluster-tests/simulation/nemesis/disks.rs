//! Faults of disks, and damage to what is on them.

use std::time::Duration;

use raftlog_core::simulation::Call;

use super::Nemesis;
use crate::faults::Fault::{self, *};
use crate::world::random::{self, chance, one_of};

impl Nemesis<'_> {
    pub(super) fn strike_disks(&mut self, fault: Fault, victims: &[usize]) -> String {
        use Call::*;
        let slowness = random::millis(5..1500);
        let free_bytes = random::within(0..2 * u64::from(self.cluster.plan.segment_bytes));
        let call =
            one_of(&[Write, Write, Sync, Sync, Sync, SyncDir, Create, Rename, Remove, Shrink]);
        for &host in victims {
            let drive = &self.cluster.world.machines[host].drive;
            match fault {
                SlowDisk => drive.condition().slowness = slowness,
                FrozenDisk => drive.condition().is_frozen = true,
                FullDisk => drive.disk.leave_free(Some(free_bytes)),
                _ => drive.condition().fails = Some(call),
            }
        }
        match fault {
            SlowDisk => format!("by {slowness:?}"),
            FullDisk => format!("but for {free_bytes} bytes"),
            FailedCall => format!("{call:?}"),
            _ => String::new(),
        }
    }

    pub(super) fn relieve_disk(&mut self, fault: Fault, host: usize) {
        let drive = &self.cluster.world.machines[host].drive;
        match fault {
            SlowDisk => drive.condition().slowness = Duration::ZERO,
            FrozenDisk => drive.condition().is_frozen = false,
            FullDisk => drive.disk.leave_free(None),
            FailedCall => drive.condition().fails = None,
            _ => {}
        }
    }

    pub(super) fn swap_disk(&mut self, fault: Fault, host: usize) {
        let old = if fault == Rollback { self.old_disks.remove(&host) } else { None };
        if self.cluster.notes[host].damaged_files.is_empty() {
            let disk = &self.cluster.world.machines[host].drive.disk;
            let replaced = disk.after_power_cut(&mut random::fork());
            replaced.leave_free(None);
            self.just_replaced_disks.insert(host, replaced);
        }
        self.cluster.wipe(host);
        self.cluster.world.machines[host].drive.replace(old.unwrap_or_default());
    }

    /// `None` if the disk has no file of the kind that is drawn.
    pub(super) fn damage(&mut self, fault: Fault, host: usize) -> Option<String> {
        let drive = &self.cluster.world.machines[host].drive;
        let mut files = drive.files();
        // Damage to most other files ends in a wipe.
        let kind = one_of(&[
            "seg", "seg", "seg", "seg", "seg", "arc", "arc", "arc", "ckpt", "ckpt", "", "", "",
        ]);
        files.retain(|(path, _)| path.to_str().unwrap().ends_with(kind));
        // The newest entries are those on which the nodes may not agree.
        let is_near_the_end = chance(0.4);
        let (path, length) = if is_near_the_end { files } else { random::shuffled(files) }.pop()?;
        let position =
            random::within(if is_near_the_end { length.saturating_sub(1500) } else { 0 }..length);
        match fault {
            FlippedBit => drive.disk.flip(&path, position, 1 << random::within(0..8), chance(0.3)),
            BadSector => drive.disk.spoil_sector(&path, position),
            _ => drive.disk.delete(&path),
        }
        let details = format!("{} at {position} of {length}", path.display());
        let later_name = match path.extension().and_then(|extension| extension.to_str()) {
            Some("draft") => path.with_extension(""),
            Some("spare") => path.with_extension("seg"),
            _ => path.clone(),
        };
        self.cluster.notes[host].damaged_files.extend([path, later_name]);
        Some(details)
    }
}
