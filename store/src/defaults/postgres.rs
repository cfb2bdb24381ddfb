//! PostgreSQL, where sqlx always sends a time zone and a date style when it logs in.
//!
//! What a client sends then replaces the server's value even for `RESET`, and only a superuser may read the
//! configuration files. So we log in once more without those two, and note what the server, or its pooler, announces.
//! That login uses sqlx's own sockets and TLS, and so checks certificates as every other connection does.

use std::{
    collections::HashMap,
    io,
    sync::LazyLock,
    time::{Duration, Instant},
};

use fallible_iterator::FallibleIterator;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
    },
    message::{backend::Message, frontend},
};
use sqlx::{
    ConnectOptions, PgConnection,
    postgres::{PgConnectOptions, PgSslMode},
};
use sqlx_core::{
    bytes::BytesMut,
    net::{
        self, Socket, WithSocket,
        tls::{self, CertificateInput, TlsConfig},
    },
};
use url::Url;

use crate::DatabaseUrl;

const OVERRIDDEN: [&str; 2] = ["TimeZone", "DateStyle"];
/// Connections that are opened together share one answer.
const REMEMBERED: Duration = Duration::from_secs(10);

type Settings = Vec<(String, String)>;

static ANSWERS: LazyLock<Mutex<HashMap<String, (Settings, Instant)>>> = LazyLock::new(Mutex::default);

/// The options for a URL, without the start-up parameter of sqlx's that PgBouncer refuses.
pub fn postgres_options(url: &DatabaseUrl) -> sqlx::Result<PgConnectOptions> {
    Ok(url.expose().parse::<PgConnectOptions>()?.extra_float_digits(None).disable_statement_logging())
}

/// Gives a connection the time zone and the date style of a plain client of this URL. PgBouncer carries both along
/// from one transaction to the next.
pub async fn adopt_postgres_defaults(connection: &mut PgConnection, url: &DatabaseUrl) -> sqlx::Result<()> {
    let (names, values): (Vec<_>, Vec<_>) = defaults(url).await?.into_iter().unzip();
    sqlx::query("SELECT set_config(name, value, false) FROM unnest($1, $2) AS settings (name, value)")
        .bind(names)
        .bind(values)
        .execute(connection)
        .await
        .map(drop)
}

async fn defaults(url: &DatabaseUrl) -> sqlx::Result<Settings> {
    ANSWERS.lock().retain(|_, (_, asked)| asked.elapsed() < REMEMBERED);
    if let Some((settings, _)) = ANSWERS.lock().get(url.expose()) {
        return Ok(settings.clone());
    }
    let options = postgres_options(url)?;
    // Only this shows the password and the certificates. It panics on a host or a name that does not fit in a URL.
    let details = options.clone().host("host").username("user").to_url_lossy();
    let settings = Login { options, details }.open().await?;
    ANSWERS.lock().insert(url.expose().into(), (settings.clone(), Instant::now()));
    Ok(settings)
}

struct Login {
    options: PgConnectOptions,
    details: Url,
}

impl Login {
    fn parameter(&self, name: &str) -> Option<String> {
        self.details.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    async fn open(self) -> sqlx::Result<Settings> {
        let port = self.options.get_port();
        let host = self.parameter("hostaddr").unwrap_or_else(|| self.options.get_host().into());
        let folder =
            self.options.get_socket().cloned().or_else(|| host.starts_with('/').then(|| host.clone().into()));
        match folder {
            Some(folder) => net::connect_uds(folder.join(format!(".s.PGSQL.{port}")), Securing(self)).await?,
            None => net::connect_tcp(net::SocketHost::Str(&host), port, Securing(self)).await?,
        }
    }

    fn certificate(&self, name: &str) -> Option<CertificateInput> {
        self.parameter(name).map(|shown| match shown.strip_prefix("file: ") {
            Some(path) => CertificateInput::File(path.into()),
            None => CertificateInput::Inline(shown.into()),
        })
    }
}

/// Starts TLS if the options ask for it, and then logs in.
struct Securing(Login);

impl WithSocket for Securing {
    type Output = sqlx::Result<Settings>;

    async fn with_socket<S: Socket>(self, mut socket: S) -> Self::Output {
        let Self(login) = self;
        let mode = login.options.get_ssl_mode();
        match mode {
            PgSslMode::Disable | PgSslMode::Allow => return login.with_socket(socket).await,
            PgSslMode::Prefer if !tls::available() => return login.with_socket(socket).await,
            _ => tls::error_if_unavailable()?,
        }
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        send(&mut socket, &request).await?;
        let mut answer = [0];
        socket.read(&mut &mut answer[..]).await?;
        match (&answer, mode) {
            (b"S", _) => {}
            (b"N", PgSslMode::Prefer) => return login.with_socket(socket).await,
            _ => return Err(sqlx::Error::Tls("the server does not support TLS".into())),
        }
        let connector = tls::connector(TlsConfig {
            accept_invalid_certs: !matches!(mode, PgSslMode::VerifyCa | PgSslMode::VerifyFull),
            accept_invalid_hostnames: !matches!(mode, PgSslMode::VerifyFull),
            root_cert_path: login.certificate("sslrootcert").as_ref(),
            client_cert_path: login.certificate("sslcert").as_ref(),
            client_key_path: login.certificate("sslkey").as_ref(),
        })
        .await?;
        let host = login.options.get_host().trim_matches(['[', ']']).to_owned();
        tls::handshake(socket, &host, &connector, login).await?
    }
}

impl WithSocket for Login {
    type Output = sqlx::Result<Settings>;

    async fn with_socket<S: Socket>(self, mut socket: S) -> Self::Output {
        let user = self.options.get_username();
        let password: Vec<u8> = percent_decode_str(self.details.password().unwrap_or_default()).collect();
        let mut startup = vec![("user", user), ("client_encoding", "UTF8")];
        startup.extend(self.options.get_database().map(|database| ("database", database)));
        startup.extend(self.options.get_options().map(|options| ("options", options)));
        let mut outgoing = BytesMut::new();
        frontend::startup_message(startup, &mut outgoing)?;

        let mut scram = ScramSha256::new(&password, ChannelBinding::unsupported());
        let mut incoming = BytesMut::new();
        let mut settings = Settings::new();
        loop {
            send(&mut socket, &outgoing.split()).await?;
            match receive(&mut socket, &mut incoming).await? {
                Message::AuthenticationCleartextPassword => {
                    frontend::password_message(&password, &mut outgoing)?
                }
                Message::AuthenticationMd5Password(body) => {
                    let hash = md5_hash(user.as_bytes(), &password, body.salt());
                    frontend::password_message(hash.as_bytes(), &mut outgoing)?;
                }
                Message::AuthenticationSasl(_) => {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), &mut outgoing)?;
                }
                Message::AuthenticationSaslContinue(body) => {
                    scram.update(body.data())?;
                    frontend::sasl_response(scram.message(), &mut outgoing)?;
                }
                Message::AuthenticationSaslFinal(body) => scram.finish(body.data())?,
                Message::ParameterStatus(body) if OVERRIDDEN.contains(&body.name()?) => {
                    settings.push((body.name()?.into(), body.value()?.into()));
                }
                Message::ErrorResponse(body) => {
                    let reason = body.fields().find(|field| Ok(field.type_() == b'M'))?;
                    let reason =
                        String::from_utf8_lossy(reason.as_ref().map_or(&[], |field| field.value_bytes()));
                    return Err(io::Error::other(format!(
                        "the login that asks for its time zone failed: {reason}"
                    ))
                    .into());
                }
                Message::ReadyForQuery(_) => break,
                _ => {}
            }
        }
        frontend::terminate(&mut outgoing);
        send(&mut socket, &outgoing).await?;
        Ok(settings)
    }
}

async fn send(socket: &mut impl Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[socket.write(bytes).await?..];
    }
    socket.flush().await
}

async fn receive(socket: &mut impl Socket, incoming: &mut BytesMut) -> io::Result<Message> {
    loop {
        if let Some(message) = Message::parse(incoming)? {
            return Ok(message);
        }
        let mut chunk = [0; 1024];
        let length = socket.read(&mut &mut chunk[..]).await?;
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        incoming.extend_from_slice(&chunk[..length]);
    }
}
