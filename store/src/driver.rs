//! The bridge between sqlx's typed connections and our enums.

use crate::{Database, Dialect, Error, Result, Route, database::Pool};

/// A borrowed sqlx connection of any driver.
#[derive(Debug)]
#[non_exhaustive]
pub enum Connection<'c> {
    /// To PostgreSQL.
    #[cfg(feature = "postgres")]
    Postgres(&'c mut sqlx::PgConnection),
    /// To MySQL or MariaDB.
    #[cfg(feature = "mysql")]
    MySql(&'c mut sqlx::MySqlConnection),
    /// To SQLite.
    #[cfg(feature = "sqlite")]
    Sqlite(&'c mut sqlx::SqliteConnection),
}

impl Connection<'_> {
    /// The kind of database behind it.
    pub fn dialect(&self) -> Dialect {
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => Dialect::Postgres,
            #[cfg(feature = "mysql")]
            Self::MySql(_) => Dialect::MySql,
            #[cfg(feature = "sqlite")]
            Self::Sqlite(_) => Dialect::Sqlite,
        }
    }

    /// Lends it for a while.
    pub fn reborrow(&mut self) -> Connection<'_> {
        each_driver!(self, Self(connection) => Connection: &mut **connection)
    }
}

/// A sqlx database that evenkeel supports: `Postgres`, `MySql` or `Sqlite`.
pub trait Backend: sqlx::Database {
    #[doc(hidden)]
    fn database(pool: sqlx::Pool<Self>) -> Database;
    #[doc(hidden)]
    fn erase(connection: &mut Self::Connection) -> Connection<'_>;
    #[doc(hidden)]
    fn typed(connection: Connection<'_>) -> Option<&mut Self::Connection>;
}

/// The caller's open transaction: a `sqlx::Transaction`, or the connection inside one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transaction",
    note = "begin one with `pool.begin()` and pass `&mut tx`, so that this commits together with your own writes"
)]
pub trait InTransaction: Send {
    /// The connection, whether or not a transaction is open on it.
    fn connection(&mut self) -> Connection<'_>;

    /// Its key's bucket and shard, if it was opened for a key.
    fn route(&self) -> Option<&Route> {
        None
    }

    /// The connection, or an error if no transaction is open on it.
    fn in_transaction(&mut self) -> Result<Connection<'_>> {
        let connection = self.connection();
        if each_driver!(&connection, Connection(typed) => sqlx::Connection::is_in_transaction(&**typed)) {
            return Ok(connection);
        }
        Err(Error::Invalid(
            "no transaction is open on this connection: call `begin()` and pass the transaction".into(),
        ))
    }
}

impl<DB: Backend> InTransaction for sqlx::Transaction<'_, DB> {
    fn connection(&mut self) -> Connection<'_> {
        DB::erase(self)
    }
}

impl InTransaction for Connection<'_> {
    fn connection(&mut self) -> Connection<'_> {
        self.reborrow()
    }
}

macro_rules! backend {
    ($feature:literal, $driver:ident, $connection:ident) => {
        #[cfg(feature = $feature)]
        impl Backend for sqlx::$driver {
            fn database(pool: sqlx::Pool<Self>) -> Database {
                Database::over(Pool::$driver(pool), Dialect::$driver)
            }

            fn erase(connection: &mut sqlx::$connection) -> Connection<'_> {
                Connection::$driver(connection)
            }

            fn typed(connection: Connection<'_>) -> Option<&mut sqlx::$connection> {
                match connection {
                    Connection::$driver(typed) => Some(typed),
                    #[allow(unreachable_patterns, reason = "it may be the only driver")]
                    _ => None,
                }
            }
        }

        #[cfg(feature = $feature)]
        impl InTransaction for sqlx::$connection {
            fn connection(&mut self) -> Connection<'_> {
                Connection::$driver(self)
            }
        }
    };
}

backend!("postgres", Postgres, PgConnection);
backend!("mysql", MySql, MySqlConnection);
backend!("sqlite", Sqlite, SqliteConnection);
