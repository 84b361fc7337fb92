//! `cloud-init.log`, the only place where cloud-init says why one of its handlers failed.

use std::collections::BTreeMap;

/// The text of each warning that a handler failed, and the exception that ended its traceback.
pub(super) fn exceptions(lines: &[String]) -> BTreeMap<String, String> {
    let mut exceptions = BTreeMap::new();
    let (mut record, mut template_line) = (None, None);
    for line in lines {
        if let Some(found) =
            regex!(r"\.py\[[A-Z]+\]: (Failed (?:calling handler|decompressing).*)?").captures(line)
        {
            (record, template_line) = (found.get(1), None);
        } else if let Some(frame) =
            regex!(r#"^ +File "<[a-z]+>", line ([0-9]+), in .*template"#).captures(line)
        {
            // jinja is given the data without its first line.
            template_line = frame[1].parse::<u32>().ok().map(|number| number.saturating_add(1));
        } else if let Some(record) =
            record.filter(|_| regex!(r"^[A-Za-z0-9_.]+(Error|Exception): ").is_match(line))
        {
            let place = template_line.map(|number| format!(" on line {number}")).unwrap_or_default();
            exceptions.insert(record.as_str().to_owned(), format!("{line}{place}"));
        }
    }
    exceptions
}
