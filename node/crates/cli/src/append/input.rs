//! Reads inputs, one after another, into chunks of records.

use std::cell::RefCell;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use raftlog_client::Record;

use crate::append::chunks::{Chunks, Flushing};
use crate::append::formats::{Format, Piece, Pieces, TooLarge};
use crate::append::records::RecordSpec;

const BUFFER_BYTES: usize = 256 << 10;

pub struct Input {
    pub reader: Box<dyn Read + Send>,
    /// `None` for standard input.
    pub path: Option<PathBuf>,
    /// Messages name the input, since it is one of several.
    pub is_named: bool,
    /// Whether an unfinished last value may yet go on. It is shared, since for a followed file that is
    /// known only once the file has ended.
    pub is_growing: Arc<AtomicBool>,
    /// The input is a pipe in a named load, and its writer may die in the middle of a line.
    pub may_be_cut: bool,
    pub on_bad_value: OnBadValue,
}

/// What becomes of a line, a row or a value that makes no record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnBadValue {
    Stop,
    /// The value is left out with a warning. There is no warning until `quiet_records` records have
    /// passed, since those were sent before, and their warnings given then.
    Skip {
        quiet_records: u64,
    },
}

#[derive(Clone, Copy, Default)]
pub struct LeftOut {
    /// Blank lines and empty rows.
    pub blanks: u64,
    pub bad_values: u64,
}

/// Passes chunks to `deliver` for as long as it returns true. If a bad value stops the reading, the
/// records before that value are still delivered. `notify` gets warnings and notices. Blocks.
pub fn read_all(
    inputs: impl IntoIterator<Item = Result<Input>>,
    spec: &RecordSpec,
    deliver: &mut dyn FnMut(Vec<Record>) -> bool,
    notify: &dyn Fn(String),
) -> Result<LeftOut> {
    let chunks = RefCell::new(Chunks::new(deliver, spec.fills_batches));
    let mut left_out = LeftOut::default();
    let outcome = inputs.into_iter().try_for_each(|input| {
        let input = input?;
        let Some(path) = input.path.clone().filter(|_| input.is_named) else {
            return read(input, spec, &chunks, &mut left_out, notify);
        };
        let notify = |notice| notify(format!("{}: {notice}", path.display()));
        read(input, spec, &chunks, &mut left_out, &notify)
            .with_context(|| path.display().to_string())
    });
    let mut chunks = chunks.into_inner();
    match outcome {
        _ if !chunks.are_wanted => return Ok(LeftOut::default()),
        Ok(()) => chunks.flush(),
        Err(_) => chunks.flush_early(),
    }
    outcome.map(|()| left_out)
}

fn read(
    Input { reader, path, is_growing, may_be_cut, on_bad_value, .. }: Input,
    spec: &RecordSpec,
    chunks: &RefCell<Chunks<'_>>,
    left_out: &mut LeftOut,
    notify: &dyn Fn(String),
) -> Result<()> {
    let format = spec.syntax.format;
    let reader = BufReader::with_capacity(BUFFER_BYTES, Flushing { input: reader, chunks });
    let mut pieces = spec.syntax.cut(reader)?;
    let place = |pieces: &dyn Pieces| match format {
        Format::Whole => "the input".to_owned(),
        _ => format!("line {}", pieces.line()),
    };
    let located = |error: anyhow::Error, pieces: &dyn Pieces| match error.downcast::<TooLarge>() {
        Ok(too_large) => anyhow!("{} is {too_large}", place(pieces)),
        Err(error) => error.context(place(pieces)),
    };
    let quiet_records = match on_bad_value {
        OnBadValue::Stop => 0,
        OnBadValue::Skip { quiet_records } => quiet_records,
    };
    let mut records = 0;
    while let Some(piece) = pieces.next().map_err(|error| located(error, &*pieces))? {
        let should_report = records >= quiet_records;
        let value = match piece {
            Piece::Value(value) => Ok(value),
            Piece::Bad(error) => Err(error),
            Piece::Blank => {
                left_out.blanks += u64::from(should_report);
                continue;
            }
            Piece::Title if should_report => {
                notify(format!("skipped {}, which is above the header", place(&*pieces)));
                continue;
            }
            Piece::Title => continue,
            Piece::Unfinished(_) if is_growing.load(Ordering::Relaxed) => {
                if !spec.syntax.is_followed {
                    notify(format!(
                        "left {} for the next run: it is not finished",
                        place(&*pieces)
                    ));
                }
                break;
            }
            Piece::Unfinished(value) => {
                if may_be_cut && matches!(format, Format::Lines | Format::Exact | Format::Csv) {
                    notify(format!(
                        "warning: {} has no newline. If it was cut short, this load cannot be \
                         resumed: --growing leaves such a line out",
                        place(&*pieces)
                    ));
                }
                value
            }
        };
        let record = match value.and_then(|value| spec.record(value)) {
            Ok(record) => record,
            Err(error) if on_bad_value == OnBadValue::Stop => return Err(located(error, &*pieces)),
            Err(error) => {
                if should_report {
                    left_out.bad_values += 1;
                    notify(format!("warning: not sent: {:#}", located(error, &*pieces)));
                }
                continue;
            }
        };
        if records == 0
            && should_report
            && let Some(warning) = spec.format_warning(&record.value, path.as_deref())
        {
            notify(format!("warning: {warning}"));
        }
        records += 1;
        chunks.borrow_mut().push(record);
    }
    Ok(())
}

pub fn cannot_open(path: &Path) -> String {
    format!("cannot open {}", path.display())
}
