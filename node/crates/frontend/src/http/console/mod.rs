//! The console: pages that show the cluster, and change nothing.
//!
//! Each page calls the broker as its visitor, so it shows just what that token's own client could ask for. Where
//! an operator would want a button, the page shows the command that does the job.
//!
//! The pages show records, which any producer may have written, so no value is trusted. maud escapes every
//! value, the pages have no script and no outside asset, and their content security policy allows none. A record
//! is cut to a preview, so that no record makes a page large.

mod browse;
mod consumers;
mod layout;
mod records;
mod session;
mod status;
mod topics;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, FromRequestParts};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{StatusCode, Uri, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use layout::{Page, Section};
use maud::html;
use raftlog_broker::Broker;
use raftlog_proto::Reason;
use raftlog_runtime::auth::Caller;
use raftlog_runtime::error::Error;
use raftlog_runtime::net::Meter;

const MAX_FORM_BYTES: usize = 16 << 10;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; \
                      form-action 'self'; base-uri 'none'";

pub fn routes() -> Router<Arc<Broker>> {
    Router::new()
        .route("/", get(status::front_page))
        .route("/topics", get(topics::list))
        .route("/topics/", get(topics::list))
        .route("/topics/{*name}", get(topics::by_path))
        .route("/topic", get(topics::by_query))
        .route("/record", get(records::page))
        .route("/groups", get(consumers::groups))
        .route("/subscriptions", get(consumers::subscriptions))
        .route("/subscription", get(consumers::subscription))
        .route("/sign-in", post(session::sign_in))
        .route("/sign-out", post(session::sign_out))
        .fallback(no_such_page)
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
}

async fn no_such_page(visit: Visit) -> Response {
    let body = html! { h1 { "Not Found" } p class="problem" { "There is no such page." } };
    let page = Page::new(Section::None, "Not Found", body);
    visit.answer(Ok(Page { status: StatusCode::NOT_FOUND, ..page }))
}

/// One request for a page.
struct Visit {
    broker: Arc<Broker>,
    caller: Caller,
    uri: Uri,
    meter: Arc<Meter>,
}

impl FromRequestParts<Arc<Broker>> for Visit {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(
        parts: &mut Parts,
        broker: &Arc<Broker>,
    ) -> Result<Self, Self::Rejection> {
        let is_on_loopback_only =
            !broker.node().config().insecure && broker.node().security().tls().is_none();
        let is_open = broker.authenticate(&Caller::Anonymous).is_ok();
        if is_on_loopback_only && is_open && parts.uri.path() != "/" && !names_this_machine(parts) {
            let advice =
                "open the console as localhost, or by its IP address: this node has no tokens\n";
            return Err((StatusCode::FORBIDDEN, advice));
        }
        let caller = match super::caller_of(&parts.headers) {
            Caller::Anonymous => session::caller_of(broker, &parts.headers),
            caller => caller,
        };
        let meter =
            parts.extensions.get().cloned().ok_or((StatusCode::INTERNAL_SERVER_ERROR, ""))?;
        Ok(Self { broker: broker.clone(), caller, uri: parts.uri.clone(), meter })
    }
}

/// Any web site can point a name of its own at loopback, and its scripts could then read the records.
fn names_this_machine(parts: &Parts) -> bool {
    parts.headers.get(header::HOST).is_none_or(|host| {
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let host = authority.host();
            host == "localhost" || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok()
        })
    })
}

impl Visit {
    fn answer(&self, page: Result<Page, Error>) -> Response {
        let page = page.unwrap_or_else(|error| self.error_page(&error));
        let access = self.broker.authenticate(&self.caller).ok();
        let token_name = access.as_ref().and_then(|access| access.token_name());
        let document = page.render(&self.broker.node().config().name, token_name);
        let headers =
            [(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-store")];
        let mut response =
            (page.status, headers, Html(self.meter.until_sent(document.into()))).into_response();
        if page.status == StatusCode::UNAUTHORIZED {
            let challenge = header::HeaderValue::from_static("Bearer");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }

    fn error_page(&self, error: &Error) -> Page {
        if error.reason() == Reason::Unauthenticated {
            let this_page = self.uri.path_and_query().map_or("/", |path| path.as_str());
            let problem = None;
            return session::form(this_page, problem);
        }
        let status = status_of(error);
        let title = status.canonical_reason().unwrap_or_default();
        let body = html! { h1 { (title) } p class="problem" { (error) } };
        Page { status, ..Page::new(Section::None, title, body) }
    }
}

/// The console's only mapping from the broker's errors. An unknown visitor gets the sign-in form instead.
fn status_of(error: &Error) -> StatusCode {
    match error.reason() {
        Reason::PermissionDenied => StatusCode::FORBIDDEN,
        Reason::TopicNotFound | Reason::SubscriptionNotFound | Reason::OffsetOutOfRange => {
            StatusCode::NOT_FOUND
        }
        Reason::InvalidRequest | Reason::TooLarge => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}
