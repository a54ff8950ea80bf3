//! No module imports a sibling that imports it back, directly or by way of other siblings.
//!
//! A module counts with all its descendants, and a name that a parent re-exports counts as an
//! import of the child that defines it. A child may use what its parent itself defines: that is how
//! one type gets methods from several files.

use std::collections::{BTreeMap, BTreeSet};

use crate::sources::{Source, rust_files_in, sources_in};

/// The crate's folder, and then the names of the modules.
type ModulePath = Vec<String>;

fn module_of(source: &Source) -> ModulePath {
    let (folder, file) = source.path.rsplit_once("/src/").unwrap();
    let names = file.trim_end_matches(".rs").split('/');
    let names = names.filter(|name| !["mod", "lib"].contains(name));
    [folder].into_iter().chain(names).map(str::to_owned).collect()
}

/// Every path of several segments in the code. `a::{b, c::d}` gives `a::b` and `a::c::d`.
fn paths_in(code: &str) -> Vec<Vec<&str>> {
    let is_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut paths = Vec::new();
    // For each brace that is open, the path before it. It is empty for a block.
    let mut prefixes = vec![Vec::new()];
    let mut rest = code;
    while let Some(start) = rest.find(|letter| is_name(letter) || letter == '{' || letter == '}') {
        rest = &rest[start..];
        let length = rest.find(|letter| !is_name(letter) && letter != ':').unwrap_or(rest.len());
        let (word, after) = rest.split_at(length.max(1));
        let mut path = prefixes.last().cloned().unwrap_or_default();
        path.extend(word.split("::").filter(|name| !name.is_empty()));
        rest = after;
        if word == "{" {
            prefixes.push(Vec::new());
        } else if word == "}" {
            prefixes.pop();
        } else if word.ends_with("::") && after.starts_with('{') {
            prefixes.push(path);
            rest = &after[1..];
        } else if path.len() > 1 {
            paths.push(path);
        }
    }
    paths
}

/// The paths that each module's code has.
struct Modules<'a>(BTreeMap<ModulePath, Vec<Vec<&'a str>>>);

impl Modules<'_> {
    /// The module that defines what `path` names in the module `from`. `None` if another crate
    /// does.
    fn resolve(&self, from: &ModulePath, path: &[&str]) -> Option<ModulePath> {
        let mut module = from.clone();
        for (place, &name) in path.iter().enumerate() {
            let child = [&module[..], &[name.to_owned()]].concat();
            match name {
                "crate" => module.truncate(1),
                "super" => _ = module.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => module = child,
                _ if place == 0 => return None,
                _ => return Some(self.follow_re_export(&module, name).unwrap_or(module)),
            }
        }
        Some(module)
    }

    fn follow_re_export(&self, module: &ModulePath, name: &str) -> Option<ModulePath> {
        let imports = self.0.get(module)?.iter().filter(|path| path.last() == Some(&name));
        let mut of_children = imports.filter_map(|path| {
            let is_relative = !["crate", "super", "self"].contains(&path[0]);
            is_relative.then(|| self.resolve(module, path))?
        });
        of_children.next()
    }

    /// Which siblings each module imports.
    fn sibling_imports(&self) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
        let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
        for (from, paths) in &self.0 {
            for to in paths.iter().filter_map(|path| self.resolve(from, path)) {
                let shared = from.iter().zip(&to).take_while(|(own, other)| own == other).count();
                if shared < from.len().min(to.len()) {
                    let siblings = imports.entry(from[..=shared].to_vec()).or_default();
                    siblings.insert(to[..=shared].to_vec());
                }
            }
        }
        imports
    }
}

/// Each import that is part of a cycle, as `importer -> imported`.
fn cyclic_imports(sources: &[Source]) -> Vec<String> {
    let modules = sources.iter().map(|source| (module_of(source), paths_in(&source.code)));
    let imports = Modules(modules.collect()).sibling_imports();
    let leads_to = |start: &ModulePath, goal: &ModulePath| {
        let mut reached = BTreeSet::new();
        let mut unvisited = vec![start];
        while let Some(module) = unvisited.pop() {
            if reached.insert(module) {
                unvisited.extend(imports.get(module).into_iter().flatten());
            }
        }
        reached.contains(goal)
    };
    let mut cyclic = Vec::new();
    for (from, siblings) in &imports {
        for to in siblings.iter().filter(|to| leads_to(to, from)) {
            cyclic.push(format!("{} -> {}", from.join("::"), to[to.len() - 1]));
        }
    }
    cyclic
}

#[test]
fn no_modules_import_each_other() {
    let folders = ["node", "client", "proto", "raftlog"];
    let cyclic = cyclic_imports(&Vec::from_iter(folders.into_iter().flat_map(sources_in)));
    assert!(cyclic.is_empty(), "\n{}", cyclic.join("\n"));
}

#[test]
fn no_modules_of_the_test_harness_import_each_other() {
    let mut sources = sources_in("cluster-tests");
    // Each of these folders is checked as if it lay where its modules usually would.
    for (folder, usual_place) in [
        ("cluster-tests/chaos", "cluster-tests/src/chaos"),
        ("cluster-tests/simulation", "simulate/src"),
        ("cluster-tests/benches/compare", "compare/src"),
    ] {
        for Source { path, code } in rust_files_in(folder) {
            sources.push(Source { path: path.replace(folder, usual_place), code });
        }
    }
    let cyclic = cyclic_imports(&sources);
    assert!(cyclic.is_empty(), "\n{}", cyclic.join("\n"));
}

/// The cycles in a crate whose module `upper` imports `lower`, if a child of `lower` has this code.
fn cycles_with(import: &str) -> Vec<String> {
    cyclic_imports(&[
        Source::new("c/src/lib.rs", "pub use upper::{Other, Upper};"),
        Source::new("c/src/upper.rs", "use crate::lower::Lower;"),
        Source::new("c/src/lower/mod.rs", ""),
        Source::new("c/src/lower/inner.rs", import),
    ])
}

#[test]
fn a_cycle_is_caught_however_its_imports_are_spelled() {
    for import in [
        "use crate::upper::Upper;",
        "use crate::{Root, upper::{self, Upper}};",
        "use crate::Upper;",
        "fn f() { super::super::upper::call(); }",
    ] {
        assert_eq!(cycles_with(import), ["c::lower -> upper", "c::upper -> lower"], "{import}");
    }
}

#[test]
fn neither_a_parents_item_nor_a_comment_makes_a_cycle() {
    assert_eq!(cycles_with("use crate::Root; // crate::Upper"), [""; 0]);
}
