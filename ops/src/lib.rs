//! The people around evenkeel: users with their roles and tokens, the audit log of what they did, and the alerts
//! that call for them.
//!
//! ```no_run
//! # async fn example(database: evenkeel_store::Database) -> evenkeel_store::Result<()> {
//! use evenkeel_ops::{Role, User, Users};
//!
//! let users = Users::new(database);
//! users.add(&User::shell(), "ada", Role::Approver, Some("a long passphrase")).await?;
//! let token = users.new_token(&User::shell(), "ada").await?;
//! assert_eq!(users.by_token(&token).await?.map(|user| user.role()), Some(Role::Approver));
//! # Ok(())
//! # }
//! ```

mod alert;
mod audit;
mod instances;
mod invitations;
mod password;
mod sign_in;
pub mod template;
mod text;
mod tokens;
mod user;
mod users;
mod webhook;

pub use alert::{Alert, AlertKind, RaisedAlert};
pub use audit::{Act, AuditEntry, AuditFilter, AuditLog};
pub use instances::{Instance, Service};
pub use invitations::Invitation;
pub use text::{clipped, remark};
pub use tokens::secret;
pub use user::{Role, User};
pub use users::{Account, Users};
pub use webhook::Webhook;
