//! From HTTP to parameters, and from results to HTTP.

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, COOKIE, RETRY_AFTER, TRANSFER_ENCODING};
use http::{HeaderValue, StatusCode, request::Parts};
use hyper::ext::ReasonPhrase;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::multipart;
use super::params::Values;
use crate::Version;
use crate::error::{ApiError, ApiResult, Layer};
use crate::world::scalar_text;

const API_ROOT: &str = "/api2/json";

#[derive(Default)]
pub(super) struct Parsed {
    pub method: String,
    pub path: String,
    /// The token's id and secret.
    pub credentials: Option<(String, String)>,
    pub ticket: Option<String>,
    pub csrf: Option<String>,
    pub params: Values,
    pub upload: Option<Bytes>,
    /// Why the HTTP layer would not pass this on.
    pub refusal: Option<ApiError>,
}

pub(super) fn parse(request: http::Request<Bytes>, version: Version) -> Parsed {
    let (head, body) = request.into_parts();
    let token = header(&head, AUTHORIZATION).and_then(|value| value.strip_prefix("PVEAPIToken"));
    let token = token.and_then(|token| token.strip_prefix(['=', ' ']));
    let path = head.uri.path();
    let mut parsed = Parsed {
        method: head.method.to_string(),
        path: path.strip_prefix(API_ROOT).unwrap_or(path).trim_end_matches('/').into(),
        credentials: token.map(|token| {
            let (id, secret) = token.rsplit_once('=').unwrap_or((token, ""));
            (decode(id), secret.into())
        }),
        ticket: ticket(&head),
        csrf: header(&head, http::HeaderName::from_static("csrfpreventiontoken")).map(Into::into),
        ..Parsed::default()
    };
    parsed.refusal = read_body(&head, body, version, &mut parsed).err();
    parsed.params.extend(form(head.uri.query().unwrap_or_default()));
    parsed
}

/// Proxmox unescapes the cookie only if its first colon is escaped.
fn ticket(head: &Parts) -> Option<String> {
    let value =
        header(head, COOKIE)?.split(';').find_map(|pair| pair.trim().strip_prefix("PVEAuthCookie="))?;
    Some(if value.starts_with("PVE%3A") { decode(value) } else { value.into() })
}

fn header(head: &Parts, name: http::HeaderName) -> Option<&str> {
    head.headers.get(name)?.to_str().ok()
}

fn read_body(head: &Parts, body: Bytes, version: Version, parsed: &mut Parsed) -> ApiResult<()> {
    let refuse = |status, text: String| Err(ApiError::new(Layer::Http, status, text));
    let method = head.method.as_str();
    let content_type = header(head, CONTENT_TYPE).unwrap_or_default();
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    let limit = if version == Version::V8Early { 64 << 10 } else { 512 << 10 };

    if !matches!(method, "GET" | "POST" | "PUT" | "DELETE") {
        return refuse(501, format!("method '{method}' not available"));
    }
    if !head.uri.path().starts_with(API_ROOT) {
        return refuse(500, format!("no such file '{}'", head.uri.path()));
    }
    if head.headers.contains_key(TRANSFER_ENCODING) {
        return refuse(501, "chunked transfer encoding not supported".into());
    }
    if matches!(method, "GET" | "DELETE") {
        return if body.is_empty() {
            Ok(())
        } else {
            refuse(501, format!("Unexpected content for method '{method}'"))
        };
    }
    match media_type {
        "multipart/form-data" if parsed.path.ends_with("/upload") => {
            let (fields, file) = multipart::parse(content_type, &body)
                .map_err(|text| ApiError::new(Layer::Http, 501, text))?;
            (parsed.params, parsed.upload) = (fields, Some(file));
        }
        "" | "application/x-www-form-urlencoded" | "application/json" if body.len() > limit => {
            return refuse(501, "for data too large".into());
        }
        "" | "application/x-www-form-urlencoded" => parsed.params = form(&String::from_utf8_lossy(&body)),
        "application/json" => match serde_json::from_slice(&body) {
            Ok(Value::Object(fields)) => parsed.params = fields.into_iter().filter_map(json_field).collect(),
            _ => return refuse(500, "malformed JSON string".into()),
        },
        _ => return refuse(506, format!("upload 'Content-Type '{content_type}' not implemented")),
    }
    Ok(())
}

fn json_field((name, value): (String, Value)) -> Option<(String, Vec<String>)> {
    match value {
        Value::Null => None,
        Value::Array(items) => Some((name, items.iter().map(scalar_text).collect())),
        scalar => Some((name, vec![scalar_text(&scalar)])),
    }
}

/// Proxmox's reading: `;` separates too, a second `=` ends the value, and an empty value is none.
fn form(text: &str) -> Values {
    let mut values = Values::new();
    for pair in text.split(['&', ';']) {
        let mut parts = pair.split('=').map(|part| decode(&part.replace('+', " ")));
        if let (Some(name), Some(value)) = (parts.next(), parts.next().filter(|value| !value.is_empty())) {
            values.entry(name).or_default().push(value);
        }
    }
    values
}

pub(super) fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

pub(super) fn respond(result: ApiResult<Value>, version: Version) -> http::Response<Bytes> {
    let error = match result {
        Ok(body) => return json_response(&body),
        Err(error) => error,
    };
    let text_in_body = version > Version::V8Early;
    let mut response = match error.layer {
        Layer::Handler => {
            let mut body = json!({"data": null});
            if text_in_body {
                // The text for an unknown route is the only one that does not come from a `die`.
                let end = if error.status == 501 { "" } else { "\n" };
                body["message"] = format!("{}{end}", error.message).into();
            }
            if !error.parameters.is_empty() {
                body["errors"] = json!(error.parameters);
            }
            json_response(&body)
        }
        Layer::Proxy { retry_after } => return proxy_page(error.status, retry_after),
        Layer::Http if text_in_body => http::Response::new(error.message.clone().into()),
        Layer::Http | Layer::Front => http::Response::default(),
    };
    *response.status_mut() = StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    if let Ok(phrase) = ReasonPhrase::try_from(error.message.lines().next().unwrap_or_default().to_owned()) {
        response.extensions_mut().insert(phrase);
    }
    response
}

fn proxy_page(status: u16, retry_after: Option<u64>) -> http::Response<Bytes> {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    let mut response = http::Response::new(format!("<html><body><h1>{status}</h1></body></html>").into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/html"));
    response.headers_mut().extend(retry_after.map(|seconds| (RETRY_AFTER, seconds.into())));
    response
}

fn json_response(body: &Value) -> http::Response<Bytes> {
    let mut response = http::Response::new(body.to_string().into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json;charset=UTF-8"));
    response
}
