//! How commands print, and with which status they end. Nothing here panics on a closed pipe, as
//! `println!` would.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use raftlog_runtime::config::UsageError;

/// Prints a line for people on standard error. If standard error is closed, there is nobody to tell.
macro_rules! say {
    ($($format:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stderr(), $($format)*).ok();
    }};
}
pub(crate) use say;

pub fn print(text: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// How many of a table's first columns hold text. Those are set left, and the others right.
pub struct TextColumns(pub usize);

/// A table with no borders.
pub fn table<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    TextColumns(text_columns): TextColumns,
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.map(str::to_uppercase)).add_rows(rows);
    for (number, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if number >= text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// A bar on standard error, which is drawn only on a terminal.
pub fn byte_progress(length: Option<u64>) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes}, {bytes_per_sec}")?;
    let bar = ProgressBar::with_draw_target(length, ProgressDrawTarget::stderr());
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

/// 2 for wrong usage, and 1 for any other failure.
pub fn exit_status(error: &anyhow::Error) -> u8 {
    if error.is::<UsageError>() { 2 } else { 1 }
}
