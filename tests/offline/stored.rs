//! What released controllers have stored must open whole. `docs/testing.md` says how the samples are made.

use std::{collections::BTreeSet, fs, path::Path};

use capve::{
    pool,
    proxmox::{VmConfig, Volid},
    vm::{
        Record,
        ownership::Marker,
        record::{Attempt, Op, SeedVolume, Stage},
    },
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

#[derive(Deserialize)]
#[serde(tag = "kind")]
enum Sample {
    PveMachine(Machine),
    PveMachinePool { record: String },
}

#[derive(Deserialize)]
struct Machine {
    name: String,
    record: String,
    #[serde(rename = "providerID")]
    provider_id: String,
    /// The notes of its VM, if that exists.
    description: Option<String>,
    /// Its files on Proxmox's storages.
    seeds: Vec<Volid>,
}

impl Machine {
    fn open(&self) -> Record {
        let record = Record::load(&self.name, Some(&self.record), Some(&self.provider_id));
        record.unwrap_or_else(|error| panic!("{}: {error}", self.name)).unwrap()
    }

    fn attempt(&self) -> Attempt {
        self.open().vm.unwrap()
    }
}

fn samples() -> Vec<Sample> {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored")).unwrap();
    let lines: String = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    lines.lines().map(parse).collect()
}

fn machines() -> impl Iterator<Item = Machine> {
    samples().into_iter().filter_map(|sample| match sample {
        Sample::PveMachine(machine) => Some(machine),
        Sample::PveMachinePool { .. } => None,
    })
}

fn parse<T: DeserializeOwned>(text: &str) -> T {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in {text}"))
}

/// The stored names of an enum's variants, which serde lists when it meets another.
fn variants<T: DeserializeOwned>() -> BTreeSet<String> {
    let refusal = T::deserialize(json!("?")).err().unwrap().to_string();
    let (_, names) = refusal.split_once("expected one of ").unwrap();
    names.split(", ").map(|name| name.trim_matches('`').to_owned()).collect()
}

fn variant(stored: Value) -> String {
    match stored {
        Value::Object(fields) => fields.keys().next().unwrap().clone(),
        name => name.as_str().unwrap().to_owned(),
    }
}

#[test]
fn every_record_opens_whole() {
    let mut pools = 0;
    for sample in samples() {
        let (stored, written_again) = match &sample {
            Sample::PveMachine(machine) => {
                assert_eq!(machine.open().provider_id(), machine.provider_id);
                (&machine.record, machine.open().encode())
            }
            Sample::PveMachinePool { record } => {
                pools += 1;
                (record, pool::Record::load(Some(record)).encode())
            }
        };
        assert_eq!(parse::<Value>(&written_again), parse::<Value>(stored));
    }
    assert!(pools > 0);
}

#[test]
fn every_stage_and_every_kind_of_request_has_a_sample() {
    let stages: BTreeSet<_> = machines().map(|machine| variant(json!(machine.attempt().stage))).collect();
    assert_eq!(stages, variants::<Stage>());
    let requests = machines().filter_map(|machine| machine.attempt().request);
    assert_eq!(requests.map(|request| variant(json!(request.op))).collect::<BTreeSet<_>>(), variants::<Op>());
}

#[test]
fn every_marker_is_read_and_written_as_it_was() {
    let mut forms = BTreeSet::new();
    for machine in machines() {
        let Some(description) = &machine.description else { continue };
        let config: VmConfig = [("description", description.as_str())].into_iter().collect();
        let marker = Marker::of(machine.attempt().at.vmid, &config).expect(description);
        assert!(marker.is_of(&machine.open()), "{description}");
        assert_eq!(Some(marker.to_string().as_str()), description.lines().last());
        forms.insert(marker.start_requested);
    }
    assert_eq!(forms, [false, true].into(), "a marker from before or after the start has no sample");
}

#[test]
fn every_seed_is_known_by_its_name() {
    let mut forms = BTreeSet::new();
    for machine in machines() {
        let (uuid, Attempt { at, seeds, .. }) = (machine.open().uuid, machine.attempt());
        for volume in machine.seeds {
            assert_eq!(SeedVolume::owner_of(&volume), Some(uuid), "{volume}");
            assert!(seeds.knows(&volume), "{volume}");
            let secrets = SeedVolume { host: at.host.clone(), volume: volume.clone() }.has_secrets();
            let mut names =
                (1..=seeds.uploads).map(|upload| SeedVolume::file_name(uuid, at.vmid, upload, secrets));
            assert!(names.any(|name| name == volume.file_name()), "{volume}");
            forms.insert(secrets);
        }
    }
    assert_eq!(forms, [false, true].into(), "a seed with or without secrets has no sample");
}
