//! Users and the audit log.

use evenkeel_ops::{AuditLog, Role};
use evenkeel_store::Result;
use serde_json::{Value, json};

use crate::{
    export::Column,
    operation::{Call, Operation},
    param::{Param, one_of, paging, text, time},
};

const COLUMNS: &[Column] = &[
    ("id", "/id"),
    ("at", "/at"),
    ("actor", "/actor"),
    ("action", "/action"),
    ("subject", "/subject"),
    ("reason", "/reason"),
    ("before", "/before"),
    ("after", "/after"),
];

pub(crate) fn audit_filters() -> [Param; 5] {
    [
        text("actor", "Only this person's"),
        text("action", "Only this action, such as compensation.approve"),
        text("subject", "Only this subject, such as `compensation 12`"),
        time("since", "Only from then on"),
        time("until", "Only before then"),
    ]
}

pub(super) fn operations() -> Vec<Operation> {
    let (name, role) = (
        || text("name", "The user's name").required(),
        || one_of("role", "Their role", Role::ALL).required(),
    );
    let log = Operation::get("/audit", "Lists what people did, newest first", audit)
        .takes(audit_filters())
        .takes(paging());
    vec![
        log.exported("/audit.csv", "All entries that match, as CSV", COLUMNS),
        log.returns("Page AuditEntry"),
        Operation::get("/me", "The caller", |call| async move { Ok(json!(call.user)) }).returns("User"),
        Operation::get("/users", "Lists the users", users).role(Role::Admin).returns("[Account]"),
        Operation::post("/users", Role::Admin, "Adds one", add)
            .takes([name(), role(), text("password", "Without one, they have only API tokens")])
            .returns("User")
            .says(|_| "User added.".into()),
        Operation::post("/users/{name}/role", Role::Admin, "Gives one another role", set_role)
            .takes([name(), role()])
            .says(|_| "Role changed.".into()),
        Operation::post(
            "/users/{name}/password",
            Role::Admin,
            "Sets a password, and ends that user's sessions",
            set_password,
        )
        .takes([name(), text("password", "The new one").required()])
        .says(|_| "Password set.".into()),
        Operation::post("/users/{name}/token", Role::Admin, "Makes an API token", token)
            .takes([name()])
            .returns("Token")
            .shows("token.html"),
        Operation::post("/users/{name}/revoke", Role::Admin, "Ends all of a user's API tokens", revoke)
            .takes([name()])
            .returns("Count")
            .says(|it| format!("Tokens revoked: {}.", it["count"])),
        Operation::post(
            "/users/{name}/remove",
            Role::Admin,
            "Removes one, with their tokens and sessions",
            remove,
        )
        .takes([name()])
        .says(|_| "User removed.".into()),
    ]
}

/// The one that the call names, or else the caller.
fn name(call: &Call) -> &str {
    call.text("name").unwrap_or(call.user.name())
}

pub(crate) async fn audit(call: Call) -> Result<Value> {
    let (before, limit) = call.window()?;
    call.page(AuditLog::new(&call.dashboard.database).list(&call.filter()?, before, limit).await?, |entry| {
        entry.id
    })
}

pub(crate) async fn users(call: Call) -> Result<Value> {
    Ok(json!(call.dashboard.users().list().await?))
}

async fn add(call: Call) -> Result<Value> {
    Ok(json!(
        call.dashboard.users().add(&call.user, name(&call), call.get("role")?, call.text("password")).await?
    ))
}

async fn set_role(call: Call) -> Result<Value> {
    call.dashboard.users().set_role(&call.user, name(&call), call.get("role")?).await.map(|()| json!({}))
}

pub(crate) async fn set_password(call: Call) -> Result<Value> {
    call.dashboard
        .users()
        .set_password(&call.user, name(&call), &call.get::<String>("password")?)
        .await
        .map(|()| json!({}))
}

pub(crate) async fn token(call: Call) -> Result<Value> {
    Ok(
        json!({ "name": name(&call), "token": call.dashboard.users().new_token(&call.user, name(&call)).await? }),
    )
}

pub(crate) async fn revoke(call: Call) -> Result<Value> {
    Ok(json!({ "count": call.dashboard.users().revoke_tokens(&call.user, name(&call)).await? }))
}

async fn remove(call: Call) -> Result<Value> {
    call.dashboard.users().remove(&call.user, name(&call)).await.map(|()| json!({}))
}
