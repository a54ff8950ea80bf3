//! Signing in to the console.
//!
//! The cookie has the token's name, the session's end, and the token's signature of that end. So every node can
//! check the cookie, no node keeps anything, and the session ends when its token is revoked. The cookie does not
//! hold the token itself, so it opens only the console.

use axum::Form;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use raftlog_broker::Broker;
use raftlog_runtime::auth::Caller;
use serde::Deserialize;

use crate::http::console::Visit;
use crate::http::console::layout::{Page, Section};

const SESSION_SECONDS: i64 = 12 * 3600;

/// A browser shares a host's cookies between all its ports, so each cluster's cookie has its own name.
fn cookie_name(broker: &Broker) -> String {
    let cluster_id = broker.node().cluster().map(|cluster| cluster.id.to_string());
    format!("raftlog_session_{}", cluster_id.unwrap_or_default())
}

/// RocketMQ's clients sign the value of a header with the same key. No header has a newline.
fn signed_text(end_ms: i64) -> String {
    format!("console session\n{end_ms}")
}

/// A cookie whose session has ended, or whose token has been revoked, is ignored.
pub fn caller_of(broker: &Broker, headers: &HeaderMap) -> Caller {
    let own_name = cookie_name(broker);
    let signer = |cookie: &[u8]| {
        let value =
            str::from_utf8(cookie).ok()?.trim().strip_prefix(&own_name)?.strip_prefix('=')?;
        let [name, end_ms, signature] = Vec::from_iter(value.split('.')).try_into().ok()?;
        let end_ms = end_ms.parse().ok().filter(|&end_ms| end_ms > broker.env().unix_ms())?;
        let name = String::from_utf8(hex::decode(name).ok()?).ok()?;
        let text = signed_text(end_ms);
        Some(broker.node().security().signer(&name, text.as_bytes(), &hex::decode(signature).ok()?))
    };
    // The header also has other programs' cookies, which may be any bytes.
    let lines = headers.get_all(header::COOKIE).iter();
    let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    let mut signers = cookies.filter_map(signer);
    signers.find(|caller| broker.authenticate(caller).is_ok()).unwrap_or(Caller::Anonymous)
}

/// `next` is where to go afterwards.
pub fn form(next: &str, problem: Option<&str>) -> Page {
    let body = html! {
        h1 { "Sign in" }
        p { "The console shows what your token may see. " code { "raftlog certs" } " put the first one in admin.token." }
        @if let Some(problem) = problem { p class="problem" { (problem) } }
        form class="filter" method="post" action="/sign-in" {
            label { "Token" input type="password" name="token" size="48" required autofocus; }
            input type="hidden" name="next" value=(next);
            button { "Sign in" }
        }
    };
    Page { status: StatusCode::UNAUTHORIZED, ..Page::new(Section::None, "Sign in", body) }
}

#[derive(Deserialize)]
pub struct SignIn {
    token: String,
    #[serde(default)]
    next: String,
}

pub async fn sign_in(visit: Visit, Form(SignIn { token, next }): Form<SignIn>) -> Response {
    let next = if is_own_path(&next) { &next } else { "/topics" };
    let Ok(access) = visit.broker.authenticate(&Caller::from_token(token.trim().as_bytes())) else {
        return visit.answer(Ok(form(next, Some("The token is not one that this node knows."))));
    };
    let end_ms = visit.broker.env().unix_ms() + 1000 * SESSION_SECONDS;
    let name = hex::encode(access.token_name().unwrap_or_default());
    let signature = hex::encode(access.sign(signed_text(end_ms).as_bytes()).unwrap_or_default());
    redirect(&visit, next, &format!("{name}.{end_ms}.{signature}"), SESSION_SECONDS)
}

pub async fn sign_out(visit: Visit) -> Response {
    let no_session = "";
    let seconds = 0;
    redirect(&visit, "/", no_session, seconds)
}

fn redirect(visit: &Visit, to: &str, session: &str, seconds: i64) -> Response {
    let secure = if visit.broker.node().security().tls().is_some() { "; Secure" } else { "" };
    let name = cookie_name(&visit.broker);
    let cookie =
        format!("{name}={session}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{secure}");
    ([(header::SET_COOKIE, cookie)], Redirect::to(to)).into_response()
}

/// To a browser, `//host` and `/\host` name another site.
fn is_own_path(path: &str) -> bool {
    path.strip_prefix('/').is_some_and(|rest| !rest.starts_with(['/', '\\']))
        && path.bytes().all(|byte| byte.is_ascii_graphic())
}
