//! The top-level modules of the node, and those of the guest's agent, depend on one another one way only.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// The modules that each module names.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn first_word(text: &str) -> String {
    text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
}

/// What follows the crate's root in each path, in the text of a module that is `depth` below that root.
fn named_in(source: &str, depth: usize) -> BTreeSet<String> {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: String = source.lines().map(|line| line.split("//").next().unwrap().to_owned() + " ").collect();
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let mut named = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        named.insert(first_word(path));
        let mut nesting = 0;
        for (at, c) in path.char_indices() {
            nesting += i32::from(c == '{') - i32::from(c == '}');
            match (nesting, c) {
                (..=0, _) => break,
                (1, '{' | ',') => drop(named.insert(first_word(&path[at + 1..]))),
                _ => {}
            }
        }
    }
    named
}

/// Tests and the simulation may use anything.
fn named_below(path: &Path, depth: usize) -> BTreeSet<String> {
    match path.file_stem().unwrap().to_str().unwrap() {
        "tests" | "simulation" | "rig" => BTreeSet::new(),
        _ if path.is_dir() => {
            fs::read_dir(path).unwrap().flat_map(|it| named_below(&it.unwrap().path(), depth + 1)).collect()
        }
        _ if path.extension().is_none_or(|it| it != "rs") => BTreeSet::new(),
        name => named_in(&fs::read_to_string(path).unwrap(), depth - usize::from(name == "mod")),
    }
}

/// The edges that lie on a cycle, or between two.
fn cycles(mut graph: Graph) -> Graph {
    loop {
        let before = graph.clone();
        for (module, named) in &mut graph {
            named.retain(|it| it != module && before.contains_key(it));
        }
        graph.retain(|module, named| !named.is_empty() && before.values().any(|it| it.contains(module)));
        if graph == before {
            return graph;
        }
    }
}

fn assert_acyclic(source: &str) {
    let mut graph = Graph::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(source)).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        graph.entry(module).or_default().extend(named_below(&path, 1));
    }
    assert!(graph.values().flatten().any(|it| graph.contains_key(it)), "no imports were found");
    assert_eq!(cycles(graph), Graph::new(), "these modules depend on one another");
}

#[test]
fn modules_of_the_node_form_no_cycle() {
    assert_acyclic("src");
}

#[test]
fn modules_of_the_guest_form_no_cycle() {
    assert_acyclic("../guest/src");
}

#[test]
fn cycle_is_found_however_its_imports_are_spelled() {
    let modules = [
        ("a", named_in("use crate::{\n    leaf::{self, top},\n    b::Thing,\n}; // crate::top", 1)),
        ("b", named_in("use super::top; fn f() { super::super::c::g() }", 2)),
        ("c", named_in("use super::a;", 1)),
        ("leaf", named_in("#[cfg(test)]\nmod tests { use crate::a; }", 1)),
        ("top", named_in("use crate::a;", 1)),
    ];
    let found = cycles(modules.map(|(name, named)| (name.into(), named)).into());
    assert_eq!(Vec::from_iter(found.keys()), ["a", "b", "c"]);
}
