//! Names the root cause of what went wrong in one boot. Whether that proves a failure is for the judge to say.

use super::cloud_init::{Error, Outcome, distinct};
use super::finding::Finding;
use super::log::{self, Boot};
use super::{commands, hints, kubeadm};
use crate::api::report::Cause;

/// One boot's log with, for the current boot, cloud-init's own account of it.
pub(super) struct Diagnosis<'a> {
    pub outcome: &'a Outcome,
    pub boot: &'a Boot,
}

impl Diagnosis<'_> {
    /// kubeadm's failure is the cause unless something earlier explains it. An error that does not explain it,
    /// such as a failed `ntp` module, is only a warning.
    pub fn root_cause(&self) -> Option<Finding> {
        let Some(mut kubeadm) = kubeadm::failure(&self.boot.output) else {
            return self
                .full_disk()
                .or_else(|| self.discarded_data().filter(|_| !self.boot.commands_failed()))
                .or_else(|| self.error(stops_commands))
                .or_else(|| self.missing_seed())
                .or_else(|| self.failed_command())
                .or_else(|| self.error(|_| true));
        };
        let words = kubeadm.message.to_lowercase();
        let earlier = match kubeadm.cause {
            _ if log::mentions_full_disk(&words) => Some(Finding::new(Cause::DiskFull, &kubeadm.message)),
            _ if self.cloud_init_ran_out_of_space() => self.full_disk(),
            _ if words.contains("ci_missing_jinja_var") => {
                let warning = self.warning(regex!("^Could not render jinja"));
                Some(
                    Finding::new(Cause::TemplateError, warning.unwrap_or(&kubeadm.message))
                        .hint(hints::MISSING_KEY),
                )
            }
            Some(Cause::KubeadmNotFound) => self.why_kubeadm_is_missing(),
            Some(Cause::KubeadmPreflightFailed)
                if regex!(r"error (cri|fileexisting-)|runtime service").is_match(&words) =>
            {
                commands::why_no_runtime(&self.boot.output)
            }
            // Something answered, so the network works.
            _ if regex!("connection (refused|reset)").is_match(&words) && !words.contains("lookup ") => None,
            Some(
                Cause::KubeadmEndpointUnreachable
                | Cause::KubeadmImagePullFailed
                | Cause::NetworkConfigInvalid,
            ) => self.bad_network(),
            _ if words.contains("no such file") => {
                self.error(|error| is_of(error, &["write_files"])).or_else(|| self.discarded_data())
            }
            _ => None,
        };
        if let Some(root) = earlier {
            return Some(root.led_to(Some(kubeadm)));
        }
        let suspect = self.outcome.errors.iter().find(|error| stops_commands(error));
        kubeadm.message.extend(suspect.map(|error| format!("; before that, {error}")));
        Some(kubeadm)
    }

    fn why_kubeadm_is_missing(&self) -> Option<Finding> {
        let output = &self.boot.output;
        let by_commands = || {
            // The data may try kubeadm first, and install it if that fails.
            let before = &output[..kubeadm::line_of_missing(output)?];
            let mut root = commands::why_missing(before).or_else(|| commands::failed_install(output))?;
            root.message += " (after that, kubeadm was missing)";
            Some(root)
        };
        self.full_disk()
            .or_else(|| self.error(|error| is_of(error, &["package", "apt", "yum", "write_files"])))
            .or_else(by_commands)
    }

    /// Everything cloud-init complained of, without its repetitions and its notes that a module failed.
    pub fn warnings(&self) -> Vec<String> {
        let echo =
            regex!(r"^(Running module |Failed to run module |failed stage |Failed at merging .*empty cloud)");
        let errors = self.outcome.errors.iter().filter(|error| !error.is_of_commands()).map(Error::to_string);
        distinct(errors.chain(self.all_warnings().filter(|warning| !echo.is_match(warning)).cloned()))
    }

    /// What commands complained of, although cloud-init saw no failure: only the last one's status counts.
    pub fn complaints(&self) -> impl Iterator<Item = String> {
        let lines = self.boot.lines().filter(|line| log::is_complaint(line)).take(3);
        lines.map(|line| format!("a command printed: {}", line.trim()))
    }

    pub fn failed_command(&self) -> Option<Finding> {
        let error = self.outcome.errors.iter().find(|error| error.is_of_commands());
        if error.is_none() && !self.boot.commands_failed() {
            return None;
        }
        let output = &self.boot.output;
        let mut finding = commands::first_error(output).unwrap_or_else(|| {
            let message = match (log::most_telling(output), error) {
                (Some(line), _) if log::is_complaint(line) => format!("a command failed: {line}"),
                _ if !self.boot.is_complete() => {
                    "a command failed, and its words have not reached the output log".into()
                }
                (Some(line), _) => format!("a command failed; the last line printed was: {line}"),
                (None, Some(error)) => format!("a command failed without printing anything: {}", error.text),
                (None, None) => "a command failed without printing anything".into(),
            };
            Finding::new(Cause::CommandFailed, message)
        });
        // Under `set -x` the command that failed may be a later one, which said nothing.
        let silent =
            output.last().filter(|line| log::is_trace(line) && !regex!(r"^\++ (exit|return)").is_match(line));
        let silent = silent.filter(|line| !finding.message.ends_with(line.as_str()));
        finding.message.extend(silent.map(|line| format!("; the last command was: {line}")));
        Some(finding.log(log::excerpt(output)).log(error.map(Error::to_string)))
    }

    /// cloud-init drops data that it cannot read with no more than a warning, and reports success.
    pub fn discarded_data(&self) -> Option<Finding> {
        let unmerged = self.warning(regex!("^Failed at merging in cloud config"));
        let unparsed = self.warning(regex!("^Failed loading yaml blob"));
        let (cause, warning) = if let Some(warning) = self.warning(regex!("^Ignoring jinja template")) {
            let no_header = warning.contains("supported sub-handler");
            (if no_header { Cause::UserDataNotRecognized } else { Cause::TemplateError }, warning)
        } else if let Some(warning) = self.warning(regex!("^Failed calling handler Jinja")) {
            (Cause::TemplateError, warning)
        } else if let Some(warning) = self.warning(regex!("^Unhandled (non-multipart|unknown content-type)"))
        {
            (Cause::UserDataNotRecognized, warning)
        } else if let Some(warning) = self.warning(regex!("^Failed (decompressing|calling handler)")) {
            (Cause::UserDataNotParsed, warning)
        } else {
            // YAML that is not user-data can fail to load too, and an empty cloud-config fails to merge.
            let unmerged = unmerged?;
            (Cause::UserDataNotParsed, unparsed.or((!unmerged.contains("empty cloud")).then_some(unmerged))?)
        };
        let message = match self.boot.exceptions.get(warning) {
            Some(exception) => format!("cloud-init dropped the data: {exception}"),
            None => warning.clone(),
        };
        Some(Finding::new(cause, message).log([warning].into_iter().chain(unmerged).cloned()))
    }

    pub fn missing_seed(&self) -> Option<Finding> {
        let gave_up = self
            .warning(regex!("^(Used fallback datasource|No instance datasource found|Can not apply stage)"));
        if !self.outcome.used_fallback() && gave_up.is_none() {
            return None;
        }
        let why = self.warning(regex!("^Failed loading yaml|not a valid seed|^Failed to mount"));
        let why = why.or_else(|| self.warning(regex!("^Getting data from")));
        let mut message = "cloud-init found no usable seed".to_owned();
        if self.outcome.used_fallback() {
            message += " and fell back to DataSourceNone";
        }
        message.extend(why.or(gave_up).map(|warning| format!(": {warning}")));
        Some(Finding::new(Cause::SeedNotFound, message).log(why.into_iter().chain(gave_up).cloned()))
    }

    pub fn full_disk(&self) -> Option<Finding> {
        let errors: Vec<_> = self.outcome.errors.iter().map(Error::to_string).collect();
        let lines = errors.iter().chain(self.boot.lines()).chain(self.all_warnings());
        let lines: Vec<_> = lines.filter(|line| log::mentions_full_disk(line)).take(5).cloned().collect();
        Some(Finding::new(Cause::DiskFull, lines.first()?.trim()).log(lines))
    }

    pub fn cloud_init_ran_out_of_space(&self) -> bool {
        let errors = self.outcome.errors.iter().map(|error| &error.text);
        errors.chain(self.boot.lines()).any(|text| text.contains("[Errno 28]"))
    }

    fn bad_network(&self) -> Option<Finding> {
        self.error(|error| self.is_of_network(error)).or_else(|| {
            let pattern = regex!(r"(?i)^Unable to render networking|network.config.* (failed|invalid)|invalid network.config|^Failed (to rename devices|loading yaml)|netplan");
            let warning = self.warning(pattern)?;
            Some(Finding::new(Cause::NetworkConfigInvalid, warning).log([warning.clone()]))
        })
    }

    /// The earliest of cloud-init's errors that is `wanted`.
    fn error(&self, wanted: impl Fn(&Error) -> bool) -> Option<Finding> {
        let error = self.outcome.errors.iter().find(|error| wanted(error))?;
        let cause = match &error.module {
            _ if regex!("shellify|[Ss]chema").is_match(&error.text) && !self.is_of_network(error) => {
                Cause::UserDataRejected
            }
            Some(_) => Cause::CloudInitModuleFailed,
            None if self.is_of_network(error) => Cause::NetworkConfigInvalid,
            None if regex!("(?i-u)datasource").is_match(&error.text) => Cause::SeedNotFound,
            None => Cause::CloudInitFailed,
        };
        // For a program that it ran, cloud-init keeps only the exit code. The reason is in the output.
        let output = if is_of(error, &["package", "scripts"]) { &self.boot.output } else { &self.boot.early };
        let ran_program = error.text.contains("Exit code") && !error.text.contains("Stderr:");
        let is_programs = ran_program || is_of(error, &["package"]);
        let first = commands::failed_install(output).filter(|_| is_programs);
        let said = output.iter().find(|line| is_programs && log::is_complaint(line));
        let said = first.as_ref().map(|first| &first.message).or(said);
        let message = said.map_or_else(|| error.to_string(), |line| format!("{error}: {}", line.trim()));
        let complaints = log::excerpt(output).into_iter().filter(|line| log::is_complaint(line));
        let hint = first.and_then(|first| first.mend());
        Some(Finding::new(cause, message).hint(hint).log(complaints).log([error.to_string()]))
    }

    /// The error itself may be as bare as a `KeyError`, but the traceback shows where it was raised.
    fn is_of_network(&self, error: &Error) -> bool {
        let words = regex!(
            r"(?i-u)network|netplan|interface|physical devices|\bmac\b|subnet|gateway|route|ipv[46]|ip address"
        );
        let in_traceback = || self.boot.early.iter().any(|line| line.contains("apply_network_config"));
        error.module.is_none() && (words.is_match(&error.text) || in_traceback())
    }

    fn all_warnings(&self) -> impl Iterator<Item = &String> {
        self.outcome.warnings.iter().chain(&self.boot.warnings).chain(self.boot.exceptions.keys())
    }

    fn warning(&self, pattern: &regex::Regex) -> Option<&String> {
        self.all_warnings().find(|warning| pattern.is_match(warning))
    }
}

fn is_of(error: &Error, modules: &[&str]) -> bool {
    error.module.as_ref().is_some_and(|module| modules.iter().any(|prefix| module.starts_with(prefix)))
}

/// Errors that leave the commands unwritten, unrun or without what they need.
pub(super) fn stops_commands(error: &Error) -> bool {
    error.module.is_none()
        || is_of(error, &["write_files", "runcmd", "bootcmd", "package", "disk_setup", "mounts"])
}
