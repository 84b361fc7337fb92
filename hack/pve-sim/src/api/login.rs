//! Tickets: getting one with a password and a second factor, and calling with it.

use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::request::{Request, without_nulls};
use super::wire::Parsed;
use crate::User;
use crate::error::{ApiError, ApiResult, Layer};
use crate::model::{State, Ticket};
use crate::sim::pass;

const LIFETIME: Duration = Duration::from_secs(2 * 3600);

/// The parts of the web interface, the path that decides each, and how the privileges that it uses begin.
const CAPABILITIES: [(&str, &str, &str); 7] = [
    ("access", "/access/groups", "User. Group. Permissions."),
    ("dc", "/", "Sys.Audit Sys.Modify SDN."),
    ("mapping", "/mapping", "Mapping. Permissions."),
    ("nodes", "/nodes", "Sys. Permissions."),
    ("sdn", "/sdn", "SDN. Permissions."),
    ("storage", "/storage", "Datastore. Permissions."),
    ("vms", "/vms", "VM. Permissions."),
];

fn valid<'a>(state: &'a State, ticket: &str) -> Option<&'a Ticket> {
    let ticket = state.accounts.tickets.get(ticket)?;
    (ticket.issued.elapsed() < LIFETIME && state.accounts.is_enabled(&ticket.user)).then_some(ticket)
}

/// The user whose ticket a call carries, or the reason phrase of the refusal.
pub(super) fn holder(parsed: &Parsed, state: &State) -> Result<String, &'static str> {
    let ticket = valid(state, parsed.ticket.as_ref().ok_or("No ticket")?);
    let ticket = ticket.filter(|ticket| !ticket.awaits_second_factor);
    let ticket = ticket.ok_or("permission denied - invalid PVE ticket")?;
    let needs_csrf = parsed.method != "GET" && parsed.upload.is_none();
    if needs_csrf && parsed.csrf.as_ref() != Some(&ticket.csrf) {
        return Err("Permission denied - invalid csrf token");
    }
    Ok(ticket.user.clone())
}

/// Every failure has the same words, so that they do not tell which users exist.
pub(super) async fn create_ticket(request: Request) -> ApiResult<Value> {
    let reply = log_in(&request, &mut request.sim.state());
    if reply.is_none() {
        pass(request.sim.timings().auth_failure).await;
    }
    reply.ok_or_else(|| ApiError::new(Layer::Handler, 401, "authentication failure"))
}

fn log_in(request: &Request, state: &mut State) -> Option<Value> {
    let realm = request.get("realm").map(|realm| format!("@{realm}")).unwrap_or_default();
    let (id, password) = (request.text("username").to_owned() + &realm, request.text("password"));
    let is_challenged = |ticket: &Ticket| ticket.awaits_second_factor && ticket.user == id;
    let challenge =
        request.get("tfa-challenge").map(|ticket| valid(state, ticket).is_some_and(is_challenged));
    let user = state.accounts.users.get_mut(&id).filter(|account| !account.disabled)?.login.as_mut()?;

    let second_factor = match challenge {
        Some(true) if request.get("otp").is_none() => Some(password),
        None if password == user.password => request.get("otp"),
        _ => return None,
    };
    let offer = match second_factor {
        Some(response) => accepts(user, response).then_some(None)?,
        None => offer(user),
    };
    Some(issue(state, id, offer))
}

/// The kinds of second factor that a user has, if any.
fn offer(user: &User) -> Option<Value> {
    let unused = Vec::from_iter(0..user.recovery_keys.len());
    let recovery = (!unused.is_empty()).then_some(unused);
    user.totp.as_ref().map(|_| without_nulls(json!({"totp": true, "recovery": recovery})))
}

/// Checks a second factor, and uses it up if it is a recovery key.
fn accepts(user: &mut User, response: &str) -> bool {
    match response.split_once(':') {
        Some(("totp", code)) => user.totp.as_deref() == Some(code),
        Some(("recovery", key)) => user.recovery_keys.extract_if(.., |known| known == key).count() > 0,
        _ => false,
    }
}

fn issue(state: &mut State, user: String, offer: Option<Value>) -> Value {
    let subject = offer.as_ref().map_or_else(
        || user.clone(),
        |offer| format!("!tfa!{}", utf8_percent_encode(&offer.to_string(), NON_ALPHANUMERIC)),
    );
    // Signatures are in base64, whose characters a careless client mangles.
    let time = state.unix_time();
    let ticket = format!("PVE:{subject}:{time:08X}::{}+/==", state.new_uuid());
    let csrf = format!("{time:08X}:{}+/=", state.new_uuid());

    let mut reply = json!({"username": user, "ticket": ticket, "CSRFPreventionToken": csrf});
    match offer {
        Some(_) => reply["NeedTFA"] = 1.into(),
        None => reply["cap"] = capabilities(state, &user),
    }
    if state.hosts.len() > 1 && state.caller(&user).has("/", &["Sys.Audit"]) {
        reply["clustername"] = "pve-sim".into();
    }
    let issued = Ticket { user, csrf, issued: Instant::now(), awaits_second_factor: offer.is_some() };
    state.accounts.tickets.insert(ticket, issued);
    reply
}

fn capabilities(state: &State, user: &str) -> Value {
    let of_part = |(part, path, starts): (&str, &str, &str)| {
        let held = state.caller(user).privileges_on(path).into_keys();
        let used = held.filter(|privilege| starts.split(' ').any(|start| privilege.starts_with(start)));
        (part.to_owned(), Value::from_iter(used.map(|privilege| (privilege.clone(), 1))))
    };
    CAPABILITIES.into_iter().map(of_part).collect()
}
