//! Uploads. Proxmox does not parse multipart bodies in general: it expects certain parts in a certain order.

use bytes::Bytes;

use super::params::Values;

const FIELDS_IN_ORDER: [&str; 3] = ["content", "checksum-algorithm", "checksum"];

/// The plain fields, with the file's name among them, and the file.
pub(super) fn parse(content_type: &str, body: &Bytes) -> Result<(Values, Bytes), String> {
    let failed = || "upload failed".to_owned();
    let (_, boundary) = content_type.split_once("boundary=").ok_or("upload without boundary")?;
    let delimiter = format!("\r\n--{}", boundary.trim());
    let mut rest = body.strip_prefix(&delimiter.as_bytes()[2..]).ok_or_else(failed)?;
    let mut expected = FIELDS_IN_ORDER.iter();
    let mut fields = Values::new();
    loop {
        let (headers, after) =
            rest.strip_prefix(b"\r\n").and_then(|part| split(part, "\r\n\r\n")).ok_or_else(failed)?;
        let first_header = str::from_utf8(headers).ok().and_then(|headers| headers.lines().next());
        let disposition = first_header
            .and_then(|header| header.strip_prefix("Content-Disposition: form-data; name=\""))
            .and_then(|disposition| disposition.strip_suffix('"'))
            .ok_or_else(failed)?;

        if let Some((name, filename)) = disposition.split_once("\"; filename=\"") {
            if name != "filename" {
                return Err(format!("wrong field name '{name}' for file upload, expected 'filename'"));
            }
            fields.insert(name.into(), vec![filename.into()]);
            // The file's length is reckoned from the body's, so any later part ends up inside it.
            let end = format!("{delimiter}--");
            let file = after.trim_ascii_end().strip_suffix(end.as_bytes()).ok_or_else(failed)?;
            return Ok((fields, body.slice_ref(file)));
        }
        if !expected.any(|field| *field == disposition) {
            return Err(format!("wrong Content-Disposition for field '{disposition}'"));
        }
        let (value, after) = split(after, &delimiter).ok_or_else(failed)?;
        fields.insert(disposition.into(), vec![String::from_utf8_lossy(value).into()]);
        rest = after;
    }
}

fn split<'a>(bytes: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let at = bytes.windows(separator.len()).position(|window| window == separator.as_bytes())?;
    Some((&bytes[..at], &bytes[at + separator.len()..]))
}
