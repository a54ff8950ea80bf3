//! Fails if a library's public items differ from a release's in a way that can break a program.
//!
//! Its arguments are rustdoc's JSON of the release and of this tree. `.ci/released` makes both.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use public_api::tokens::Token;
use public_api::{Builder, PublicItem};

/// For each item that is also exported under another name, that name and its own.
fn aliases(json: &serde_json::Value) -> BTreeMap<&str, &str> {
    let exports = json["index"].as_object().unwrap().values().map(|item| &item["inner"]["use"]);
    exports
        .filter_map(|it| Some((it["name"].as_str()?, it["source"].as_str()?.rsplit("::").next()?)))
        .filter(|(alias, name)| alias != name)
        .collect()
}

/// An item's signature without aliases, and without the names of parameters, which are no part of the API.
fn signature(item: &PublicItem, aliases: &BTreeMap<&str, &str>) -> String {
    let tokens = Vec::from_iter(item.tokens());
    let is_parameter = |at: usize| {
        matches!(tokens[at], Token::Identifier(_))
            && matches!(tokens.get(at + 1), Some(Token::Symbol(it)) if it == ":")
            && tokens[..at].iter().any(|it| matches!(it, Token::Function(_)))
    };
    let word = |at: usize| aliases.get(tokens[at].text()).copied().unwrap_or(tokens[at].text());
    (0..tokens.len()).map(|at| if is_parameter(at) { "_" } else { word(at) }).collect()
}

/// The paths of the types that a program can build or match by naming all their parts, and of the
/// traits that it can implement.
fn closed_types(json: &serde_json::Value) -> BTreeSet<String> {
    let is_closed = |item: &&serde_json::Value| {
        let inner = &item["inner"];
        let has_only_public_fields =
            inner["struct"]["kind"]["plain"]["has_stripped_fields"] == false;
        let can_grow = item["attrs"].as_array().unwrap().iter().any(|it| it == "non_exhaustive");
        !can_grow
            && (has_only_public_fields || inner["enum"].is_object() || inner["trait"].is_object())
    };
    let path = |item: &serde_json::Value| json["paths"][item["id"].to_string()]["path"].to_string();
    json["index"].as_object().unwrap().values().filter(is_closed).map(path).collect()
}

/// For each closed type, its fields, its variants, or the functions that have no default.
fn parts(json: &serde_json::Value, closed: &BTreeSet<String>) -> BTreeSet<String> {
    let mut parts = BTreeSet::new();
    for item in json["index"].as_object().unwrap().values() {
        let (path, inner) =
            (json["paths"][item["id"].to_string()]["path"].to_string(), &item["inner"]);
        if !closed.contains(&path) {
            continue;
        } else if inner["struct"]["kind"]["plain"]["has_stripped_fields"] == true {
            parts.insert(format!("a private field of {path}"));
        }
        let lists = [
            &inner["struct"]["kind"]["plain"]["fields"],
            &inner["enum"]["variants"],
            &inner["trait"]["items"],
        ];
        for id in lists.into_iter().filter_map(|it| it.as_array()).flatten() {
            let part = &json["index"][id.to_string()];
            if part["inner"]["function"]["has_body"] != true {
                parts.insert(format!("{} of {path}", part["name"]));
            }
        }
    }
    parts
}

fn main() -> ExitCode {
    let files: [String; 2] =
        Vec::from_iter(std::env::args().skip(1)).try_into().expect("give two files");
    let json =
        files.each_ref().map(|file| serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap());
    let aliases = aliases(&json[1]);
    let [released, now] = files.each_ref().map(|file| {
        let api = Builder::from_rustdoc_json(file).omit_blanket_impls(true).build().unwrap();
        // No program can name that trait on stable Rust.
        let signatures = api.items().map(|item| signature(item, &aliases));
        BTreeSet::from_iter(signatures.filter(|it| !it.contains("core::marker::Freeze")))
    });
    let closed = closed_types(&json[0]);
    let [released_parts, parts_now] = json.each_ref().map(|json| parts(json, &closed));

    let gone = released.difference(&now).map(|item| format!("gone or changed: {item}"));
    let breaks = Vec::from_iter(
        gone.chain(parts_now.difference(&released_parts).map(|part| format!("new: {part}"))),
    );
    breaks.iter().for_each(|it| println!("{it}"));
    println!("{}: {} released items, {} breaks", files[1], released.len(), breaks.len());
    ExitCode::from(u8::from(!breaks.is_empty() || released.is_empty()))
}
