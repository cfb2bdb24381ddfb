//! The audit log, the users, and one's own account.

use std::time::Duration;

use evenkeel_ops::Role;
use evenkeel_store::Result;
use serde_json::{Value, json};

use crate::{
    api::people::{self as api, signing_in_here},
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
        Operation::get("/invitations", "Invitations", api::invitations)
            .role(Role::Approver)
            .shows("invitations.html"),
        Operation::get(
            "/account",
            "Account",
            |call| async move { signing_in_here(&call).map(|_| json!({})) },
        )
        .shows("account.html"),
        // These are not in the API, where a token that leaked could make more of itself.
        Operation::post("/account/token", Role::Viewer, "Makes an API token", token).shows("token.html"),
        Operation::post("/account/revoke", Role::Viewer, "Ends one's API tokens", |call| async move {
            signing_in_here(&call)?;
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

async fn token(call: Call) -> Result<Value> {
    let name = call.user.name();
    Ok(json!({ "name": name, "token": signing_in_here(&call)?.new_token(&call.user, name).await? }))
}

async fn change_password(call: Call) -> Result<Value> {
    let users = signing_in_here(&call)?;
    let name = call.user.name();
    users.sign_in(name, &call.get::<String>("current")?, Duration::ZERO).await?;
    users.set_password(&call.user, name, &call.get::<String>("password")?).await.map(|()| json!({}))
}
