//! The kinds of fault.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Fault {
    /// `kill -9`, at once or in the middle of a call to the disk
    Kill,
    /// The same, and any of the sectors and names that were not synced are lost
    PowerCut,
    /// SIGTERM
    Stop,
    /// SIGSTOP
    Pause,
    /// The wall clock is off by up to a day
    SkewedClock,
    /// One node's wall clock is off by a year
    JumpedClock,
    /// One node has settings that would delete or risk records
    OddSettings,

    /// All is lost between some nodes and the others
    Partition,
    /// All is lost in one direction
    OneWay,
    /// Between two nodes only
    CutLink,
    /// Some segments are lost, and sent again
    Loss,
    /// Connections are reset, and new ones refused
    Refusal,
    /// Connections are forgotten at one end
    Reset,
    /// By up to one and a half election timeouts
    Delay,
    /// From 0.05 to 2 Mbit/s
    ThinLink,
    /// A leader gets its followers' answers only after it was deposed
    LateAnswers,

    /// Each sync takes up to 1.5 s longer
    SlowDisk,
    /// No call to the disk returns
    FrozenDisk,
    /// Less than two segments are free
    FullDisk,
    /// Disks have a fixed size, and the clients fill them
    FilledDisks,
    /// One write, sync, rename or the like fails
    FailedCall,
    /// On the device, and mostly in the page cache too
    FlippedBit,
    /// It cannot be read
    BadSector,
    /// Under a node that runs, or one that is down
    DeletedFile,
    /// The node comes back on an empty disk
    Wipe,
    /// A disk that was replaced some time ago is put back
    Rollback,

    /// Each way to the bucket takes up to 12 s longer
    SlowBucket,
    /// Requests to the bucket fail, and have no effect
    BucketOutage,
    /// Requests to the bucket take effect, and fail all the same
    FalseFailures,
    /// Requests to the bucket take effect, and are never answered
    LostAnswers,
    /// Requests to the bucket fail, and take effect up to 15 s later
    LateRequests,
    /// No request reaches the bucket, and then all do
    HungBucket,

    /// A member is removed, and joins again on an empty disk
    Removal,
    /// The operator moves the lead
    Transfer,
    /// The cluster version is raised
    Upgrade,
    /// The limits of retention change
    Trim,
}

impl Fault {
    /// As `--only` takes it.
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).unwrap().get_name().to_owned()
    }

    /// Only a minority may suffer these until the cluster is whole again.
    pub fn costs_a_disk(self) -> bool {
        use Fault::*;
        matches!(self, FlippedBit | BadSector | DeletedFile | Wipe | Rollback | Removal)
    }

    pub fn is_of_the_bucket(self) -> bool {
        use Fault::*;
        matches!(
            self,
            SlowBucket | BucketOutage | FalseFailures | LostAnswers | LateRequests | HungBucket
        )
    }

    /// A machine with a damaged disk has its power cut, to show what the page cache was hiding.
    pub fn loses_unflushed_writes(self) -> bool {
        use Fault::*;
        matches!(self, PowerCut | FailedCall | FlippedBit | BadSector | DeletedFile)
    }
}
