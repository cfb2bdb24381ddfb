//! Users, invitations and the audit log.

use evenkeel_ops::{AuditLog, Invitation, Role, Users};
use evenkeel_store::{Error, Result};
use serde_json::{Value, json};

use crate::{
    export::Column,
    operation::{Call, Operation},
    param::{Param, integer, one_of, paging, seen, text, time},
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
    let name = || text("name", "The user's name").required();
    let role = || one_of("role", "Their role", Role::ALL);
    let id = || integer("id", "Its number").required();
    let log = Operation::get("/audit", "Lists what people did, newest first", audit)
        .takes(audit_filters())
        .takes(paging());
    vec![
        log.exported("/audit.csv", "All entries that match, as CSV", COLUMNS),
        log.returns("Page AuditEntry"),
        Operation::get("/me", "The caller", |call| async move { Ok(json!(call.user)) }).returns("User"),
        Operation::get("/users", "Lists the users", users).role(Role::Admin).returns("[Account]"),
        Operation::post("/users", Role::Admin, "Invites a new user", invite)
            .takes([name(), role().required()])
            .returns("Invited")
            .shows("invited.html"),
        Operation::post(
            "/users/{name}/invite",
            Role::Admin,
            "Invites a user again, to reset their sign-in or raise their role",
            invite_again,
        )
        .takes([name(), role(), seen()])
        .returns("Invited")
        .shows("invited.html"),
        Operation::post("/users/{name}/role", Role::Admin, "Lowers a user's role", set_role)
            .takes([name(), role().required(), seen()])
            .says(|_| "Role changed.".into()),
        Operation::post("/users/{name}/revoke", Role::Admin, "Ends all of a user's API tokens", revoke)
            .takes([name(), seen()])
            .returns("Count")
            .says(|it| format!("Tokens revoked: {}.", it["count"])),
        Operation::post(
            "/users/{name}/remove",
            Role::Admin,
            "Removes one, with their tokens and sessions",
            remove,
        )
        .takes([name(), seen()])
        .says(|_| "User removed.".into()),
        Operation::get("/invitations", "Lists the open invitations", invitations)
            .role(Role::Approver)
            .returns("[Invitation]"),
        Operation::post(
            "/invitations/{id}/confirm",
            Role::Approver,
            "Confirms one as its second person, and gives the code that the invited person needs",
            confirm,
        )
        .takes([id()])
        .returns("Confirmed")
        .shows("invited.html"),
        Operation::post("/invitations/{id}/cancel", Role::Approver, "Ends one", cancel)
            .takes([id()])
            .says(|_| "Invitation cancelled.".into()),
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

pub(crate) async fn invitations(call: Call) -> Result<Value> {
    Ok(json!(call.dashboard.users().invitations().await?))
}

/// The users, held to what the caller saw.
fn as_seen(call: &Call) -> Result<Users> {
    Ok(call.dashboard.users().expecting(call.seen()?))
}

/// The users, for what only makes sense where they sign in here. A user of the service's own login must not act as
/// one of ours who has the same name.
pub(crate) fn signing_in_here(call: &Call) -> Result<Users> {
    if call.dashboard.login.is_some() {
        return Err(Error::Missing(
            "people sign in through the service's own login, so accounts are not managed here".into(),
        ));
    }
    as_seen(call)
}

async fn invite(call: Call) -> Result<Value> {
    signing_in_here(&call)?.invite(&call.user, name(&call), call.get("role")?).await.map(with_link)
}

async fn invite_again(call: Call) -> Result<Value> {
    signing_in_here(&call)?.invite_again(&call.user, name(&call), call.get("role")?).await.map(with_link)
}

/// The link is a path below the dashboard's address.
fn with_link((invitation, secret): (Invitation, String)) -> Value {
    let mut shown = json!(invitation);
    shown["link"] = format!("/invitation?link={secret}").into();
    shown
}

async fn confirm(call: Call) -> Result<Value> {
    let (invitation, code) = signing_in_here(&call)?.confirm_invitation(&call.user, call.get("id")?).await?;
    let mut shown = json!(invitation);
    shown["code"] = code.into();
    Ok(shown)
}

async fn cancel(call: Call) -> Result<Value> {
    call.dashboard.users().cancel_invitation(&call.user, call.get("id")?).await.map(|()| json!({}))
}

async fn set_role(call: Call) -> Result<Value> {
    as_seen(&call)?.set_role(&call.user, name(&call), call.get("role")?).await.map(|()| json!({}))
}

pub(crate) async fn revoke(call: Call) -> Result<Value> {
    Ok(json!({ "count": as_seen(&call)?.revoke_tokens(&call.user, name(&call)).await? }))
}

async fn remove(call: Call) -> Result<Value> {
    as_seen(&call)?.remove(&call.user, name(&call)).await.map(|()| json!({}))
}
