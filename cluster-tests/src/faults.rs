//! Real disk faults. All but [`flip`] need root. They touch only what the test made.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Node, Process, wait_until};

/// Runs a command that must succeed, and returns what the command printed.
pub(crate) fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Flips one bit of a file, in place.
pub fn flip(path: &Path, position: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, position).unwrap();
    file.write_all_at(&[byte[0] ^ 1], position).unwrap();
    file.sync_data().unwrap();
}

/// A wall clock of the test's own for some nodes. It needs Debian's `faketime`.
pub struct Clock(tempfile::TempPath);

impl Clock {
    /// Gives the clock to nodes that have not been started.
    pub fn of(nodes: &mut [Node]) -> Self {
        let clock = Self(tempfile::NamedTempFile::new().unwrap().into_temp_path());
        clock.shift("+0");
        let library =
            format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        let variables = [
            ("LD_PRELOAD", library.as_str()),
            ("FAKETIME_TIMESTAMP_FILE", clock.0.to_str().unwrap()),
            ("FAKETIME_NO_CACHE", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ];
        for node in nodes {
            node.variables = variables.map(|(name, value)| (name.into(), value.into())).into();
        }
        clock
    }

    /// Sets the clock off from real time, such as by `+365d`.
    pub fn shift(&self, offset: &str) {
        let draft = self.0.with_extension("draft");
        fs::write(&draft, offset).and_then(|()| fs::rename(draft, &self.0)).unwrap();
    }
}

/// Tampers with every sync of one node, until this is dropped.
pub struct Syncs(#[expect(dead_code, reason = "dropping it ends the fault")] Process);

impl Syncs {
    pub async fn delay(node: &mut Node, delay: Duration) -> Self {
        Self::inject(node, &format!("delay_enter={}", delay.as_micros())).await
    }

    pub async fn fail(node: &mut Node) -> Self {
        Self::inject(node, "error=EIO").await
    }

    async fn inject(node: &mut Node, fault: &str) -> Self {
        let calls = "fdatasync,fsync,msync";
        let pid = node.process().id().to_string();
        let mut command = Command::new("strace");
        command.args(["-f", "-o", "/dev/null", "-p", &pid, "-e", &format!("trace={calls}"), "-e"]);
        let mut strace = Process::spawn(command.arg(format!("inject={calls}:{fault}")));
        wait_until("strace to attach", async || {
            let is_attached = strace.stderr().contains(" attached");
            assert!(is_attached || strace.is_running(), "{}", strace.stderr());
            is_attached
        })
        .await;
        Self(strace)
    }
}

/// A file of a stopped node, moved to a small device of its own that can wear out.
///
/// A link takes the file's place. Keep this value until the node has replaced the link, or is dead.
pub struct WornFile {
    volume: Volume,
}

impl WornFile {
    const NAME: &str = "worn";

    pub fn in_place_of(path: &Path) -> Self {
        // With no journal, all that the file system needs lies before the file's blocks.
        let megabytes = 16 + (path.metadata().unwrap().len() >> 20);
        let volume = Volume::formatted(megabytes, &["-O", "^has_journal"]);
        let moved = volume.own_mount().join(Self::NAME);
        fs::write(&moved, fs::read(path).unwrap()).unwrap();
        rustix::fs::syncfs(File::open(&moved).unwrap()).unwrap();
        fs::remove_file(path).and_then(|()| std::os::unix::fs::symlink(moved, path)).unwrap();
        Self { volume }
    }

    /// From the block that holds `position` on, the device answers reads with an IO error.
    /// Pages that a process has touched through a mapping stay cached, and so readable.
    pub fn wear_out(&self, position: u64) {
        let mount = self.volume.own_mount();
        let image = self.volume.image();
        let request = format!("bmap /{} {}", Self::NAME, position / BLOCK_BYTES);
        let block = succeed(Command::new("debugfs").args(["-R", &request]).arg(&image));
        let end = block.parse::<u64>().unwrap() * BLOCK_BYTES;
        File::options().write(true).open(image).unwrap().set_len(end).unwrap();
        let device = succeed(Command::new("findmnt").args(["-no", "SOURCE"]).arg(&mount));
        succeed(Command::new("losetup").args(["--set-capacity", &device]));

        let file = File::open(mount.join(Self::NAME)).unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        file.read_exact_at(&mut [0], position).expect_err("the sector is still readable");
    }
}

const BLOCK_BYTES: u64 = 4096;

/// An ext4 file system of the test's own, on a loop device.
///
/// Declare a volume before the cluster that uses it, so that the nodes are dead when it is
/// unmounted.
pub struct Volume {
    root: TempDir,
}

/// Keeps a volume frozen. A process that writes to a frozen volume cannot even be killed.
pub struct Frozen<'a>(&'a Volume);

impl Volume {
    pub fn new(megabytes: u64) -> Self {
        Self::formatted(megabytes, &[])
    }

    fn formatted(megabytes: u64, options: &[&str]) -> Self {
        let volume = Self { root: tempfile::tempdir().unwrap() };
        File::create(volume.image()).unwrap().set_len(megabytes << 20).unwrap();
        let mut mkfs = Command::new("mkfs.ext4");
        succeed(
            mkfs.args(["-q", "-m0", &format!("-b{BLOCK_BYTES}")]).args(options).arg(volume.image()),
        );
        fs::create_dir(volume.mount_point()).unwrap();
        volume.mount();
        volume
    }

    /// Makes a node that has not run yet keep its data here.
    pub fn host(&self, node: &mut Node) {
        node.data_dir = self.own_mount().join("data");
        node.settings.insert(0, "storage.min_free=20MiB".to_owned());
    }

    pub fn freeze(&self) -> Frozen<'_> {
        succeed(Command::new("fsfreeze").arg("-f").arg(self.own_mount()));
        Frozen(self)
    }

    /// From now on nothing reaches the disk. Call [`Volume::restore_power`] next.
    pub fn cut_power(&self) {
        // The same ioctl as EXT4_IOC_SHUTDOWN, with the flag that leaves the journal unflushed.
        succeed(Command::new("xfs_io").args(["-x", "-c", "shutdown"]).arg(self.own_mount()));
    }

    /// Kills the node, and mounts what had reached the disk.
    pub fn restore_power(&self, node: &mut Node) {
        node.kill();
        succeed(Command::new("umount").arg(self.own_mount()));
        self.mount();
    }

    /// Takes all the free space, until the result is dropped.
    pub fn fill(&self) -> File {
        let filler = tempfile::tempfile_in(self.own_mount()).unwrap();
        let mut length = 0;
        for step in [16 << 20, 4096] {
            while rustix::fs::fallocate(&filler, rustix::fs::FallocateFlags::empty(), length, step)
                .is_ok()
            {
                length += step;
            }
        }
        filler
    }

    fn image(&self) -> PathBuf {
        self.root.path().join("image")
    }

    fn mount_point(&self) -> PathBuf {
        self.root.path().join("mount")
    }

    fn mount(&self) {
        succeed(
            Command::new("mount").args(["-o", "loop"]).arg(self.image()).arg(self.mount_point()),
        );
    }

    fn is_mounted(&self) -> bool {
        let device = |path: &Path| fs::metadata(path).map(|metadata| metadata.dev()).ok();
        device(&self.mount_point()) != device(self.root.path())
    }

    /// Unmounted, the path would lead to the machine's own file system.
    fn own_mount(&self) -> PathBuf {
        assert!(self.is_mounted(), "{} is not a mount point", self.mount_point().display());
        self.mount_point()
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        succeed(Command::new("fsfreeze").arg("-u").arg(self.0.own_mount()));
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        if self.is_mounted() {
            succeed(Command::new("umount").arg("--lazy").arg(self.mount_point()));
        }
    }
}
