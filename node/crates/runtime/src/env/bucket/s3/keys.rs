//! Decides where the keys to a bucket come from.
//!
//! Given no keys, `object_store` asks the cloud's metadata address. So every builder gets a [`Keys`], and
//! the only kind that leads there takes `bucket.instance_credentials`.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};

use crate::env::bucket::Variables;

const ID: &str = "AWS_ACCESS_KEY_ID";
const SECRET: &str = "AWS_SECRET_ACCESS_KEY";
const SESSION_TOKEN: &str = "AWS_SESSION_TOKEN";
const TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const ROLE: &str = "AWS_ROLE_ARN";
const STS_ENDPOINT: &str = "AWS_ENDPOINT_URL_STS";

/// The variables by which ECS and EKS name a container's own metadata service.
const CONTAINER_VARIABLES: [(&str, AmazonS3ConfigKey); 3] = [
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", AmazonS3ConfigKey::ContainerCredentialsRelativeUri),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", AmazonS3ConfigKey::ContainerCredentialsFullUri),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", AmazonS3ConfigKey::ContainerAuthorizationTokenFile),
];

/// In the order in which they are preferred.
pub(super) enum Keys {
    Fixed {
        id: String,
        secret: String,
        session_token: Option<String>,
    },
    /// A token that STS trades for temporary keys.
    WebIdentity {
        token_file: String,
        role: String,
        session_name: Option<String>,
        sts_endpoint: Option<String>,
    },
    /// The container's metadata service if there is one, and otherwise the machine's.
    Instance {
        container: Vec<(AmazonS3ConfigKey, String)>,
    },
}

impl Keys {
    pub(super) fn find(variables: Variables, may_ask_instance: bool) -> Result<Self, String> {
        // Compose passes an unset variable as an empty one, and a secret from a file ends with a newline.
        let get = |name: &str| {
            variables(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        let pair = |first: &str, second: &str| match (get(first), get(second)) {
            (Some(_), None) => Err(format!("{first} is set, so the bucket needs {second} too")),
            (None, Some(_)) => Err(format!("{second} is set, so the bucket needs {first} too")),
            (first, second) => Ok(first.zip(second)),
        };

        if let Some((id, secret)) = pair(ID, SECRET)? {
            let fits_in_header = |text: &str| text.bytes().all(|byte| byte.is_ascii_graphic());
            for name in [ID, SESSION_TOKEN] {
                if get(name).is_some_and(|text| !fits_in_header(&text)) {
                    return Err(format!("{name} has a space or an odd character: copy it again"));
                }
            }
            return Ok(Self::Fixed { id, secret, session_token: get(SESSION_TOKEN) });
        }
        if let Some((token_file, role)) = pair(TOKEN_FILE, ROLE)? {
            let sts_endpoint = get(STS_ENDPOINT);
            if sts_endpoint.as_ref().is_some_and(|endpoint| !endpoint.starts_with("https://")) {
                return Err(format!("{STS_ENDPOINT} must be https://, since it is sent a token"));
            }
            let session_name = get("AWS_ROLE_SESSION_NAME");
            return Ok(Self::WebIdentity { token_file, role, session_name, sts_endpoint });
        }
        if may_ask_instance {
            let container =
                CONTAINER_VARIABLES.into_iter().filter_map(|(name, key)| Some((key, get(name)?)));
            return Ok(Self::Instance { container: container.collect() });
        }
        Err(format!(
            "the bucket has no keys: set {ID} and {SECRET}, or {TOKEN_FILE} and {ROLE}, \
             or turn bucket.instance_credentials on to use the machine's role"
        ))
    }

    pub(super) fn give_to(self, builder: AmazonS3Builder) -> AmazonS3Builder {
        let options = match self {
            Self::Fixed { id, secret, session_token } => vec![
                (AmazonS3ConfigKey::AccessKeyId, Some(id)),
                (AmazonS3ConfigKey::SecretAccessKey, Some(secret)),
                (AmazonS3ConfigKey::Token, session_token),
            ],
            Self::WebIdentity { token_file, role, session_name, sts_endpoint } => vec![
                (AmazonS3ConfigKey::WebIdentityTokenFile, Some(token_file)),
                (AmazonS3ConfigKey::RoleArn, Some(role)),
                (AmazonS3ConfigKey::RoleSessionName, session_name),
                (AmazonS3ConfigKey::StsEndpoint, sts_endpoint),
            ],
            Self::Instance { container } => {
                container.into_iter().map(|(key, value)| (key, Some(value))).collect()
            }
        };
        let given = options.into_iter().filter_map(|(key, value)| Some((key, value?)));
        given.fold(builder, |builder, (key, value)| builder.with_config(key, value))
    }
}
