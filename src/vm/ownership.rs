//! Whose a VM is. Proxmox reuses VMIDs, so our VMs carry a marker in their description, and a live read of it comes
//! before every change.

use std::{collections::BTreeMap, fmt};

use uuid::Uuid;

use super::{
    record::{Attempt, Record, Stage},
    spec::desired::MARKER_PREFIX,
};
pub use crate::datacenter::{Sighting, Vm};
use crate::{
    api::{Reason, State},
    proxmox::{VmConfig, VmRef, Vmid},
};

/// The line in a VM's description that names its machine. Users have these stored, so a later release may add keys
/// to the line, and must still read this form.
#[derive(Clone, Debug, PartialEq)]
pub struct Marker {
    pub uuid: Uuid,
    /// A clone or a restore copies the description, but gets another VMID.
    pub vmid: Vmid,
    /// `namespace/name`.
    pub machine: String,
    pub start_requested: bool,
}

impl Marker {
    const PREAMBLE: &str = "Managed by Cluster API, which knows this VM by the next line. Leave it as it is.";

    pub fn new(record: &Record, vmid: Vmid, start_requested: bool) -> Self {
        Self { uuid: record.uuid, vmid, machine: record.owner.clone(), start_requested }
    }

    /// The marker of the VM `vmid`, unless it was copied from another VM. People may write notes around it.
    pub fn of(vmid: Vmid, config: &VmConfig) -> Option<Self> {
        // A VM that a person has turned into a template is theirs from then on.
        let description = config.get("description").filter(|_| !config.flag("template"))?;
        description.lines().filter_map(Self::parse).find(|marker| marker.vmid == vmid)
    }

    fn parse(line: &str) -> Option<Self> {
        let words = line.trim().strip_prefix(MARKER_PREFIX)?.split_whitespace();
        let fields: BTreeMap<_, _> = words.filter_map(|word| word.split_once('=')).collect();
        Some(Self {
            uuid: fields.get("uuid")?.parse().ok()?,
            vmid: Vmid(fields.get("vmid")?.parse().ok()?),
            machine: (*fields.get("machine")?).to_owned(),
            start_requested: fields.get("start") == Some(&"requested"),
        })
    }

    pub fn is_of(&self, record: &Record) -> bool {
        self.uuid == record.uuid && self.machine == record.owner
    }

    pub fn description(&self) -> String {
        format!("{}\n\n{self}", Self::PREAMBLE)
    }

    /// A description with `notes`, and the marker below them.
    pub(crate) fn below(&self, notes: &str) -> String {
        match notes.trim_end() {
            "" => self.description(),
            notes => format!("{notes}\n\n{}", self.description()),
        }
    }

    /// What is left of `description` without this marker and its preamble.
    pub(crate) fn removed_from(&self, description: &str) -> String {
        let is_ours = |line: &&str| line.trim() == Self::PREAMBLE || Self::parse(line).as_ref() == Some(self);
        let others: Vec<_> = description.lines().filter(|line| !is_ours(line)).collect();
        others.join("\n").trim_end().trim_start_matches('\n').to_owned()
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = if self.start_requested { " start=requested" } else { "" };
        write!(f, "{} uuid={} vmid={} machine={}{start}", MARKER_PREFIX, self.uuid, self.vmid, self.machine)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ownership<'a> {
    Ours(&'a Vm, Marker),
    Absent,
    Foreign,
    /// There is no proof either way, so the VM may not be changed and its VMID not be let go.
    Undetermined(State),
}

pub fn ownership<'a>(record: &Record, attempt: &Attempt, sighting: &'a Sighting) -> Ownership<'a> {
    let may_exist = attempt.stage >= Stage::Made || attempt.unaccounted;
    let undetermined = |reason, detail| Ownership::Undetermined(State::new(reason, detail));
    let vmid = attempt.at.vmid;
    match sighting {
        Sighting::Free => Ownership::Absent,
        Sighting::Vm(vm) => match Marker::of(vmid, &vm.config).filter(|marker| marker.is_of(record)) {
            Some(marker) => Ownership::Ours(vm, marker),
            None => doubt(record, attempt, vm)
                .map_or(Ownership::Foreign, |why| undetermined(Reason::VMOwnershipUnclear, why)),
        },
        Sighting::Hidden(error) if may_exist => {
            let reason = State::from(error.clone()).reason;
            undetermined(reason, format!("VMID {vmid} is taken, but the VM cannot be read: {error}"))
        }
        Sighting::HostDown(host) if may_exist => undetermined(
            Reason::HostUnreachable,
            format!("VM {vmid} is on host {host}, which does not answer"),
        ),
        Sighting::Container | Sighting::Hidden(_) | Sighting::HostDown(_) => Ownership::Foreign,
    }
}

/// The machine that `record` was copied from, if the VM has the record's UUID in a marker with another name.
pub(super) fn original_of(record: &Record, sighting: &Sighting) -> Option<String> {
    let Sighting::Vm(vm) = sighting else { return None };
    let marker = Marker::of(vm.at.vmid, &vm.config)?;
    (marker.uuid == record.uuid && marker.machine != record.owner).then_some(marker.machine)
}

/// Why a VM without our marker may be ours all the same.
fn doubt(record: &Record, attempt: &Attempt, vm: &Vm) -> Option<String> {
    let Vm { at, config } = vm;
    let VmRef { host, vmid } = at;
    let description = config.get("description").unwrap_or_default();
    let is_anonymous = config.get("name").is_none();
    let is_stub = match config.get("lock") {
        Some("destroyed") => attempt.stage >= Stage::Made || attempt.unaccounted,
        Some("clone" | "create") => attempt.unaccounted && is_anonymous,
        _ => attempt.unaccounted && description.trim() == "qmclone temporary file",
    };
    if is_stub {
        return Some(format!(
            "{at} is an unmarked stub that a task of ours may have left. If no task is running on it, \
             remove it on {host} with `qm destroy {vmid} --skiplock`"
        ));
    }
    let has_our_uuid = config.properties("smbios1").get("uuid") == Some(&record.uuid.to_string());
    let is_copy = description.lines().any(|line| Marker::parse(line).is_some());
    (has_our_uuid && !is_copy && !config.flag("template")).then(|| {
        let marker = Marker::new(record, *vmid, attempt.stage >= Stage::StartRequested);
        format!(
            "{at} has this machine's UUID, but its marker is gone. Put this line back in its notes: {marker}"
        )
    })
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    const UUID: &str = "6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11";
    /// The released form, which must be read by every later release.
    const MARKER: &str =
        "capve: uuid=6f1c1a52-6f0e-4a0b-9a43-0d5f4f1b7c11 vmid=1001 machine=ns/m start=requested";

    fn judge(unaccounted: bool, config: &[(&str, &str)]) -> &'static str {
        let record = Record::new("ns/m".into(), UUID.parse().unwrap());
        let at = VmRef { host: "pve1".into(), vmid: Vmid(1001) };
        let attempt = Attempt::new(at.clone(), Timestamp::UNIX_EPOCH, None, Default::default(), vec![]);
        let sighting = Sighting::Vm(Vm { at, config: config.iter().copied().collect() });
        match ownership(&record, &Attempt { unaccounted, ..attempt }, &sighting) {
            Ownership::Ours(..) => "ours",
            Ownership::Absent => "absent",
            Ownership::Foreign => "foreign",
            Ownership::Undetermined(_) => "undetermined",
        }
    }

    #[test]
    fn the_marker_survives_notes_around_it() {
        assert_eq!(Marker::parse(MARKER).unwrap().to_string(), MARKER);
        assert_eq!(
            judge(false, &[("description", &format!("my notes\r\n  {MARKER} later=key\r\nmore"))]),
            "ours"
        );
    }

    #[test]
    fn copies_namesakes_and_templates_are_foreign() {
        let smbios = format!("uuid={UUID}");
        assert_eq!(
            judge(true, &[("description", &MARKER.replace("1001", "1002")), ("smbios1", &smbios)]),
            "foreign"
        );
        assert_eq!(judge(true, &[("description", &MARKER.replace("6f1c", "0000"))]), "foreign");
        assert_eq!(judge(true, &[("description", MARKER), ("template", "1")]), "foreign");
        assert_eq!(judge(true, &[("name", "m")]), "foreign");
    }

    #[test]
    fn a_stub_may_be_ours_only_if_a_request_is_unaccounted_for() {
        let stub = [("lock", "clone"), ("description", " qmclone temporary file")];
        assert_eq!((judge(true, &stub), judge(false, &stub)), ("undetermined", "foreign"));
    }

    #[test]
    fn a_vm_whose_marker_was_erased_is_neither_touched_nor_let_go() {
        assert_eq!(judge(false, &[("name", "m"), ("smbios1", &format!("uuid={UUID}"))]), "undetermined");
    }
}
