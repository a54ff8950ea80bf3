use std::io::{self, BufReader, Read, Write};

use super::*;

/// Each value, with `?` before one that is unfinished, and then any error.
fn drain(input: impl BufRead, syntax: Syntax) -> Vec<String> {
    let mut pieces = match syntax.cut(input) {
        Ok(pieces) => pieces,
        Err(error) => return vec![format!("{error:#}")],
    };
    let text = |value: Vec<u8>| String::from_utf8_lossy(&value).into_owned();
    let mut found = Vec::new();
    loop {
        match pieces.next() {
            Ok(None) => return found,
            Ok(Some(Piece::Blank | Piece::Title)) => {}
            Ok(Some(Piece::Value(value))) => found.push(text(value)),
            Ok(Some(Piece::Unfinished(Ok(value)))) => found.push(format!("?{}", text(value))),
            Ok(Some(Piece::Unfinished(Err(error)))) => found.push(format!("?{error:#}")),
            Ok(Some(Piece::Bad(error))) | Err(error) => {
                return [found, vec![format!("line {}: {error:#}", pieces.line())]].concat();
            }
        }
    }
}

/// Also checks that the result is the same one byte at a time, as from the slowest pipe.
fn cut(input: impl AsRef<[u8]>, format: Format) -> Vec<String> {
    let syntax = Syntax { format, ..Syntax::default() };
    let at_once = drain(input.as_ref(), syntax);
    assert_eq!(drain(BufReader::with_capacity(1, input.as_ref()), syntax), at_once);
    at_once
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn as_people_save(text: &str) -> Vec<Vec<u8>> {
    let windows = text.replace('\n', "\r\n");
    let (front, back) = text.as_bytes().split_at(text.len() / 2);
    vec![
        text.into(),
        text.replace('\n', "\r").into(),
        text.replace('\n', "\r\r\n").into(),
        format!("\u{feff}{windows}").into(),
        format!("\n{text}\n \n").into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(text, u16::to_be_bytes),
        [gzip(front), gzip(back)].concat(),
        [zstd(front), zstd(back)].concat(),
        gzip(&utf16(&windows, u16::to_le_bytes)),
    ]
}

#[track_caller]
fn assert_ends_in(found: Vec<String>, good: usize, problem: &str) {
    assert!(found.len() == good + 1 && found[good].contains(problem), "{found:?}");
}

#[test]
fn lines_are_the_same_however_the_file_was_saved() {
    for saved in as_people_save("a é\n 😀 \n") {
        assert_eq!(cut(saved, Format::Lines), ["a é", " 😀 "]);
    }
}

#[test]
fn a_named_encoding_becomes_utf8() {
    let latin = Syntax { encoding: Some(encoding_rs::WINDOWS_1252), ..Syntax::default() };
    assert_eq!(drain(&b"caf\xe9\n"[..], latin), ["café"]);
}

#[test]
fn an_empty_input_has_no_line() {
    assert_eq!(cut("", Format::Lines), [""; 0]);
}

#[test]
fn a_lone_cr_ends_lines_only_if_it_ends_the_first() {
    assert_eq!(cut("a\nsaid \"x\ry\" ok\n", Format::Lines), ["a", "said \"x\ry\" ok"]);
    assert_eq!(cut("a\r\nx\ry\r\n", Format::Lines), ["a", "x\ry"]);
    assert_eq!(cut("a\rx\ry\nz\r\n", Format::Lines), ["a", "x", "y", "z"]);
}

#[test]
fn exact_changes_no_byte() {
    assert_eq!(cut("\u{feff}a\r\n\n \n", Format::Exact), ["\u{feff}a\r", "", " "]);
}

#[test]
fn whole_changes_no_byte() {
    assert_eq!(cut("a\r\n\n", Format::Whole), ["a\r\n\n"]);
    assert_eq!(cut("", Format::Whole), [""]);
}

#[test]
fn whole_unpacks_nothing() {
    assert_eq!(cut(gzip(b"a"), Format::Whole), [String::from_utf8_lossy(&gzip(b"a"))]);
}

#[test]
fn a_value_that_the_input_ends_in_is_told_from_a_whole_one() {
    assert_eq!(cut("a\nb", Format::Lines), ["a", "?b"]);
    assert_eq!(cut("1 23", Format::Json), ["1", "?23"]);
    assert_eq!(
        cut("a,b\n1,2\n3,4", Format::Csv),
        [r#"{"a":"1","b":"2"}"#, r#"?{"a":"3","b":"4"}"#]
    );
    for cut_short in ["[1, 2", "[1,", "[1 ", "{} {\"a\":"] {
        assert_ends_in(cut(cut_short, Format::Json), 1, "?the input ends inside");
    }
    assert_ends_in(cut("a,b\n1,2\n3,\"x\n5,6\n", Format::Csv), 1, "?a quote is never closed");
}

#[test]
fn a_damaged_encoding_is_named_with_its_line() {
    let broken = [utf16("a\nb", u16::to_le_bytes), vec![0x00, 0xd8, b'\n', 0]].concat();
    assert_ends_in(cut(broken, Format::Lines), 1, "line 2: cannot read it");
}

#[test]
fn damaged_packing_is_named() {
    for (packing, packed) in [("gzip", gzip(b"a\n")), ("zstd", zstd(b"a\n"))] {
        let found = cut([&packed[..], &packed[..7]].concat(), Format::Lines);
        assert_ends_in(found, 1, &format!("the {packing} data is cut short"));
    }
}

#[test]
fn an_endless_value_is_refused_at_the_limit() {
    for (format, start) in
        [(Format::Lines, "first\n"), (Format::Json, "1\n\""), (Format::Csv, "a,b\n1,2\n\"")]
    {
        let input = BufReader::new(start.as_bytes().chain(io::repeat(b'x')));
        assert_ends_in(drain(input, Syntax { format, ..Syntax::default() }), 1, "too large");
    }
}

#[test]
fn json_gives_each_element_or_value_with_its_tokens_as_written() {
    let values = ["{\n  \"a\": [1.10, \"é ]\"]\n}", "12345678901234567890", "null"];
    for text in [format!("[\n{}]\n", values.join(",")), values.join("\n") + "\n[]"] {
        for saved in as_people_save(&text) {
            assert_eq!(cut(saved, Format::Json), [r#"{"a":[1.10,"é ]"]}"#, values[1], "null"]);
        }
    }
}

#[test]
fn only_the_outermost_arrays_are_taken_apart() {
    assert_eq!(cut("[[1],2][3]{}{}", Format::Json), ["[1]", "2", "3", "{}", "{}"]);
}

#[test]
fn bad_json_is_refused_with_the_cause() {
    assert_ends_in(cut("[1,\n{\n\"a\": NaN}]", Format::Json), 1, "line 3: it is not JSON");
    assert_ends_in(cut("[1,]", Format::Json), 1, "trailing commas");
    assert_ends_in(cut("[1 2]", Format::Json), 1, "expected `,` or `]`");
    assert_ends_in(cut(b"[1, \"caf\xe9\"]", Format::Json), 1, "not UTF-8");
}

#[test]
fn csv_is_the_same_however_the_table_was_saved() {
    let expected = [r#"{"id":"1","note":"a; \"b\", é"}"#, r#"{"id":"02","note":""}"#];
    for table in [
        "id,note\n1,NOTE\n02,\n",
        "Sales\n\nid,note\n1,NOTE\n,\n02,\n",
        "Sales,,\nMarch,,\n,,\n id , note,\n1,NOTE,\n02,,\n",
        ",id,note\n,1,NOTE\n,02,\n",
        "sep=,\n\"id\",\"note\"\n\"1\",NOTE\n\"02\",\"\"\n",
    ] {
        for separator in [",", ";", "\t", "|"] {
            let text = table.replace(',', separator).replace("NOTE", r#""a; ""b"", é""#);
            for saved in as_people_save(&text) {
                assert_eq!(cut(saved, Format::Csv), expected, "{text:?}");
            }
        }
    }
}

#[test]
fn a_separator_inside_cells_or_a_title_does_not_mislead() {
    for (table, row) in [
        ("id,tags\n1,a;b;c\n", r#"{"id":"1","tags":"a;b;c"}"#),
        ("Sales, March\nid;price\n1;2,5\n", r#"{"id":"1","price":"2,5"}"#),
        ("id;note\r\n1;\"two\nlines\"\r\n", r#"{"id":"1","note":"two\nlines"}"#),
        ("note\nthis; that\n", r#"{"note":"this; that"}"#),
        (",price\n0,1.5\n", r#"{"":"0","price":"1.5"}"#),
        ("\"\",\"x\"\n\"1\",a\n", r#"{"":"1","x":"a"}"#),
        (",a,b\n0,x,y\n", r#"{"":"0","a":"x","b":"y"}"#),
    ] {
        assert_eq!(cut(table, Format::Csv), [row]);
    }
}

#[test]
fn a_table_that_is_ambiguous_or_ragged_is_refused_with_the_cause() {
    for (table, good, cause) in [
        (&b"a;b,c\n1;2,3\n"[..], 0, "say which with --delimiter"),
        (
            b"a,b\r\n1,\"2\r\n\"\r\n\r\n1,2,3\r\n",
            1,
            "line 5: it has 3 cells, and the header on line 1",
        ),
        (b"a,b\n1,2\nTotal\n", 1, "line 3: it has 1 cell"),
        (b"price\n1,5\n2,5\n3,5\n", 0, "Check the quotes and the --delimiter"),
        (b"BZh91AY&SY\n", 0, "packed with bzip2"),
        (b"a,a\n1,2\n", 0, "two columns \"a\""),
        (b"a,,b\n1,2,3\n", 0, "column 2 has no name"),
        (b"a,b\n1,caf\xe9\n", 0, "--encoding"),
        (b"PK\x03\x04\x14\0\n", 0, "save it as CSV"),
    ] {
        assert_ends_in(cut(table, Format::Csv), good, cause);
    }
}

/// The second cell of each of these rows, in a table with tabs. An error stays as it is.
fn titles(rows: &str) -> Vec<String> {
    let found = cut(format!("id\ttitle\n{rows}"), Format::Csv);
    let title = |row: String| match serde_json::from_str::<serde_json::Value>(&row) {
        Ok(object) => object["title"].as_str().unwrap().to_owned(),
        Err(_) => row,
    };
    Vec::from_iter(found.into_iter().map(title))
}

#[test]
fn quotes_between_tabs_are_kept_once_a_row_shows_that_they_are_text() {
    assert_eq!(
        titles("1\t\"Heroes\" is a song\n2\t\"unclosed\n3\t\"Low\"\n4\t12\"\n"),
        ["\"Heroes\" is a song", "\"unclosed", "\"Low\"", "12\""]
    );
    assert_eq!(titles("1\t12\"\n2\t\"Low\"\n"), ["12\"", "\"Low\""]);
}

#[test]
fn quotes_between_tabs_are_removed_once_a_row_shows_that_they_enclose_cells() {
    assert_eq!(titles("1\t\"12\"\"\"\n2\t\"Low\"\n"), ["12\"", "Low"]);
    assert_eq!(titles("1\t\"a\tb\"\n2\t\"Low\"\n"), ["a\tb", "Low"]);
    assert_eq!(titles("1\t\"two\r\nlines\"\n"), ["two\r\nlines"]);
}

#[test]
fn a_quote_between_tabs_that_could_be_either_is_refused() {
    for either in [
        "\"Low\"\n",
        "\"\"\n",
        "\"unclosed\n3\tplain\n4\t12\"\n",
        "\"unclosed\n",
        "\"Low\"\t\n",
        "\"unclosed\n\n3\t12\"\n",
    ] {
        assert_ends_in(
            titles(&format!("1\tplain\n2\t{either}")),
            1,
            "line 3: a cell begins with a quote",
        );
    }
}

#[test]
fn text_after_a_closing_quote_is_refused_once_quotes_enclose_cells() {
    assert_ends_in(
        titles("1\t\"12\"\"\"\n2\t\"Heroes\" is a song\n"),
        1,
        "after its closing quote",
    );
}

#[test]
fn the_flag_decides_what_quotes_between_tabs_mean() {
    for (quotes, row) in
        [(Quotes::Csv, r#"{"a":"1","b":"x"}"#), (Quotes::Text, r#"{"a":"1","b":"\"x\""}"#)]
    {
        let syntax = Syntax { format: Format::Csv, quotes: Some(quotes), ..Syntax::default() };
        assert_eq!(drain(&b"a\tb\n1\t\"x\"\n"[..], syntax), [row]);
    }
}

#[test]
fn a_misplaced_quote_between_commas_is_never_dropped() {
    let found = cut("id,title\n1,12\"\n2,\"Heroes\" is a song\n", Format::Csv);
    assert_eq!(found[0], r#"{"id":"1","title":"12\""}"#);
    assert_ends_in(found, 1, "line 3: a cell goes on after its closing quote");
}

#[test]
fn no_packed_file_is_taken_for_lines() {
    let deflated = {
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::best());
        (0..1000).for_each(|number| writeln!(encoder, "line {number}").unwrap());
        encoder.finish().unwrap()
    };
    let tar = [&b"app.log"[..], &[0; 250], b"ustar\x0000", &[0; 247], b"a line\n"].concat();
    let mut files = vec![
        (b"BZh9\x17rE8P\x90\0\0\0\0".to_vec(), "bzip2"),
        (b"\x04\x22\x4d\x18\x64\x40\xa7a line\n".to_vec(), "lz4"),
        (b"\x1f\x9d\x90a line\n".to_vec(), "compress"),
        (gzip(&gzip(b"a line\n")), "packed twice"),
        (gzip(&tar), "tar archive"),
        (deflated, "it is packed, or is not text"),
    ];
    files.extend((1..=9).map(|level| (format!("BZh{level}1AY&SY\n").into_bytes(), "bzip2")));
    for (file, cause) in files {
        assert_ends_in(drain(&file[..], Syntax::default()), 0, cause);
    }
}

#[test]
fn text_that_looks_a_little_like_a_packed_file_is_taken_for_lines() {
    assert_eq!(cut("BZh is a word\n\x1b[1mcaf\u{e9}\x1b[0m\n", Format::Lines).len(), 2);
    assert_eq!(cut(b"caf\xe9\n\x1b[1mcaf\xe9\x1b[0m\n", Format::Lines).len(), 2);
}

#[test]
fn zeros_before_the_first_line_are_no_part_of_it() {
    let holed = [&[0; 5000][..], b"one\n\0two\n"].concat();
    for file in [gzip(&holed), holed] {
        assert_eq!(cut(file, Format::Lines), ["one", "\0two"]);
    }
}

#[test]
fn exact_keeps_zeros_before_the_first_line() {
    assert_eq!(cut("\0\0one\n", Format::Exact), ["\0\0one"]);
}

#[test]
fn the_pieces_go_on_after_a_bad_piece() {
    let long = "x".repeat(MAX_ENCODED_BYTES + 2);
    for (format, text, bad_line, last) in [
        (Format::Lines, format!("first\n{long}\nlast\n"), 2, "last"),
        (Format::Json, "{}\n{\"a\": oops, \"b\": {}}\n{\"last\": 1}\n".into(), 2, r#"{"last":1}"#),
        (Format::Json, "{}\n{\"cut\": 1\n{\"last\": 1}\n".into(), 3, r#"{"last":1}"#),
        (Format::Csv, "a,b\n1,2\nragged\n3,4\n".into(), 3, r#"{"a":"3","b":"4"}"#),
        (Format::Csv, format!("a,b\n1,2\n{long}\n3,4\n"), 3, r#"{"a":"3","b":"4"}"#),
    ] {
        let input = BufReader::with_capacity(1 << 16, text.as_bytes());
        let mut pieces = Syntax { format, ..Syntax::default() }.cut(input).unwrap();
        assert!(matches!(pieces.next(), Ok(Some(Piece::Value(_)))));
        assert!(matches!(pieces.next(), Ok(Some(Piece::Bad(_)))));
        assert_eq!(pieces.line(), bad_line);
        assert!(matches!(pieces.next(), Ok(Some(Piece::Value(value))) if value == last.as_bytes()));
        assert!(matches!(pieces.next(), Ok(None)));
    }
}

#[test]
fn bars_and_a_single_column_are_as_uncertain_about_quotes_as_tabs() {
    for table in ["a|b\n1|\"Low\"\n", "title\n\"Low\"\n"] {
        assert_ends_in(cut(table, Format::Csv), 0, "a cell begins with a quote");
    }
}

#[test]
fn a_quoted_separator_shows_that_the_quotes_of_a_single_column_enclose_cells() {
    let column = cut("title\n\"\"\nplain\nmore\n\"Low, live\"\n\"Low\"\n", Format::Csv);
    assert_eq!(column[2..], [r#"{"title":"Low, live"}"#, r#"{"title":"Low"}"#]);
}
