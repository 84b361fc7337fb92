//! `cloud-init-output.log`, which survives reboots and cloning, split into the boots that wrote it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::{lines, redact, tracebacks};

const HEAD_BYTES: usize = 128 << 10;
const LANDMARK_BYTES: usize = 128 << 10;
const TAIL_BYTES: usize = 384 << 10;
const MAX_BOOTS: usize = 64;
/// Stands for the frames of one of kubeadm's stack traces.
pub(super) const STACK_TRACE: &str = "(stack trace)";

/// Bounds a file of any size and content: its head, its tail, and the landmarks between them.
pub(super) fn abridge(bytes: &[u8]) -> String {
    static LANDMARK: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
        let pattern = r"(?x) Cloud-init\ v\.\  | error\ execution\ phase\  | \[ERROR\  | This\ node\ has\ joined
            | Your\ Kubernetes\ control | runcmd:\ (line\ )?[0-9]+:\  | (?m:^|\ )E:\  | curl:\ \( | failure\ resolving";
        regex::bytes::Regex::new(pattern).expect("the pattern is a constant")
    });
    let is_newline = |byte: &u8| *byte == b'\n';

    if bytes.len() <= HEAD_BYTES + LANDMARK_BYTES + TAIL_BYTES {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    // Only whole lines are kept: half a secret would not be recognised.
    let head = &bytes[..HEAD_BYTES];
    let mut kept = head[..head.iter().rposition(is_newline).map_or(0, |at| at + 1)].to_vec();
    let tail = &bytes[bytes.len() - TAIL_BYTES..];
    let tail = &tail[tail.iter().position(is_newline).map_or(tail.len(), |at| at + 1)..];
    let middle = &bytes[kept.len()..bytes.len() - tail.len()];
    let (mut budget, mut done) = (LANDMARK_BYTES, 0);
    while let Some(landmark) = LANDMARK.find_at(middle, done) {
        let start = middle[..landmark.start()].iter().rposition(is_newline).map_or(0, |at| at + 1);
        done = middle[start..].iter().position(is_newline).map_or(middle.len(), |at| start + at + 1);
        if done - start <= redact::MAX_INPUT {
            let Some(left) = budget.checked_sub(done - start) else { break };
            budget = left;
            kept.extend(&middle[start..done]);
        }
    }
    kept.extend(tail);
    String::from_utf8_lossy(&kept).into_owned()
}

pub(super) fn mentions_full_disk(text: &str) -> bool {
    let words = regex!(
        r"[Nn]o space left on device|[Dd]isk quota exceeded|have enough free space|more space (needed )?on the"
    );
    // Wiping a disk with dd always ends at the disk's end.
    words.is_match(text) && !regex!(r"^dd: .*/dev/").is_match(text)
}

/// A line that cloud-init prints as a stage begins or ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stamp {
    /// By the guest's clock, in seconds since the epoch.
    pub time: f64,
    pub uptime: f64,
}

impl Stamp {
    pub fn parse(date: &str, uptime: &str) -> Option<Self> {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok()?;
        Some(Self { time: time.as_second() as f64, uptime: uptime.parse().ok()? })
    }

    /// Did `time` fall between power-on and this stamp? Stamps are in whole seconds.
    pub fn boot_covers(self, time: f64) -> bool {
        (self.time - self.uptime..=self.time + 2.0).contains(&time)
    }
}

#[derive(Default)]
pub(super) struct Boot {
    /// What programs printed before the final stage: `bootcmd`, mostly.
    pub early: Vec<String>,
    /// What they printed in the final stage, where packages are installed and `runcmd` runs.
    pub output: Vec<String>,
    /// cloud-init's own warnings and errors.
    pub warnings: Vec<String>,
    /// The exception behind a warning, by the warning's text.
    pub exceptions: BTreeMap<String, String>,
    pub final_stage: Option<Stamp>,
    pub finished: bool,
    /// The last stamp seen.
    pub latest: Option<Stamp>,
    /// cloud-init was stopped by a signal, as at a shutdown.
    pub signalled: bool,
    /// The name in the comment of newly made SSH host keys.
    pub hostname: Option<String>,
    pub mac_addresses: Vec<String>,
    /// How many of the four stages have begun.
    stages: usize,
}

#[derive(Default)]
pub(super) struct Log {
    pub earlier: Vec<Boot>,
    pub last: Boot,
}

impl Log {
    pub fn parse(text: &str) -> Self {
        let mut log = Self::default();
        let mut in_key = false;
        for line in lines::plain(text) {
            if in_key && !line.trim().contains(' ') {
                continue;
            }
            in_key = line.contains("-----BEGIN ") && !line.contains("-----END ");
            if !log.take_banner(&line) {
                log.last.take(line);
            }
        }
        log
    }

    /// Adds what only `cloud-init.log` says. That has the same banners and warnings, so it also stands in for an
    /// output log that the image does not keep.
    pub fn with_debug_log(self, text: &str) -> Self {
        let mut debug = Self::parse(text);
        // Its other lines are no program's output.
        for boot in debug.earlier.iter_mut().chain([&mut debug.last]) {
            (boot.early, boot.output) = Default::default();
        }
        let warnings = std::mem::take(&mut debug.last.warnings);
        let mut log = if self.is_empty() && self.last.output.is_empty() { debug } else { self };
        log.last.warnings.extend(warnings);
        log.last.exceptions = tracebacks::exceptions(&lines::plain(text));
        log
    }

    fn take_banner(&mut self, line: &str) -> bool {
        let pattern = regex!(
            r"Cloud-init v\. [^ ]+ (?:running '([a-z:-]+)'|finished)(?: at ([^.]+)\..* Up ([0-9.]+) seconds)?"
        );
        let Some(banner) = line.contains("Cloud-init v. ").then(|| pattern.captures(line)).flatten() else {
            return false;
        };
        let stamp =
            banner.get(2).zip(banner.get(3)).and_then(|(at, up)| Stamp::parse(at.as_str(), up.as_str()));
        if let Some(name) = banner.get(1) {
            let stages = ["init-local", "init", "modules:config", "modules:final"];
            let Some(stage) = stages.iter().position(|stage| *stage == name.as_str()) else { return true };
            let repeated = stage + 1 == self.last.stages && stamp.is_some() && stamp == self.last.latest;
            if stage < self.last.stages && !repeated {
                if self.earlier.len() == MAX_BOOTS {
                    self.earlier.remove(MAX_BOOTS / 2);
                }
                self.earlier.push(std::mem::take(&mut self.last));
            }
            self.last.stages = stage + 1;
            if stage == 3 {
                self.last.final_stage = stamp;
            }
        } else {
            self.last.finished = true;
        }
        self.last.latest = stamp.or(self.last.latest);
        true
    }

    pub fn is_empty(&self) -> bool {
        self.last.stages == 0 && !self.last.finished
    }
}

impl Boot {
    fn take(&mut self, line: String) {
        let record = regex!(r"^(?:FALLBACK: )?[0-9-]{10} [0-9:,]+ - [^ \[]+\[([A-Z]+)\]: (.*)");
        // Host key art, Python's tracebacks, and the frames that cloud-init prints when it is signalled.
        let noise = regex!(
            r#"(?x) ^\+-.*\+$ | ^\|.*\|$ | ^\|[\ .o+=*BOX@%&\#/^SE]+$ | ^Generating\ public/private | ^Your\ (identification|public\ key)\ has
            | ^The\ key('s\ randomart|\ fingerprint) | ^No\ '[a-z]+'\ modules\ to\ run | ^-----(BEGIN|END)
            | ^Traceback\ \(most | ^\ +File\ " | ^\ +[~^]+$ | ^During\ handling\ of | ^-{20,}$ | ^\#{20,}$
            | ^(ssh|ecdsa)-[a-z0-9-]+\ AAAA | ^[0-9]+\ SHA256:"#
        );
        if line.starts_with("ci-info:") {
            let mac = regex!(r"\| ((?:[0-9a-f]{2}:){5}[0-9a-f]{2}) \|$").captures(&line);
            self.mac_addresses.extend(mac.map(|mac| mac[1].to_owned()));
        } else if let Some(key) = line.strip_prefix("SHA256:") {
            self.hostname = key.split_once(" root@").map(|(_, name)| name.trim().to_owned());
        } else if regex!(
            r"Received signal [A-Z]+ resulting|received SIG[A-Z]+, exiting|^ +Filename: /.*\.py$"
        )
        .is_match(&line)
        {
            self.signalled = true;
        } else if let Some(record) = record.is_match(&line).then(|| record.captures(&line)).flatten() {
            if !matches!(&record[1], "DEBUG" | "INFO" | "TRACE") {
                self.warnings.push(record[2].to_owned());
            }
        } else if is_go_frame(&line) {
            if line.contains("cmd/kubeadm/") && self.output.last().is_none_or(|last| last != STACK_TRACE) {
                self.output.push(STACK_TRACE.into());
            }
        } else if !self.signalled && !noise.is_match(&line) {
            // A log without banners is all output.
            if (1..4).contains(&self.stages) { &mut self.early } else { &mut self.output }.push(line);
        }
    }

    pub fn reached_final_stage(&self) -> bool {
        self.stages == 4
    }

    pub fn lines(&self) -> impl DoubleEndedIterator<Item = &String> {
        self.early.iter().chain(&self.output)
    }

    pub fn last_line(&self) -> Option<&str> {
        self.lines().next_back().map(|line| line.trim())
    }

    /// The log has all that the commands printed: cloud-init has said something after their end.
    pub fn is_complete(&self) -> bool {
        self.finished || self.commands_failed()
    }

    /// cloud-init logged that the user's commands ended in an error.
    pub fn commands_failed(&self) -> bool {
        self.warnings.iter().any(|warning| regex!(r"module scripts[-_]user ").is_match(warning))
    }
}

/// One of the two lines that a Go program prints for each frame of its stack: the function, or its file.
fn is_go_frame(line: &str) -> bool {
    let frame = regex!(
        r"(?x) ^\ *(?: [^\ ]+\.(go|s):[0-9]+(\ \+0x[0-9a-f]+)? | goroutine\ [0-9]+\ \[.*\]:
        | (created\ by\ )?(?: (k8s\.io|sigs\.k8s\.io|github\.com|golang\.org|google\.golang\.org|go\.etcd\.io)/[^\ :]+\.[A-Za-z(][^\ :]*
                         | (main|runtime|reflect|sync|net/http)\.[A-Za-z(][^\ :]* ) (\(.*\))? )$"
    );
    frame.is_match(line)
}

/// Is a line the shell's own, under `set -x`?
pub(super) fn is_trace(line: &str) -> bool {
    regex!(r"^\++ ").is_match(line)
}

/// Does a line read like a program's complaint?
pub(super) fn is_complaint(line: &str) -> bool {
    let complaint = regex!(
        r#"(?xi-u) (^|[\ \[(:="])(error|fatal|panic|failed|failure|cannot|can't|could\ ?n[o']t|unable\ to|not\ found|no\ such
        |denied|refused|timed\ out|invalid|unknown|unrecognized|killed|segmentation\ fault|illegal|unbound\ variable
        |parameter\ not\ set|bad\ substitution|not\ permitted|read-only\ file|no\ space|missing|unreachable)\b
        | ^E:\  | ^curl:\ \( | ^[EF][0-9]{4}\  | ^[a-z]+(error|exception):"#
    );
    let harmless = regex!(
        r"(?i-u)\bwarn(ing)?\b|^[WI][0-9]{4} |^\++ |^[WN]: |To see the stack trace|If you know what you"
    );
    complaint.is_match(line) && !harmless.is_match(line)
}

/// The last complaint, or failing that the last line.
pub(super) fn most_telling(lines: &[String]) -> Option<&str> {
    lines.iter().rfind(|line| is_complaint(line)).or(lines.last()).map(|line| line.trim())
}

/// The first and last few complaints and the very last lines, in their order.
pub(super) fn excerpt(lines: &[String]) -> Vec<String> {
    let complaints: Vec<_> = (0..lines.len()).filter(|&at| is_complaint(&lines[at])).collect();
    let mut chosen: Vec<_> =
        complaints.iter().take(3).chain(complaints.iter().rev().take(5)).copied().collect();
    chosen.extend(lines.len().saturating_sub(3)..lines.len());
    chosen.sort_unstable();
    chosen.dedup();
    chosen.into_iter().map(|at| lines[at].clone()).collect()
}
