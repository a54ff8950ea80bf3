//! Who may connect, and what each caller may do.
//!
//! Nodes prove themselves to each other by certificates, and clients by tokens. A token has a name, and
//! lists the prefixes of the topics and groups that it may use. A node with no tokens lets every caller do
//! everything.
//!
//! Tokens can be revoked while a connection stays open, so a connection never holds rights. A port only
//! finds out who is calling, which is a [`Caller`]. Each request then asks [`Security`] what that caller
//! may do at present, and checks one [`Right`] of the answer:
//!
//! ```text
//! security.access(&caller)?.require(Right::Append("orders"))?
//! ```
//!
//! A call that waits for long also races [`Security::revocation`]. The [`Reloader`] keeps the certificates
//! and tokens the same as their files. No secret, and no line of a file that may hold one, is ever logged.

mod certificates;
mod reload;
mod tls;
mod tokens;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
pub use certificates::PEER_NAME;
pub(crate) use certificates::is_peer;
use parking_lot::{Mutex, RwLock};
pub use reload::Reloader;
pub(crate) use tls::Tls;
pub use tokens::{Caller, Right};
use tokens::{Grant, Tokens, WRONG_TOKEN};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::config::sources::read_text;
use crate::error::Error;

/// The certificates and tokens in force. Ask again for each use, since the [`Reloader`] replaces them.
#[derive(Default)]
pub struct Security {
    tls: RwLock<Option<Arc<Tls>>>,
    tokens: watch::Sender<Option<Tokens>>,
    is_outdated: AtomicBool,
    throwaway_tls: Mutex<Option<TlsAcceptor>>,
}

/// What one caller may do at one moment. With no grant, it may do everything.
pub struct Access(Option<Arc<Grant>>);

impl Security {
    /// Whether older certificates or tokens are in force, because their files cannot be loaded.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Ordering::Relaxed)
    }

    pub fn tls(&self) -> Option<Arc<Tls>> {
        self.tls.read().clone()
    }

    /// TLS for a node without certificates, made when it is first needed.
    pub(crate) fn throwaway_tls(&self) -> Result<TlsAcceptor> {
        let mut kept = self.throwaway_tls.lock();
        let acceptor = kept.take().map_or_else(tls::throwaway, Ok)?;
        Ok(kept.insert(acceptor).clone())
    }

    /// The caller who names a token, and shows the HMAC-SHA1 of `text` under that token's secret.
    /// With a wrong signature, the caller is one with a wrong token.
    pub fn signer(&self, name: &str, text: &[u8], signature: &[u8]) -> Caller {
        let tokens = self.tokens.borrow();
        let signer = tokens.as_ref().and_then(|tokens| tokens.signer(name, text, signature));
        signer.unwrap_or(Caller::from_token(WRONG_TOKEN))
    }

    pub fn access(&self, caller: &Caller) -> Result<Access, Error> {
        let Some(tokens) = &*self.tokens.borrow() else { return Ok(Access(None)) };
        let grant = match caller {
            Caller::Peer => return Ok(Access(None)),
            Caller::Anonymous => None,
            Caller::Token(hash) => tokens.grant(hash),
        };
        let grant = grant.ok_or(Error::Unauthenticated { has_token: caller.has_token() })?;
        Ok(Access(Some(grant)))
    }

    /// Waits until the tokens in force no longer pass `check` for the caller, and returns the refusal.
    /// A call that waits for long races this wait, so that the call ends when its token does.
    pub async fn revocation(
        &self,
        caller: &Caller,
        check: impl Fn(&Access) -> Result<(), Error>,
    ) -> Error {
        let mut tokens = self.tokens.subscribe();
        loop {
            if let Err(refusal) = self.access(caller).and_then(|access| check(&access)) {
                return refusal;
            }
            tokens.changed().await.expect("the sender is borrowed");
        }
    }
}

impl Access {
    /// `None` if the node has no tokens.
    pub fn token_name(&self) -> Option<&str> {
        self.0.as_ref().map(|grant| &*grant.name)
    }

    /// What [`Security::signer`] takes for this token's signature, on any node.
    pub fn sign(&self, text: &[u8]) -> Option<Vec<u8>> {
        self.0.as_ref()?.sign(text)
    }

    pub fn allows(&self, right: Right<'_>) -> bool {
        self.0.as_ref().is_none_or(|grant| grant.allows(right))
    }

    /// Whether the token's `groups` name a group or subscription, whoever has made it.
    pub fn lists_group(&self, group: &str) -> bool {
        self.0.as_ref().is_none_or(|grant| grant.lists_group(group))
    }

    /// Whether a group's position in a topic may be shown to the caller.
    pub fn shows_position(&self, group: &str, topic: &str) -> bool {
        (self.allows(Right::Read(topic)) && self.allows(Right::Group(group)))
            || self.allows(Right::Admin)
    }

    pub fn require(&self, right: Right<'_>) -> Result<(), Error> {
        let Some(grant) = self.0.as_ref().filter(|grant| !grant.allows(right)) else {
            return Ok(());
        };
        let action = match right {
            Right::Append(topic) => format!("append to topic {topic:?}"),
            Right::Read(topic) => format!("read topic {topic:?}"),
            Right::See(topic) => format!("use topic {topic:?}"),
            Right::Group(group) | Right::Join(group) => format!("use group {group:?}"),
            Right::Admin => "administer the cluster".to_owned(),
        };
        Err(Error::PermissionDenied { token_name: grant.name.clone(), action })
    }
}

/// Reads a file of keys or tokens, and warns if every user could.
fn read_secret(path: &Path) -> Result<String> {
    let read = read_text(path).and_then(|text| Ok((text, path.metadata()?)));
    let (text, metadata) = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        metadata.is_file() || !text.is_empty(),
        "cannot read {}: it is no regular file, and has nothing left",
        path.display()
    );
    let readable_by_others = 0o004;
    if metadata.permissions().mode() & readable_by_others != 0 {
        tracing::warn!(file = %path.display(), "every user can read this secret: chmod it to 600");
    }
    Ok(text)
}
