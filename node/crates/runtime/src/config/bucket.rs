//! The settings that say where the bucket is. Its keys are no settings: they come from the environment.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::str::FromStr;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BucketConfig {
    /// `None` if the cluster has no bucket.
    pub url: Option<BucketUrl>,
    /// `None` for Amazon's own store.
    pub endpoint: Option<Endpoint>,
    pub region: Option<String>,
    /// Whether the cloud's metadata service may be asked for keys.
    pub instance_credentials: bool,
}

impl BucketConfig {
    pub(super) fn check(&self) -> Result<(), String> {
        match (&self.url, &self.endpoint) {
            (None, Some(_)) => {
                Err("bucket.endpoint needs bucket.url, as s3://BUCKET/PREFIX".into())
            }
            (Some(BucketUrl::Folder(_)), Some(_)) => {
                Err("bucket.endpoint is only for an s3:// bucket.url: set it to none".into())
            }
            _ => Ok(()),
        }
    }
}

/// A prefix or a path is taken as it is written, with no percent-decoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BucketUrl {
    /// The prefix may be empty, and has no slash at either end.
    S3 { bucket: String, prefix: String },
    /// A folder that all nodes share.
    Folder(PathBuf),
}

impl FromStr for BucketUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Some(path) = text.strip_prefix("file://") {
            if !path.starts_with('/') {
                return Err("write a whole path after three slashes, as file:///mnt/share".into());
            }
            return Ok(Self::Folder(PathBuf::from(path).components().collect()));
        }
        refuse_credentials(text)?;
        let location = text.strip_prefix("s3://").ok_or(
            "write s3://BUCKET/PREFIX or file:///PATH. A store's address goes in bucket.endpoint",
        )?;
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        if !is_name(bucket) {
            return Err(
                "a bucket's name has only letters, digits, dots, hyphens and underscores. \
                        A store's address goes in bucket.endpoint"
                    .into(),
            );
        }
        let prefix = prefix.trim_end_matches('/');
        let is_folder = |part: &str| !matches!(part, "" | "." | "..");
        let is_path = prefix.split('/').all(is_folder) && !prefix.contains(char::is_control);
        if !prefix.is_empty() && !is_path {
            return Err("the prefix may have no //, no . or .., and no control character".into());
        }
        Ok(Self::S3 { bucket: bucket.to_owned(), prefix: prefix.to_owned() })
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(out, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(out, "s3://{bucket}/{prefix}"),
            Self::Folder(path) => write!(out, "file://{}", path.display()),
        }
    }
}

/// The address of a store: `http://` or `https://`, a host, and perhaps a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub has_tls: bool,
    /// In its shortest form, since a signature covers that form and the `Host` header must match it.
    authority: String,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const ADVICE: &str = "write https://HOST, or http://HOST:PORT for a store without TLS";
        refuse_credentials(text)?;
        let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let (has_tls, authority) = match text.split_once("://") {
            Some(("https", authority)) => (true, authority),
            Some(("http", authority)) => (false, authority),
            _ => return Err(ADVICE.into()),
        };
        if authority.contains('/') {
            return Err("it may have no path. The bucket's name goes in bucket.url".into());
        }
        let default_port: u16 = if has_tls { 443 } else { 80 };
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host, port.parse().map_err(|_| ADVICE)?),
            _ => (authority, default_port),
        };
        let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(address) => format!("[{}]", address.parse::<Ipv6Addr>().map_err(|_| ADVICE)?),
            None if is_name(host) => host.to_owned(),
            None => return Err(ADVICE.into()),
        };
        let authority = if port == default_port { host } else { format!("{host}:{port}") };
        Ok(Self { has_tls, authority })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}://{}", if self.has_tls { "https" } else { "http" }, self.authority)
    }
}

pub(super) fn region(text: &str) -> Result<String, String> {
    let region = Some(text.trim()).filter(|region| is_name(region));
    region.map(str::to_owned).ok_or_else(|| "write a region such as eu-west-1".to_owned())
}

/// Whether `text` can be a part of a host's name.
fn is_name(text: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    text.len() <= 255
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(is_allowed)
}

/// A secret may have a slash, so the whole text is searched, and not only the host's part.
fn refuse_credentials(text: &str) -> Result<(), String> {
    if text.contains(['@', '?']) {
        return Err("it may have no credentials and no query. \
                    Give keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            .into());
    }
    Ok(())
}
