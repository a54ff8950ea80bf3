//! What a shipper cannot be sure of, or has had to leave out. It prints each doubt as a warning.

use std::path::{Path, PathBuf};

/// A path is that of a rotated file, as it was named at the time.
#[derive(Clone, PartialEq, Eq)]
pub enum Doubt {
    /// The text names the file and the cause.
    Unreadable(String),
    /// The text names what keeps the shipper from going on.
    Waiting(String),
    NeverShipped {
        newest: PathBuf,
    },
    LastFileNotFound,
    LastFileGone,
    LastFileReplaced,
    LastFileUncertain(PathBuf),
    LastFileOddlyNamed(PathBuf),
    CopiedAndEmptied,
    EmptiedWithNoCopy,
    CopiedAndSame(PathBuf),
    ShorterCopy(PathBuf),
    MissingNumber(u32),
    Backdated(PathBuf),
    OtherLog(PathBuf),
}

impl Doubt {
    pub fn describe(&self, log: &Path) -> String {
        let log = log.display();
        match self {
            Self::Unreadable(problem) => format!("{problem}. Its lines have not been sent"),
            Self::Waiting(problem) => format!("{problem}. Trying again"),
            Self::NeverShipped { newest } => format!(
                "beginning with {log}, since none of it has been shipped yet. {} and older files are \
                 not sent",
                newest.display()
            ),
            Self::LastFileNotFound => format!(
                "no file beside {log} has the records that were shipped last. If more lines came \
                 after those, they are missing"
            ),
            Self::LastFileGone => format!(
                "{log} was deleted or moved away, and has been sent to its end. If a program still \
                 writes to it, or if another file had its name and is gone too, those lines are missing"
            ),
            Self::LastFileReplaced => format!(
                "{log} is not the file that was being shipped, but begins with all that was sent of \
                 that. If it has replaced that file, the rest of that file is missing"
            ),
            Self::LastFileUncertain(file) => format!(
                "{} is taken for the file that was being shipped, but other files begin alike. If an \
                 older one has been deleted, its lines are missing",
                file.display()
            ),
            Self::LastFileOddlyNamed(file) => format!(
                "{log} was renamed to {}, which has no number or date. If later files were renamed \
                 so too, their lines are missing",
                file.display()
            ),
            Self::CopiedAndEmptied => format!(
                "{log} was copied and then emptied. Lines that were written between the two, if any, \
                 are in neither file"
            ),
            Self::EmptiedWithNoCopy => format!(
                "{log} was emptied or rewritten, and no copy of it is beside it. If lines came after \
                 those that were shipped last, they are missing"
            ),
            Self::CopiedAndSame(file) => format!(
                "{log} begins with all that its copy {} has. If it was emptied and then got the same \
                 lines again, those are missing",
                file.display()
            ),
            Self::ShorterCopy(file) => format!(
                "{} begins as a file that was sent before, and is shorter. It is taken for a copy of \
                 that file, and is not sent",
                file.display()
            ),
            Self::MissingNumber(number) => format!(
                "the rotated files of {log} lack number {number}. If it had lines that were not \
                 shipped, they are missing"
            ),
            Self::Backdated(file) => format!(
                "{} has been given an old time, and is taken to have been sent",
                file.display()
            ),
            Self::OtherLog(file) => format!(
                "{} was there before {log} was rotated, so it is taken for another log, and is not sent",
                file.display()
            ),
        }
    }
}
