//! No admin comes by a second account that can decide about money.

use evenkeel_tests::Server;

use super::*;

/// The admin's request, which gives an invitation with its link.
async fn invite(admin: &mut Client, path: &str, body: Value) -> Value {
    admin.post(&format!("/api/v1{path}"), body).await.json()
}

async fn confirm(second: &mut Client, invitation: &Value) -> Reply {
    second.post(&format!("/api/v1/invitations/{}/confirm", invitation["id"]), json!({})).await
}

impl Site {
    /// The browser of whoever accepts an invitation, if they get in.
    async fn accept(&self, invitation: &Value, code: &str) -> Option<Client> {
        let (mut guest, path) = (self.nobody(), invitation["link"].as_str().unwrap());
        guest.get(path).await;
        let fields = [("link", path.split_once("link=").unwrap().1), ("code", code), ("password", PASSWORD)];
        guest.submit("/invitation", &fields).await;
        (guest.get("/account").await.status == 200).then_some(guest)
    }

    /// The same, with the code that the user `approver` gets by confirming it.
    async fn accept_confirmed(&self, invitation: &Value) -> Option<Client> {
        let confirmed = confirm(&mut self.program("approver").await, invitation).await.json();
        self.accept(invitation, confirmed["code"].as_str().unwrap()).await
    }

    async fn role_of(&self, name: &str) -> Option<Role> {
        self.users().list().await.unwrap().into_iter().find(|it| it.name == name).map(|it| it.role)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_admin_sets_no_password_and_makes_no_token_for_another() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let (mut program, mut browser) = (site.program("admin").await, site.browser("admin").await);
    program.post("/api/v1/users", json!({ "name": "eve", "role": "approver", "password": PASSWORD })).await;
    program.post("/api/v1/users/approver/password", json!({ "password": PASSWORD })).await;
    browser.submit("/do/users/approver/password", &[("password", PASSWORD)]).await;
    for name in ["eve", "approver"] {
        assert_eq!(site.nobody().sign_in(name, PASSWORD).await.status, 403, "{name}");
    }
    for reply in [
        program.post("/api/v1/users/approver/token", json!({})).await,
        browser.submit("/do/users/approver/token", &[]).await,
        browser.submit("/do/account/token", &[("name", "approver")]).await,
    ] {
        assert!(!reply.text.contains("ek_"), "{}", reply.text);
    }

    let (users, admin) = (site.users(), User::new("admin", Role::Admin).unwrap());
    users.add(&admin, "eve", Role::Viewer, None).await.unwrap_err();
    users.set_password(&admin, "approver", PASSWORD).await.unwrap_err();
    users.new_token(&admin, "approver").await.unwrap_err();
    users.new_link(&admin, "approver").await.unwrap_err();
}

on_every_database!(an_account_above_viewer_takes_the_link_of_one_person_and_the_code_of_another);

async fn an_account_above_viewer_takes_the_link_of_one_person_and_the_code_of_another(db: Db) {
    let site = Site::new(db).await;
    let (mut admin, mut approver) = (site.program("admin").await, site.program("approver").await);
    for role in [Role::Operator, Role::Approver, Role::Admin] {
        let name = format!("new-{role}");
        let invitation = invite(&mut admin, "/users", json!({ "name": name, "role": role })).await;
        assert!(site.accept(&invitation, "").await.is_none());
        assert_eq!(confirm(&mut admin, &invitation).await.status, 403);
        assert_eq!(confirm(&mut site.program("operator").await, &invitation).await.status, 403);

        let confirmed = confirm(&mut approver, &invitation).await.json();
        let code = confirmed["code"].as_str().unwrap();
        let listed = [admin.get("/api/v1/invitations").await.text, admin.get("/api/v1/audit").await.text];
        assert!(listed.iter().all(|text| !text.contains(code) && !text.contains("ek_")), "{listed:?}");
        assert!(!confirmed.to_string().contains("ek_"));
        for wrong in ["", "0000-0000-0000-0000-0000"] {
            assert!(site.accept(&invitation, wrong).await.is_none());
        }
        assert_eq!(site.role_of(&name).await, None);
        assert!(site.accept(&invitation, &code.to_uppercase()).await.is_some());
        assert!(site.accept(&invitation, code).await.is_none(), "it works once");
        assert_eq!(site.role_of(&name).await, Some(role));
        assert_eq!(site.nobody().sign_in(&name, PASSWORD).await.status, 303);
    }
    let entry = admin.get("/api/v1/audit?action=user.accept").await.json()["items"][0].take();
    assert_eq!([&entry["after"]["invited_by"], &entry["after"]["confirmed_by"]], ["admin", "approver"]);

    // A confirmation is of one invitation, and not of another that takes its place.
    let modest = invite(&mut admin, "/users", json!({ "name": "eve", "role": "operator" })).await;
    let code = confirm(&mut approver, &modest).await.json()["code"].take();
    let bold = invite(&mut admin, "/users", json!({ "name": "eve", "role": "admin" })).await;
    assert_eq!(confirm(&mut approver, &modest).await.status, 404);
    assert!(site.accept(&bold, code.as_str().unwrap()).await.is_none());
    site.shop.db.run("UPDATE evenkeel_invitations SET expires_at = '2020-01-01 00:00:00'").await;
    assert_eq!(confirm(&mut approver, &bold).await.status, 404);
}

on_every_database!(whoever_held_an_account_loses_it_when_it_is_raised_or_reset);

async fn whoever_held_an_account_loses_it_when_it_is_raised_or_reset(db: Db) {
    let site = Site::new(db).await;
    let (users, mut admin) = (site.users(), site.program("admin").await);
    let invitation = invite(&mut admin, "/users", json!({ "name": "eve", "role": "viewer" })).await;
    site.accept(&invitation, "").await.expect("a viewer needs no second person");
    assert_eq!(admin.post("/api/v1/users/eve/role", json!({ "role": "approver" })).await.status, 403);
    let refusal = site.shop.db.refusal("users role eve approver", "").await;
    assert!(refusal.contains("admin alone let eve in"), "{refusal}");

    for body in [json!({ "role": "approver" }), json!({})] {
        users.set_password(&User::shell(), "eve", "the holder's own").await.unwrap();
        let mut holder = site.browser("eve").await;
        let token = holder.submit("/do/account/token", &[]).await.secret();
        let in_flight = users.by_session(&holder.cookies["evenkeel_session"]).await.unwrap().unwrap();

        let invitation = invite(&mut admin, "/users/eve/invite", body).await;
        assert!(site.accept(&invitation, "").await.is_none());
        assert!(site.accept_confirmed(&invitation).await.is_some());
        assert_eq!(site.role_of("eve").await, Some(Role::Approver));
        assert_eq!(holder.get("/account").await.status, 303);
        assert_eq!(users.by_token(&token).await.unwrap(), None);
        assert_eq!(site.nobody().sign_in("eve", "the holder's own").await.status, 403);
        // A request that was let in just before must not leave a way back.
        users.new_token(&in_flight, "eve").await.unwrap_err();
        users.set_password(&in_flight, "eve", "the holder's own").await.unwrap_err();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn getting_rid_of_the_second_person_gains_nothing() {
    for (path, body) in [("remove", json!({})), ("role", json!({ "role": "viewer" }))] {
        let site = Site::new(Db::new(Server::Sqlite).await).await;
        let mut admin = site.program("admin").await;
        let earlier = invite(&mut admin, "/users", json!({ "name": "eve", "role": "approver" })).await;
        let code = confirm(&mut site.program("approver").await, &earlier).await.json()["code"].take();
        admin.post(&format!("/api/v1/users/approver/{path}"), body).await.json();
        assert!(site.accept(&earlier, code.as_str().unwrap()).await.is_none(), "its confirmation has gone");

        let again = if path == "remove" { "/users" } else { "/users/approver/invite" };
        let mut body = json!({ "role": "approver" });
        if path == "remove" {
            body["name"] = "approver".into();
        }
        assert!(site.accept(&invite(&mut admin, again, body).await, "").await.is_none());
        assert_eq!(admin.post("/api/v1/users/viewer/role", json!({ "role": "approver" })).await.status, 403);

        // The command line is the way out, also when a token gives the audit log a name.
        let token = site.users().new_token(&User::shell(), "viewer").await.unwrap();
        let mut command = site.shop.db.command("users invite bob --role approver --format json", "");
        let output = command.env("EVENKEEL_TOKEN", token).output().await.unwrap();
        assert!(site.accept(&serde_json::from_slice(&output.stdout).unwrap(), "").await.is_some());
    }
}

on_every_database!(the_first_admin_brings_in_one_approver_alone_and_no_more);

async fn the_first_admin_brings_in_one_approver_alone_and_no_more(db: Db) {
    let site = Site::new(db).await;
    let (users, term) = (site.users(), std::time::Duration::from_secs(60));
    site.shop.db.run("DELETE FROM evenkeel_users").await;
    let unused = users.setup_link().await.unwrap().unwrap();
    users.add(&User::shell(), "gone", Role::Admin, None).await.unwrap();
    users.remove(&User::shell(), "gone").await.unwrap();
    users.set_up(&unused, "eve", PASSWORD, term).await.expect_err("it ended with the first user");
    users.set_up(&users.setup_link().await.unwrap().unwrap(), "ada", PASSWORD, term).await.unwrap();

    let mut ada = site.program("ada").await;
    let bob = invite(&mut ada, "/users", json!({ "name": "bob", "role": "approver" })).await;
    let eve = invite(&mut ada, "/users", json!({ "name": "eve", "role": "approver" })).await;
    let (bob, eve) = tokio::join!(site.accept(&bob, ""), site.accept(&eve, ""));
    assert!(bob.is_some() != eve.is_some());

    // The one who got in may be Ada herself, so whoever those two let in rests on her word as well.
    let carol = invite(&mut ada, "/users", json!({ "name": "carol", "role": "approver" })).await;
    let confirmed = confirm(&mut site.program(if bob.is_some() { "bob" } else { "eve" }).await, &carol).await;
    site.accept(&carol, confirmed.json()["code"].as_str().unwrap()).await.unwrap();
    let accounts = users.list().await.unwrap();
    assert_eq!(accounts.iter().find(|it| it.name == "carol").unwrap().sponsor.as_deref(), Some("ada"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_admin_of_the_services_own_login_makes_no_approver() {
    let own = |_: &axum::http::request::Parts| User::new("outsider", Role::Admin).ok();
    let site = Site::with(Db::new(Server::Sqlite).await, |dashboard| dashboard.login(own)).await;
    site.shop.db.run("DELETE FROM evenkeel_users WHERE role IN ('approver', 'admin')").await;
    let mut outsider = site.nobody();
    let page = outsider.get("/users").await;
    outsider.press(&page.form("/operator/role"), &[("role", "approver")]).await;
    outsider.submit("/do/users", &[("name", "eve"), ("role", "approver")]).await;
    assert_eq!((site.role_of("operator").await, site.role_of("eve").await), (Some(Role::Operator), None));
    assert_eq!(site.shop.db.count("evenkeel_invitations").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pages_show_each_of_the_two_people_their_own_secret() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let (mut admin, mut approver) = (site.browser("admin").await, site.browser("approver").await);
    let page = admin.get("/users").await;
    let offered = |action: &str| {
        let form = page.text.split(action).nth(1).unwrap().split("</form>").next().unwrap();
        form.split("<option value=\"").skip(1).map(|rest| rest.split('"').next().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(offered("approver&#x2f;invite"), ["approver", "admin"]);
    assert_eq!(offered("approver&#x2f;role"), ["operator", "viewer"]);
    let reset = page.form("/operator/invite");
    let link = admin.press(&reset, &[("role", "approver")]).await.secret();
    let waiting = admin.get("/invitations").await;
    assert!(waiting.text.contains("raises their role from operator") && !waiting.text.contains("/confirm"));

    let confirm = approver.get("/invitations").await.form("/confirm");
    let lost = approver.press(&confirm, &[]).await.secret();
    let code = approver.press(&confirm, &[]).await.secret();
    let invitation = json!({ "link": link.strip_prefix("/ops") });
    assert!(site.accept(&invitation, &lost).await.is_none());
    assert!(site.accept(&invitation, &code).await.is_some());
    assert_eq!(site.role_of("operator").await, Some(Role::Approver));
}
