//! Changes how valid JSON is laid out, and nothing else.
//!
//! A parser would respell numbers and escapes, and drop repeated names. These functions keep every token.

/// Deeper levels are not indented further, so that the result stays in proportion to its source.
const MAX_INDENTED_DEPTH: usize = 20;

/// With no white space between its tokens.
pub fn compact(json: &str) -> String {
    characters(json).map(|(character, _)| character).collect()
}

/// With a line for each field and element.
pub fn indented(json: &str) -> String {
    let mut text = String::new();
    let mut depth = 0;
    let begin_line = |text: &mut String, depth: usize| {
        text.push('\n');
        text.extend(std::iter::repeat_n("  ", depth.min(MAX_INDENTED_DEPTH)));
    };
    let mut characters = characters(json).peekable();
    while let Some((character, is_in_string)) = characters.next() {
        if !is_in_string && matches!(character, '}' | ']') {
            depth -= 1;
            begin_line(&mut text, depth);
        }
        text.push(character);
        match character {
            _ if is_in_string => {}
            '{' | '[' => match characters.next_if(|(next, _)| matches!(next, '}' | ']')) {
                Some((closing, _)) => text.push(closing),
                None => {
                    depth += 1;
                    begin_line(&mut text, depth);
                }
            },
            ',' => begin_line(&mut text, depth),
            ':' => text.push(' '),
            _ => {}
        }
    }
    text
}

/// All but the white space between tokens, and for each whether it is inside a string.
fn characters(json: &str) -> impl Iterator<Item = (char, bool)> {
    let mut is_in_string = false;
    let mut is_escaped = false;
    json.chars().filter_map(move |character| {
        is_in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        (is_in_string || !character.is_ascii_whitespace()).then_some((character, is_in_string))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_layout_changes() {
        let tight = r#"{"a":[1.10,{}],"a":" \"[,: \\","\u00e9":[]}"#;
        let loose = "{\n  \"a\": [\n    1.10,\n    {}\n  ],\n  \"a\": \" \\\"[,: \\\\\",\n  \"\\u00e9\": []\n}";
        assert_eq!(indented(tight), loose);
        assert_eq!(compact(loose), tight);
    }
}
