//! MySQL and MariaDB, where sqlx can be told to leave the settings alone.

use sqlx::{ConnectOptions, Executor, MySqlConnection, mysql::MySqlConnectOptions};

use crate::DatabaseUrl;

/// sqlx always asks for this mode in its handshake.
const UNDO_IGNORE_SPACE: &str = "SET sql_mode = IF(FIND_IN_SET('IGNORE_SPACE', @@global.sql_mode),
                                                   @@sql_mode, REPLACE(@@sql_mode, 'IGNORE_SPACE', ''))";

/// Connects in the server's own SQL mode, and in its time zone unless the URL names one.
pub async fn connect_to_mysql(url: &DatabaseUrl) -> sqlx::Result<MySqlConnection> {
    let url = url::Url::parse(url.expose()).map_err(sqlx::Error::config)?;
    let mut options = MySqlConnectOptions::from_url(&url)?
        .pipes_as_concat(false)
        .no_engine_substitution(false)
        .disable_statement_logging();
    if !url.query_pairs().any(|(name, _)| name == "timezone" || name == "time-zone") {
        options = options.timezone(None);
    }
    let mut connection = options.connect().await?;
    connection.execute(UNDO_IGNORE_SPACE).await?;
    Ok(connection)
}
