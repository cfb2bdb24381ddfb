//! The audit log, the users, and one's own account.

use std::time::Duration;

use evenkeel_ops::Role;
use evenkeel_store::{Error, Result};
use serde_json::{Value, json};

use crate::{
    api::people as api,
    operation::{Call, Operation},
    param::{paging, text},
};

pub(super) fn pages() -> Vec<Operation> {
    vec![
        Operation::get("/audit", "Audit log", api::audit)
            .takes(api::audit_filters())
            .takes(paging())
            .shows("audit.html"),
        Operation::get("/users", "Users", api::users).role(Role::Admin).shows("users.html"),
        Operation::get("/account", "Account", |call| async move { own(&call).map(|()| json!({})) })
            .shows("account.html"),
        // These are not in the API, where a token that leaked could make more of itself.
        Operation::post("/account/token", Role::Viewer, "Makes an API token", |call| async move {
            own(&call)?;
            api::token(call).await
        })
        .shows("token.html"),
        Operation::post("/account/revoke", Role::Viewer, "Ends one's API tokens", |call| async move {
            own(&call)?;
            api::revoke(call).await
        })
        .says(|it| format!("Tokens revoked: {}.", it["count"])),
        Operation::post("/account/password", Role::Viewer, "Changes one's password", change_password)
            .takes([
                text("current", "The present password").required(),
                text("password", "The new one").required(),
            ])
            .says(|_| "Password changed. Sign in with the new one.".into()),
    ]
}

/// A user of the service's own login must not get the token of one of ours who has the same name.
fn own(call: &Call) -> Result<()> {
    call.dashboard
        .login
        .is_none()
        .then_some(())
        .ok_or_else(|| Error::Missing("Your account is not managed here.".into()))
}

async fn change_password(call: Call) -> Result<Value> {
    own(&call)?;
    call.dashboard.users().sign_in(call.user.name(), &call.get::<String>("current")?, Duration::ZERO).await?;
    api::set_password(call).await
}
