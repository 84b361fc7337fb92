//! One call to Proxmox, and how it is put into HTTP.

use std::fmt;

use bytes::Bytes;
use http::{HeaderValue, Method, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use super::{Credentials, Host, VmRef, limits::Lane, login};

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// One call. Arguments fill the route's placeholders in order, and are escaped.
#[derive(Clone)]
pub struct Request {
    pub(super) method: Method,
    pub(super) route: &'static str,
    pub(super) path: String,
    pub(super) host: Option<Host>,
    pub(super) lane: Lane,
    pub(super) params: Vec<(String, String)>,
    /// The one URL to send it to, by its index in the credentials.
    pub(super) url: Option<usize>,
    is_proof: bool,
    body: Option<(String, Bytes)>,
}

impl Request {
    pub fn new(method: Method, route: &'static str) -> Self {
        Self {
            lane: if method == Method::GET { Lane::Api } else { Lane::Urgent },
            method,
            route,
            path: route.into(),
            host: None,
            params: Vec::new(),
            url: None,
            is_proof: false,
            body: None,
        }
    }

    pub fn get(route: &'static str) -> Self {
        Self::new(Method::GET, route)
    }

    pub fn post(route: &'static str) -> Self {
        Self::new(Method::POST, route)
    }

    pub fn arg(mut self, value: impl fmt::Display) -> Self {
        // A value cannot be taken for a later placeholder, since its braces are escaped.
        if let (Some(open), Some(close)) = (self.path.find('{'), self.path.find('}')) {
            self.path.replace_range(
                open..=close,
                &utf8_percent_encode(&value.to_string(), PATH_SEGMENT).to_string(),
            );
        }
        self
    }

    pub fn host(self, host: &Host) -> Self {
        Self { host: Some(host.clone()), ..self }.arg(host)
    }

    pub fn vm(self, vm: &VmRef) -> Self {
        self.host(&vm.host).arg(vm.vmid)
    }

    pub fn param(mut self, key: &str, value: impl fmt::Display) -> Self {
        self.params.push((key.to_owned(), value.to_string()));
        self
    }

    pub fn param_if(self, key: &str, value: Option<impl fmt::Display>) -> Self {
        value.into_iter().fold(self, |request, value| request.param(key, value))
    }

    pub(super) fn params<'a>(self, params: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        params.into_iter().fold(self, |request, (key, value)| request.param(key, value))
    }

    pub(super) fn body(self, content_type: impl Into<String>, body: impl Into<Bytes>) -> Self {
        Self { body: Some((content_type.into(), body.into())), ..self }
    }

    pub(super) fn lane(self, lane: Lane) -> Self {
        Self { lane, ..self }
    }

    pub(super) fn only_to(self, url: Option<usize>) -> Self {
        Self { url, ..self }
    }

    /// Marks a read whose answer is worthless if it comes from an old view of the cluster.
    pub(super) fn for_proof(self) -> Self {
        Self { is_proof: true, ..self }
    }

    pub(super) fn is_read(&self) -> bool {
        self.method == Method::GET
    }

    /// A call to a guest changes nothing in Proxmox, and works without quorum.
    pub(super) fn needs_quorum(&self) -> bool {
        self.is_proof || (!self.is_read() && !self.is_for_guest())
    }

    pub(super) fn is_for_guest(&self) -> bool {
        matches!(self.lane, Lane::Agent | Lane::SilentAgent)
    }

    pub(super) fn to_http(
        &self,
        base: &Url,
        credentials: &Credentials,
    ) -> http::Result<http::Request<Bytes>> {
        let mut builder = http::Request::builder().method(&self.method);
        for (name, value) in login::headers(credentials) {
            let mut value = HeaderValue::try_from(value)?;
            value.set_sensitive(true);
            builder = builder.header(name, value);
        }
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.params).finish();
        let uri = format!("{base}{}", self.path);
        // Proxmox refuses a body on GET and DELETE.
        if self.is_read() || self.method == Method::DELETE {
            return builder
                .uri(if form.is_empty() { uri } else { format!("{uri}?{form}") })
                .body(Bytes::new());
        }
        let (content_type, body) =
            self.body.clone().unwrap_or_else(|| ("application/x-www-form-urlencoded".into(), form.into()));
        builder
            .uri(uri)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::CONTENT_LENGTH, body.len())
            .body(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn http(request: Request) -> http::Request<Bytes> {
        let credentials = Credentials::parse(|key| match key {
            "url" => Some("pve".into()),
            "token" | "secret" => Some("a@pve!b".into()),
            _ => None,
        })
        .unwrap();
        request.to_http(&credentials.urls[0], &credentials).unwrap()
    }

    #[test]
    fn text_stays_text_in_paths_queries_and_forms() {
        let delete = http(
            Request::new(Method::DELETE, "/a/{x}/{y}").arg("../{y}?").arg("s:iso/b.iso").param("k", "1&2"),
        );
        assert_eq!(delete.uri(), "https://pve:8006/api2/json/a/..%2F%7By%7D%3F/s%3Aiso%2Fb.iso?k=1%262");
        assert!(delete.body().is_empty());
        assert_eq!(http(Request::post("/a").param("tags", "a;b=c")).body(), "tags=a%3Bb%3Dc");
    }
}
