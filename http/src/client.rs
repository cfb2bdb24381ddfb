//! Making a call.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use evenkeel_store::{Error, Result};
use reqwest::{Client, RequestBuilder, header::CONTENT_TYPE, redirect::Policy};
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value as Json;

/// The process's client.
pub fn client() -> Result<&'static Client> {
    static CLIENT: LazyLock<Result<Client>> = LazyLock::new(new_client);
    CLIENT.as_ref().map_err(|error| Error::Setup(error.to_string()))
}

/// A client for a runtime that ends before the process does, and would take shared connections with it.
pub fn new_client() -> Result<Client> {
    static ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.into()
    });
    let build = || -> Result<Client, Box<dyn std::error::Error>> {
        #[allow(
            deprecated,
            reason = "sqlx uses ring, and a second cryptography library would double the build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let client = Client::builder()
            .tls_backend_preconfigured(tls.with_root_certificates(ROOTS.clone()).with_no_client_auth())
            // A redirect could carry the credentials to another server.
            .redirect(Policy::none())
            .user_agent(concat!("evenkeel/", env!("CARGO_PKG_VERSION")));
        Ok(client.build()?)
    };
    build().map_err(|error| Error::Setup(format!("cannot set up HTTP: {error}")))
}

/// Gives a request a JSON body.
pub fn with_json(request: RequestBuilder, body: &Json) -> RequestBuilder {
    request.header(CONTENT_TYPE, "application/json").body(body.to_string())
}

/// Sends a request. An answer that will not change is an [`Error::Invalid`], and any other failure an [`Error::Later`].
pub async fn send(request: RequestBuilder, deadline: Duration) -> Result<()> {
    let status =
        request.timeout(deadline).send().await.map_err(|error| Error::Later(failure(error)))?.status();
    match status.as_u16() {
        200..=299 => Ok(()),
        300..=399 => {
            Err(Error::Invalid(format!("the server answered {status}, and redirects are not followed")))
        }
        408 | 409 | 425 | 429 | 500.. => Err(Error::Later(format!("the server answered {status}"))),
        _ => Err(Error::Invalid(format!("the server answered {status}"))),
    }
}

/// Why a call got no answer.
pub fn failure(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    format!("the call failed: {}", causes.last().unwrap_or(&error))
}
