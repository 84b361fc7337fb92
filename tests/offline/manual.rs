//! The commands, flags, variables and links that the docs name must exist.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::{Command, CommandFactory};
use regex::regex;

/// Flags of pve-sim and clusterctl, and variables of Cluster API, Kamaji and the IONOS provider.
const OF_OTHER_PROGRAMS: [&str; 10] = [
    "--guests",
    "--hosts",
    "--control-plane-machine-count",
    "--worker-machine-count",
    "CLUSTER_TOPOLOGY",
    "EXP_KUBEADM_BOOTSTRAP_FORMAT_IGNITION",
    "CACPPK_DYNAMIC_INFRASTRUCTURE_CLUSTER_PATCH",
    "CACPPK_INFRASTRUCTURE_CLUSTERS",
    "PROXMOX_SOURCENODE",
    "BOOT_VOLUME_DEVICE",
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files_in(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn pages() -> Vec<(PathBuf, String)> {
    let files = ["README.md", "CONTRIBUTING.md", "docs"].iter().flat_map(|name| files_in(&root().join(name)));
    let pages = files.filter(|file| file.extension().is_some_and(|extension| extension == "md"));
    pages.map(|page| (page.clone(), fs::read_to_string(page).unwrap())).collect()
}

/// Each span of code, and each line of a code block with its continuations.
fn code_in(page: &str) -> Vec<String> {
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => part.split('`').skip(1).step_by(2).map(|span| span.replace('\n', " ")).collect::<Vec<_>>(),
        _ => part.replace("\\\n", " ").lines().map(str::to_owned).collect(),
    };
    page.split("```").enumerate().flat_map(part).collect()
}

/// Fails with all that `complaints` finds in the pages' code.
fn assert_none_in_code(complaints: impl Fn(&str) -> Vec<String>) {
    let of_page = |(path, page): (PathBuf, String)| {
        let found: Vec<_> = code_in(&page).iter().flat_map(|code| complaints(code)).collect();
        found.into_iter().map(move |complaint| format!("{}: {complaint}", path.display()))
    };
    let all: Vec<_> = pages().into_iter().flat_map(of_page).collect();
    assert!(all.is_empty(), "{all:#?}");
}

/// The text of all that could define a variable or a flag.
fn sources() -> String {
    let places = ["Makefile", "benches", "hack", "src", "templates", "tests/e2e", "tests/faults"];
    places
        .iter()
        .flat_map(|place| files_in(&root().join(place)))
        .flat_map(fs::read_to_string)
        .chain([OF_OTHER_PROGRAMS.join(" ")])
        .collect()
}

fn has_flag(command: &Command, flag: &str) -> bool {
    command.get_arguments().any(|argument| match flag.strip_prefix("--") {
        Some(long) => {
            argument.get_long() == Some(long)
                || argument.get_all_aliases().unwrap_or_default().contains(&long)
        }
        None => argument.get_short().is_some_and(|short| flag == format!("-{short}")),
    })
}

fn capve() -> Command {
    let mut capve = capve::cli::Cli::command();
    capve.build();
    capve
}

#[test]
fn each_capve_command_exists_with_its_flags() {
    let capve = capve();
    assert_none_in_code(|code| {
        let calls = regex!(r"(?:^|\$ |\| |\(|&& )capve ([a-z]+)([^|#>)]*)").captures_iter(code);
        let check = |call: regex::Captures<'_>| {
            let Some(command) = capve.find_subcommand(&call[1]) else { return vec![call[0].to_owned()] };
            let flags = regex!(r"\s(--?[A-Za-z][a-z0-9-]*)").captures_iter(&call[2]);
            flags
                .filter(|flag| !has_flag(command, &flag[1]))
                .map(|flag| format!("capve {}{}", &call[1], &flag[0]))
                .collect()
        };
        calls.flat_map(check).collect()
    });
}

#[test]
fn each_flag_that_stands_alone_is_capves_or_is_used_by_the_project() {
    let (capve, sources) = (capve(), sources());
    assert_none_in_code(|code| {
        let flag = regex!("^--[a-z][a-z0-9-]*").find(code).map(|flag| flag.as_str());
        let is_known =
            |flag: &&str| capve.get_subcommands().any(|it| has_flag(it, flag)) || sources.contains(flag);
        flag.filter(|flag| !is_known(flag)).map(str::to_owned).into_iter().collect()
    });
}

#[test]
fn each_make_target_exists() {
    let makefile = fs::read_to_string(root().join("Makefile")).unwrap();
    assert_none_in_code(|code| {
        let calls = regex!(r"(?:^|&& )make ([a-z-]+)").captures_iter(code);
        calls
            .filter(|call| !makefile.contains(&format!("\n{}:", &call[1])))
            .map(|call| call[0].to_owned())
            .collect()
    });
}

#[test]
fn each_variable_is_read_somewhere() {
    let sources = sources();
    assert_none_in_code(|code| {
        let names = regex!(r"\b[A-Z][A-Z0-9]*(_[A-Z0-9]+)+\b").find_iter(code).map(|name| name.as_str());
        names.filter(|name| !sources.contains(name)).map(str::to_owned).collect()
    });
}

/// As GitHub makes it from a heading.
fn anchor(heading: &str) -> String {
    regex!(r"[^\w -]")
        .replace_all(heading.trim_start_matches('#').trim(), "")
        .to_lowercase()
        .replace(' ', "-")
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    for (path, page) in pages() {
        for link in regex!(r"\]\(([^):#]*)(?:#([^)]+))?\)").captures_iter(&page) {
            let target = if link[1].is_empty() { path.clone() } else { path.with_file_name(&link[1]) };
            let has_heading = |name: regex::Match<'_>| {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == name.as_str())
            };
            assert!(
                target.exists() && link.get(2).is_none_or(has_heading),
                "{}: {}",
                path.display(),
                &link[0]
            );
        }
    }
}
