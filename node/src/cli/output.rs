//! How commands print. Nothing here panics on a closed pipe, as `println!` would.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};

/// Prints a line for people on standard error. If that is closed, there is nobody to tell.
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

/// A table with no borders. The first `text_columns` are set left, and the others right.
pub fn table<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    text_columns: usize,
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
