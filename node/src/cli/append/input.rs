//! Reads inputs, one after another, into chunks of records.

use std::cell::RefCell;
use std::io::{BufReader, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use raftlog_client::Record;

use super::chunks::{Chunks, Flushing};
use super::formats::{Format, Piece, Pieces, TooLarge};
use super::records::Recipe;

const BUFFER_BYTES: usize = 256 << 10;

pub struct Input {
    pub reader: Box<dyn Read + Send>,
    /// `None` for standard input.
    pub path: Option<PathBuf>,
    /// Messages name it, since it is one of several.
    pub is_named: bool,
    /// Whether a value that it ends in may yet go on. A followed file learns that only at its end.
    pub is_growing: Arc<AtomicBool>,
    /// It is a pipe in a named load, and its writer may die in the middle of a line.
    pub may_be_cut: bool,
}

/// Hands over all records before any bad one, for as long as `deliver` returns true. `notify` gets
/// warnings, and what was left out. Blocks, and returns the number of blank lines.
pub fn read_all(
    inputs: impl IntoIterator<Item = Result<Input>>,
    recipe: &Recipe,
    deliver: &mut dyn FnMut(Vec<Record>) -> bool,
    notify: &dyn Fn(String),
) -> Result<u64> {
    let chunks = RefCell::new(Chunks::new(deliver, recipe.fills_batches));
    let blanks = inputs.into_iter().map(|input| {
        let input = input?;
        let Some(path) = input.path.clone().filter(|_| input.is_named) else {
            return read(input, recipe, &chunks, notify);
        };
        let notify = |notice| notify(format!("{}: {notice}", path.display()));
        read(input, recipe, &chunks, &notify).with_context(|| path.display().to_string())
    });
    let outcome = blanks.sum();
    let mut chunks = chunks.into_inner();
    match outcome {
        _ if !chunks.are_wanted => return Ok(0),
        Ok(_) => chunks.flush(),
        Err(_) => chunks.flush_early(),
    }
    outcome
}

fn read(
    Input { reader, path, is_growing, may_be_cut, .. }: Input,
    recipe: &Recipe,
    chunks: &RefCell<Chunks<'_>>,
    notify: &dyn Fn(String),
) -> Result<u64> {
    let format = recipe.syntax.format;
    let reader = BufReader::with_capacity(BUFFER_BYTES, Flushing { input: reader, chunks });
    let mut pieces = recipe.syntax.cut(reader)?;
    let place = |pieces: &dyn Pieces| match format {
        Format::Whole => "the input".to_owned(),
        _ => format!("line {}", pieces.line()),
    };
    let mut blanks = 0;
    let mut is_first = true;
    let located = |error: anyhow::Error, pieces: &dyn Pieces| match error.downcast::<TooLarge>() {
        Ok(too_large) => anyhow!("{} is {too_large}", place(pieces)),
        Err(error) => error.context(place(pieces)),
    };
    while let Some(piece) = pieces.next().map_err(|error| located(error, &*pieces))? {
        let value = match piece {
            Piece::Value(value) => Ok(value),
            Piece::Blank => {
                blanks += 1;
                continue;
            }
            Piece::Title => {
                notify(format!("skipped {}, which is above the header", place(&*pieces)));
                continue;
            }
            Piece::Unfinished(_) if is_growing.load(Ordering::Relaxed) => {
                notify(format!("left {} for the next run: it is not finished", place(&*pieces)));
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
        let record = value.and_then(|it| recipe.record(it)).with_context(|| place(&*pieces))?;
        if std::mem::take(&mut is_first)
            && let Some(doubt) = recipe.doubt(&record.value, path.as_deref())
        {
            notify(format!("warning: {doubt}"));
        }
        chunks.borrow_mut().push(record);
    }
    Ok(blanks)
}
