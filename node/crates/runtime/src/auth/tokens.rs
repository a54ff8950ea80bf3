//! Bearer tokens and their rights. Only hashes and signing keys are kept, so there is no secret here to log.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use ring::digest::{SHA256, digest};
use ring::hmac;
use serde::Deserialize;
use subtle::{ConditionallySelectable, ConstantTimeEq};

use crate::config::sources::line_of;

const MIN_SECRET_BYTES: usize = 16;
/// Too short for any secret. It stands for credentials that were shown and are not valid.
pub(super) const WRONG_TOKEN: &[u8] = b"";

type Hash = [u8; 32];

fn hash(secret: &[u8]) -> Hash {
    let digest = digest(&SHA256, secret);
    std::array::from_fn(|index| digest.as_ref()[index])
}

/// Who a call comes from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    Anonymous,
    /// A client that showed a token, which may be a wrong one.
    Token(Hash),
    /// Another node, on the peer port. That node has checked the rights of the client that it acts for.
    Peer,
}

impl Caller {
    /// From the value of the header `authorization`, if there is one.
    pub fn from_authorization(value: Option<&[u8]>) -> Self {
        let Some(value) = value else { return Self::Anonymous };
        let token = match value.split_at_checked("Bearer ".len()) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"Bearer ") => token.trim_ascii(),
            _ => WRONG_TOKEN,
        };
        Self::from_token(token)
    }

    pub fn from_token(token: &[u8]) -> Self {
        Self::Token(hash(token))
    }

    pub fn has_token(&self) -> bool {
        matches!(self, Self::Token(_))
    }
}

#[derive(Clone, Copy)]
pub enum Right<'a> {
    Append(&'a str),
    /// Also to keep a group's position in the topic.
    Read(&'a str),
    /// To know of the topic, and where it ends. Any other right to the topic gives this one.
    See(&'a str),
    /// To keep positions under this name, in the topics that the caller may read.
    Group(&'a str),
    /// To be a member of the group. The caller must also have the right to read some topic.
    Join(&'a str),
    Admin,
}

/// One `[[token]]` of the file. Its lists hold prefixes of names.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Grant {
    pub(super) name: String,
    /// Emptied once it has been hashed.
    secret: String,
    #[serde(default)]
    append: Vec<String>,
    #[serde(default)]
    read: Vec<String>,
    /// With none, the token may make any group, and use the groups that it has made.
    #[serde(default)]
    groups: Vec<String>,
    #[serde(default)]
    admin: bool,
    #[serde(skip)]
    signing_key: Option<hmac::Key>,
}

fn covers(prefixes: &[String], name: &str) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

impl Grant {
    pub(super) fn sign(&self, text: &[u8]) -> Option<Vec<u8>> {
        Some(hmac::sign(self.signing_key.as_ref()?, text).as_ref().to_vec())
    }

    pub(super) fn lists_group(&self, group: &str) -> bool {
        covers(&self.groups, group)
    }

    pub(super) fn allows(&self, right: Right<'_>) -> bool {
        match right {
            Right::Append(topic) => covers(&self.append, topic),
            Right::Read(topic) => covers(&self.read, topic),
            Right::See(topic) => {
                self.admin || covers(&self.append, topic) || covers(&self.read, topic)
            }
            Right::Group(group) => self.groups.is_empty() || covers(&self.groups, group),
            Right::Join(group) => !self.read.is_empty() && self.allows(Right::Group(group)),
            Right::Admin => self.admin,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// Removing the last token must revoke it, so a file with none is no mistake.
    #[serde(default)]
    token: Vec<Grant>,
}

pub(super) struct Tokens(Vec<(Hash, Arc<Grant>)>);

impl Tokens {
    pub(super) fn load(path: &Path) -> Result<Self> {
        Self::parse(&super::read_secret(path)?)
            .with_context(|| format!("bad tokens in {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        // The parser's own error would quote the line, which may hold a secret.
        let file: File = toml::from_str(text).map_err(|error| {
            let line = line_of(text, &error);
            anyhow!(
                "line {line}: each [[token]] has a name and a secret, and may have lists of \
                 prefixes as append, read and groups, and admin = true"
            )
        })?;
        if file.token.is_empty() {
            tracing::warn!("auth.tokens lists no token, so every client is refused");
        }
        let mut tokens = Vec::<(Hash, Arc<Grant>)>::new();
        for mut grant in file.token {
            let secret = std::mem::take(&mut grant.secret);
            let name = &grant.name;
            let is_fit = secret.len() >= MIN_SECRET_BYTES
                && secret.bytes().all(|byte| byte.is_ascii_graphic());
            ensure!(
                is_fit,
                "the secret of {name:?} must be {MIN_SECRET_BYTES} or more ASCII characters, with no space"
            );
            let hash = hash(secret.as_bytes());
            ensure!(
                tokens.iter().all(|(other, _)| *other != hash),
                "{name:?} has an earlier token's secret"
            );
            let mut prefixes = grant.append.iter().chain(&grant.read).chain(&grant.groups);
            if prefixes.any(|prefix| prefix.ends_with('*')) {
                tracing::warn!(token = %name, "a * in a prefix is no wildcard: \"\" covers every topic");
            }
            grant.signing_key =
                Some(hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.as_bytes()));
            tokens.push((hash, Arc::new(grant)));
        }
        Ok(Self(tokens))
    }

    pub(super) fn signer(&self, name: &str, text: &[u8], signature: &[u8]) -> Option<Caller> {
        let has_signed = |grant: &Grant| {
            grant.signing_key.as_ref().is_some_and(|key| hmac::verify(key, text, signature).is_ok())
        };
        let mut named = self.0.iter().filter(|(_, grant)| grant.name == name);
        named.find(|(_, grant)| has_signed(grant)).map(|(hash, _)| Caller::Token(*hash))
    }

    /// The search takes the same time whichever token matches, and however nearly.
    pub(super) fn grant(&self, presented: &Hash) -> Option<Arc<Grant>> {
        let mut found = u64::MAX;
        for (slot, (hash, _)) in (0..).zip(&self.0) {
            found.conditional_assign(&slot, hash.ct_eq(presented));
        }
        self.0.get(found as usize).map(|(_, grant)| grant.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named_without_its_secret() {
        for (rest, expected) in [
            ("secret = hunter2hunter2hunter2", "line 3"),
            ("secret = 'hunter2hunter2hunter2'\nadmin = 'hunter2'", "line 4"),
            ("hunter2 = 'x'", "line 3"),
            ("secret = 'hunter2'", "16 or more"),
            (
                "secret = 'hunter2hunter2hunter2'\n[[token]]\nname = 'b'\nsecret = 'hunter2hunter2hunter2'",
                "earlier token's",
            ),
        ] {
            let file = format!("[[token]]\nname = 'a'\n{rest}");
            let error = format!("{:#}", Tokens::parse(&file).err().unwrap());
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
