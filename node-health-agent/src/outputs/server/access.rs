//! Who may use a listener: its TLS identity, client CA and bearer token, read again as they rotate.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use node_health_query::credentials::{self, Token};
use rustls::ServerConfig;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use subtle::ConstantTimeEq;

/// The files are read when a client comes, at most this often. So an idle agent does nothing,
/// and no kind of rename or symlink swap can be missed.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// After this a client is served with the old keys. A kubelet's probe waits 1 s.
const READ_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
pub struct Access {
    /// Serve --listen over TLS, with `tls.crt` and `tls.key` from this folder
    #[arg(long, value_name = "FOLDER", requires = "listen")]
    pub tls_cert: Option<PathBuf>,
    /// Require a client certificate signed by this CA (a file, or a folder with `ca.crt`)
    #[arg(long, value_name = "PATH", requires = "tls_cert")]
    pub tls_client_ca: Option<PathBuf>,
    /// Require the bearer token in this file (or in `token` in this folder)
    #[arg(long, value_name = "PATH", requires = "listen")]
    pub bearer_token: Option<PathBuf>,
}

impl Access {
    fn token(&self) -> Result<Option<Arc<Token>>> {
        let token = self.bearer_token.as_deref().map(Token::read).transpose();
        Ok(token.context("bearer token")?.map(Arc::new))
    }

    /// With `anonymous`, the handshake succeeds without a client certificate, though never with a bad one.
    fn tls(&self, anonymous: bool) -> Result<Option<Arc<ServerConfig>>> {
        let Some(folder) = &self.tls_cert else {
            ensure!(
                self.tls_client_ca.is_none(),
                "a client CA needs a TLS certificate"
            );
            return Ok(None);
        };
        let identity = credentials::identity(folder).and_then(|identity| {
            identity.keys_match().map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => anyhow!("tls.key does not match tls.crt"),
                other => anyhow!("tls.crt: {other}"),
            })?;
            Ok(SingleCertAndKey::from(identity))
        });
        let identity = identity.with_context(|| format!("TLS certificate {}", folder.display()))?;
        let clients = match &self.tls_client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let roots = credentials::authorities(path)
                    .and_then(credentials::root_store)
                    .with_context(|| format!("client CA {}", path.display()))?;
                let verifier = WebPkiClientVerifier::builder_with_provider(
                    roots.into(),
                    credentials::provider(),
                );
                if anonymous {
                    verifier.allow_unauthenticated()
                } else {
                    verifier
                }
                .build()?
            }
        };
        let mut config = ServerConfig::builder_with_provider(credentials::provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::new(identity));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        // This config is replaced within a second, and its sessions with it.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Some(Arc::new(config)))
    }
}

#[derive(Clone)]
pub struct Keys {
    pub tls: Option<Arc<ServerConfig>>,
    token: Option<Arc<Token>>,
}

impl Keys {
    pub fn token_matches(&self, headers: &HeaderMap) -> bool {
        let Some(token) = &self.token else {
            return true;
        };
        let given = headers.get(AUTHORIZATION);
        let given = given.and_then(|header| secret(header.as_bytes()));
        (given.zip(secret(token.header().as_bytes())))
            .is_some_and(|(given, wanted)| given.ct_eq(wanted).into())
    }
}

fn secret(header: &[u8]) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"bearer ";
    let (scheme, secret) = header.split_at_checked(SCHEME.len())?;
    scheme
        .eq_ignore_ascii_case(SCHEME)
        .then_some(secret.trim_ascii())
}

/// Holds the last good keys: a rotation caught half-way must neither open nor close the listener.
pub struct Keyring {
    access: Access,
    anonymous: bool,
    state: Mutex<State>,
}

struct State {
    keys: Keys,
    /// `None` during a read, so that a hung mount holds one thread and no more.
    read_at: Option<Instant>,
    /// What was last logged.
    failures: Vec<String>,
}

impl Keyring {
    /// Blocks on the files.
    pub fn load(access: Access, anonymous: bool) -> Result<Arc<Self>> {
        let keys = Keys {
            tls: access.tls(anonymous)?,
            token: access.token()?,
        };
        let state = Mutex::new(State {
            keys,
            read_at: Some(Instant::now()),
            failures: Vec::new(),
        });
        Ok(Arc::new(Self {
            access,
            anonymous,
            state,
        }))
    }

    pub fn wants_client_certificate(&self) -> bool {
        self.access.tls_client_ca.is_some()
    }

    pub async fn keys(self: &Arc<Self>) -> Keys {
        let stale = self
            .state()
            .read_at
            .take_if(|at| at.elapsed() >= FRESH_FOR)
            .is_some();
        if stale && self.access != Access::default() {
            let keyring = self.clone();
            let read = tokio::task::spawn_blocking(move || keyring.reload());
            // A read that outlasts our patience still stores its result.
            let _ = tokio::time::timeout(READ_PATIENCE, read).await;
        }
        self.state().keys.clone()
    }

    fn reload(&self) {
        let (tls, token) = (self.access.tls(self.anonymous), self.access.token());
        let mut state = self.state();
        let results = [
            tls.map(|tls| state.keys.tls = tls),
            token.map(|token| state.keys.token = token),
        ];
        let failures: Vec<_> = (results.into_iter())
            .filter_map(|result| Some(format!("{:#}", result.err()?)))
            .collect();
        for failure in failures
            .iter()
            .filter(|failure| !state.failures.contains(failure))
        {
            tracing::warn!("{failure}; keeping the last good one");
        }
        state.failures = failures;
        state.read_at = Some(Instant::now());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
