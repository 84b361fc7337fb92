//! Finds the first error among the commands' output that explains the later ones.
//!
//! The commands are one script that goes on after an error, so its last words are usually a consequence: a name does
//! not resolve, so a key is not fetched, so a package is not found, so kubeadm is missing. The search walks that
//! chain backwards, and stops at the nearest error that needs no other to explain it.

use super::finding::Finding;
use super::{hints, log};
use crate::api::report::Cause;

/// How many errors back the search goes, and how many lines after each it reads. A log may be nothing but errors.
const MAX_ERRORS: usize = 100;
const MAX_SCAN: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    // These explain themselves.
    Dns,
    Download,
    ImagePull,
    Lock,
    FileSystem,
    Dependency,
    // Each of these may follow from a kind above it.
    Key,
    Version,
    Package,
    /// A package manager's last word, which only says that something above it failed.
    Summary,
    Missing,
}

impl Kind {
    /// The order matters: `Failed to fetch ... Temporary failure resolving` is about DNS.
    fn of(line: &str) -> Option<Self> {
        let patterns = [
            (Self::Dns, hints::unresolved_name()),
            (
                Self::ImagePull,
                regex!(
                    r"(?i-u)failed to (pull|resolve) (and unpack )?(image|reference)|pull access denied|manifest unknown|initializing source docker:"
                ),
            ),
            (
                Self::Lock,
                regex!(
                    r"(?x) ^E:\ (Could\ not\ get\ lock|Unable\ to\ (acquire|lock)) | ^dpkg:\ error:\ dpkg\ .*lock
                    | Failed\ to\ obtain\ the\ transaction\ lock | can't\ create\ transaction\ lock
                    | System\ management\ is\ locked"
                ),
            ),
            (
                Self::Version,
                regex!(r"^E: Version '.*' for '.*' was not found|^No match for argument: [^ ]+-[0-9]"),
            ),
            (Self::Package, regex!(r"Depends: .* but it is not installable")),
            (
                Self::Dependency,
                regex!(
                    r"(?x) ^\ [^\ ]*\ +:?\ *(Pre)?(Depends|Conflicts|Breaks):\  | ^\ +-\ (nothing\ provides|package\ .*\ conflicts\ with)
                    | ^\ ?Problem(\ [0-9]+)?:\ (package\ .*\ (conflicts|requires) | ([0-9]+:\ )?nothing\ provides)"
                ),
            ),
            (
                Self::Key,
                regex!(
                    r"(?x) NO_PUBKEY | EXPKEYSIG | BADSIG | Missing\ key\ [0-9A-F]{16} | Signing\ key\ .*\ is\ not\ bound
                    | ^E:\ The\ repository\ .*\ is\ not\ signed | GPG\ check\ FAILED | GPG\ signature\ verification\ error
                    | ^Public\ key\ for\ .*\ is\ not\ installed | GPG\ key\ retrieval\ failed | ^OpenPGP\ check\ .*\ has\ failed
                    | ^Signature\ verification\ failed | ^gpg:\ (no\ valid\ OpenPGP|cannot\ open|can't|dearmoring\ failed|keyserver\ .*failed)"
                ),
            ),
            (
                Self::Missing,
                regex!(
                    r"(?x) :\ (command\ )?not\ found$ | No\ such\ file\ or\ directory | Directory\ nonexistent | ^modprobe:\ FATAL
                    | [Uu]nit\ (file\ )?[^\ ]+\ (not\ found|does\ not\ exist|could\ not\ be\ found)
                    | ^curl:\ \(23\) | ^(tar|gzip|xz|unzip):\ .*(not\ in\ gzip|[Uu]nexpected|Child\ returned|not\ recoverable|not\ look\ like)"
                ),
            ),
            (
                Self::Download,
                regex!(
                    r"(?x) ^curl:\ \([0-9]+\) | Curl\ error\ \([0-9]+\) | Status\ code:\ [45][0-9]{2}\ for\  | \ ERROR\ [45][0-9]{2}:
                    | ^ERROR(\ [45][0-9]{2}:|:\ The\ certificate\ of|:\ cannot\ verify) | ^wget:\ | ^Connecting\ to\ .*\ failed: | ^[EW]:\ Failed\ to\ fetch\x20
                    | \[Errno\ (14\]|12\]\ Timeout) | Release\ file\ for\ .*\ is\ (not\ valid\ yet|expired)"
                ),
            ),
            (
                Self::FileSystem,
                regex!(
                    r"(?x) ^(mkdir|install|cp|mv|ln|touch|tee):\ .*:\ (Read-only\ file\ system|Permission\ denied|Not\ a\ directory|Operation\ not\ permitted)
                    | :\ cannot\ create\ .*:\ (Read-only\ file\ system|Permission\ denied)"
                ),
            ),
            (
                Self::Package,
                regex!(
                    r"(?x) ^E:\ (Unable\ to\ locate\ package|Package\ .*\ has\ no\ installation|Malformed|Type\ '|dpkg\ was\ interrupted)
                    | ^E:\ The\ repository | ^No\ match\ for\ argument | ^All\ matches\ were\ filtered\ out | ^No\ package\ .*\ available
                    | ^dpkg:\ error\ processing | ^No\ provider\ of\ ' | ^Unknown\ argument\ .*\ for\ command | \[Y/n\]\ Abort\."
                ),
            ),
            (
                Self::Summary,
                regex!(
                    r"^E: |^Error: (Unable to find a match|Failed to download|Error downloading|Transaction|Nothing to do)|^\(try to add '--"
                ),
            ),
        ];
        let is_aside = regex!(r"^\++ |^[WI][0-9]{4} |\[WARNING |^sudo: unable to resolve").is_match(line);
        patterns.into_iter().find(|(_, pattern)| !is_aside && pattern.is_match(line)).map(|(kind, _)| kind)
    }

    fn may_follow_from(self, earlier: Self) -> bool {
        match (self, earlier) {
            _ if self == earlier => true,
            (_, Self::ImagePull) => false,
            // Without gpg or its folder there is no key, but a stray "not found" breaks no package.
            (Self::Key, Self::Missing) | (Self::Missing, _) => true,
            (Self::Key, _) => matches!(earlier, Self::Dns | Self::Download | Self::FileSystem),
            (Self::Version, _) => matches!(earlier, Self::Dns | Self::Download | Self::Key),
            (Self::Package | Self::Summary, _) => earlier != Self::Missing,
            _ => false,
        }
    }

    fn cause(self) -> Cause {
        match self {
            Self::Dns => Cause::NameNotResolved,
            Self::Download | Self::ImagePull => Cause::DownloadFailed,
            Self::FileSystem | Self::Missing => Cause::CommandFailed,
            _ => Cause::PackageInstallFailed,
        }
    }

    fn hint(self, line: &str) -> Option<&'static str> {
        hints::for_words(line).or(match self {
            Self::ImagePull => hints::for_cause(Cause::KubeadmImagePullFailed),
            Self::Lock => Some(hints::PACKAGE_LOCK),
            Self::Version => Some(hints::PACKAGE_VERSION),
            Self::Dependency => Some(hints::PACKAGE_DEPENDENCY),
            Self::Key => Some(hints::PACKAGE_KEY),
            Self::FileSystem => Some(hints::FILE_SYSTEM),
            _ => None,
        })
    }
}

/// What explains the last complaint in `lines`, if that is an error of a known kind.
pub(super) fn first_error(lines: &[String]) -> Option<Finding> {
    let is_error =
        |line: &String| Kind::of(line).is_some() || log::is_complaint(line) && !is_closing_note(line);
    let last = lines.iter().rposition(is_error)?;
    explain(lines, last)
}

/// What explains that a program or file is missing at the end of `lines`. A failed install is the likeliest reason,
/// whatever else went wrong after it.
pub(super) fn why_missing(lines: &[String]) -> Option<Finding> {
    failed_install(lines).or_else(|| {
        let explains = |line: &String| {
            Kind::of(line).is_some_and(|kind| ![Kind::Missing, Kind::ImagePull].contains(&kind))
        };
        let last = lines.iter().rposition(explains)?;
        // Another package that was installed since does not bring the one that was not.
        explain(lines, last).filter(|_| gave_up(&lines[last]) || !has_recovered(lines, last))
    })
}

/// What explains that kubeadm finds no container runtime.
pub(super) fn why_no_runtime(lines: &[String]) -> Option<Finding> {
    let no_unit = regex!(r"[Uu]nit (file )?(containerd|crio|cri-docker)[^ ]* (not found|does not exist)");
    failed_install(lines)
        .or_else(|| why_missing(&lines[..lines.iter().rposition(|line| no_unit.is_match(line))?]))
}

/// What explains that a package manager gave up, if it has installed nothing since.
pub(super) fn failed_install(lines: &[String]) -> Option<Finding> {
    let last = lines.iter().rposition(|line| gave_up(line) || is_progress(line))?;
    explain(lines, last)
}

fn gave_up(line: &str) -> bool {
    regex!(r"^(E: |Error: |\(try to add)").is_match(line) && Kind::of(line).is_some()
}

fn explain(lines: &[String], symptom: usize) -> Option<Finding> {
    let mut chain = vec![(symptom, Kind::of(&lines[symptom])?)];
    let errors = (0..symptom).rev().filter_map(|at| Some((at, Kind::of(&lines[at])?)));
    for (at, kind) in errors.take(MAX_ERRORS) {
        let &(later_at, later) = chain.last()?;
        if later.may_follow_from(kind)
            && is_linked(&lines[at..=later_at], kind, later)
            && !has_recovered(&lines[..=symptom], at)
        {
            chain.push((at, kind));
        }
    }
    let &(at, kind) = chain.last()?;
    // A missing `gpg` is the line to show, and a failed install is still what happened.
    let class = chain.iter().rev().map(|(_, kind)| *kind).find(|kind| *kind != Kind::Missing).unwrap_or(kind);
    let shown = chain.iter().rev().take(4).map(|(at, _)| *at).chain([symptom]).map(|at| lines[at].clone());
    let mut message = lines[at].trim().to_owned();
    // apt names the missing key on one line, and the repository that needs it on another.
    let refusal =
        lines[at + 1..=symptom].iter().find(|line| kind == Kind::Key && line.ends_with(" is not signed."));
    message.extend(refusal.map(|line| format!("; {line}")));
    // dpkg gives its reason on the next line.
    message
        .extend(lines.get(at + 1).filter(|next| lines[at].ends_with(':') && next.starts_with(' ')).cloned());
    // wget names its URL only as it begins.
    let began =
        lines[..at].iter().rev().take(12).find_map(|line| regex!(r"^--.*--  ([a-z]+://\S+)").captures(line));
    let is_of_wget = regex!(r"(^| )ERROR [45][0-9]{2}:").is_match(&lines[at]);
    message.extend(began.filter(|_| is_of_wget).map(|url| format!(" ({})", &url[1])));
    Some(Finding::new(class.cause(), message).hint(kind.hint(&lines[at])).log(shown))
}

/// Could the error on the first of `lines` have led to that on the last, given what lies between?
fn is_linked(lines: &[String], earlier: Kind, later: Kind) -> bool {
    let [first, .., last] = lines else { return false };
    let curl_code = |line| regex!(r"^curl: \(([0-9]+)").find(line).map(|code| code.as_str());
    let is_of_repository = regex!(r"^[EW]: |^ |^>>> |^Error: |^Err:").is_match(first);
    let has_progressed = || lines.iter().take(MAX_SCAN).any(|line| is_progress(line));
    match (earlier, later) {
        // Tidying up and looking around fail all the time, to no harm.
        (Kind::Missing, _) => lines.len() <= 4 && !regex!(r"^(rm|rmdir|ls|cat|grep|stat): ").is_match(first),
        (Kind::Download, Kind::Download)
            if curl_code(first).zip(curl_code(last)).is_some_and(|(a, b)| a != b) =>
        {
            false
        }
        _ if earlier == later || later == Kind::Missing => !has_progressed(),
        // A repository that was lost, or its key, stays lost while other packages are installed.
        (Kind::Dns | Kind::Download, _) if !is_of_repository && later != Kind::Key => !has_progressed(),
        _ => true,
    }
}

/// Did a later try get past the error on line `at`?
fn has_recovered(lines: &[String], at: usize) -> bool {
    let (error, mut later) = (&lines[at], lines[at + 1..].iter().take(MAX_SCAN));
    let fetched = regex!(r"^(?:Get|Hit):[0-9]+ [a-z]+://([^/: ]+)");
    match Kind::of(error) {
        // If curl's last try fails too, that has a line of its own.
        _ if error.starts_with("curl: ")
            && lines.get(at + 1).is_some_and(|next| next.contains("Will retry")) =>
        {
            true
        }
        _ if error.starts_with("[MIRROR] ") => {
            !later.any(|line| regex!(r"^\[FAILED\] |Error downloading|Cannot download").is_match(line))
        }
        // wget tries each of a host's addresses.
        Some(Kind::Download) if error.starts_with("Connecting to ") => {
            later.take(4).any(|line| line.ends_with("... connected."))
        }
        Some(Kind::Dns | Kind::Download) if !error.contains("Release file") => {
            // A server that refuses one file may well serve another.
            !regex!(r"\b[45][0-9]{2}\b +[A-Z]|error: [45][0-9]{2}").is_match(error)
                && later.filter_map(|line| fetched.captures(line)).any(|found| error.contains(&found[1]))
        }
        Some(Kind::Lock) if error.contains("/lists") => later.any(|line| fetched.is_match(line)),
        Some(Kind::Lock) => later.any(|line| is_progress(line)),
        _ => false,
    }
}

fn is_progress(line: &str) -> bool {
    regex!(r"^Setting up |^Complete!").is_match(line)
}

/// The advice that curl prints after an error.
fn is_closing_note(line: &str) -> bool {
    regex!(r"^curl failed to verify|^establish a secure connection").is_match(line)
}
