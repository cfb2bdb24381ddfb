//! Nobody gets further than their role.

use std::time::Duration;

use evenkeel_tests::Server;

use super::*;

/// The least role for each change, written down apart from the routes so that a slip there shows.
fn expected_role(method: &str, path: &str) -> Role {
    match path.trim_start_matches("/api/v1").trim_start_matches("/do") {
        path if path.starts_with("/users") => Role::Admin,
        path if path.starts_with("/invitations") => Role::Approver,
        path if path.ends_with("/approve") || path.ends_with("/reject") || path == "/approvals/review" => {
            Role::Approver
        }
        path if method == "GET" || path.starts_with("/account") => Role::Viewer,
        _ => Role::Operator,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_route_is_walked_as_every_role_and_as_nobody() {
    let site = Site::new(Db::new(Server::Postgres).await).await;
    let mut visitors = vec![(None, site.nobody(), site.nobody().header("authorization", "Bearer ek_guess"))];
    for role in Role::ALL {
        visitors.push((Some(*role), site.browser(role.name()).await, site.program(role.name()).await));
    }
    let routes = Dashboard::routes();
    assert!(routes.len() > 80);
    // The walk needs its tokens to the end.
    for route in routes
        .iter()
        .filter(|route| route.path != "/do/account/revoke")
        .chain(routes.iter().filter(|route| route.path == "/do/account/revoke"))
    {
        // Nothing has these names and nothing valid is sent, so a refusal must come before any look-up or check.
        let path = ["{id}", "{job}", "{name}"]
            .iter()
            .fold(route.path.clone(), |path, name| path.replace(name, "999999"));
        let (is_api, needed) = (path.starts_with("/api/"), expected_role(route.method, &route.path));
        for (role, browser, program) in &mut visitors {
            let reply = match (is_api, route.method) {
                (true, method) => program.send(method.parse().unwrap(), &path, "not JSON".into()).await,
                (false, "GET") => browser.get(&path).await,
                (false, _) => browser.submit(&path, &[]).await,
            };
            let (status, to_sign_in) = (reply.status, reply.header("location").starts_with("/ops/sign-in"));
            let as_expected = match role {
                None if is_api => status == 401,
                None => to_sign_in,
                Some(role) if *role < needed => status == 403,
                Some(_) => matches!(status, 200 | 303 | 400 | 404) && !to_sign_in,
            };
            assert!(as_expected, "{} {path} as {role:?}: {status} {}", route.method, reply.text);
            assert!(
                reply.header("content-security-policy").starts_with("default-src 'none'")
                    && !reply.text.contains("hunter2")
            );
        }
    }

    // Each kind of proof counts only on its own side, and a path that does not exist tells a stranger nothing.
    let (_, browser, program) = &mut visitors[4];
    assert_eq!([browser.get("/api/v1/status").await.status, program.get("/jobs").await.status], [401, 303]);
    assert_eq!(
        [
            site.nobody().get("/api/v1/nothing").await.status,
            site.nobody().post("/api/v1/status", json!({})).await.status
        ],
        [401; 2]
    );
    assert_eq!(site.shop.db.count("evenkeel_audit WHERE action NOT LIKE 'user.%'").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_form_from_anywhere_else_is_refused() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let (ada, other) = (site.browser("approver").await, site.browser("admin").await);
    let approve = format!("/do/compensations/{}/approve", site.shop.compensation(101).await.id);
    let mut planted = Client { csrf: other.csrf.clone(), ..ada.clone() };
    planted.cookies.insert("evenkeel_browser".into(), other.cookies["evenkeel_browser"].clone());
    for mut forged in [
        Client { csrf: String::new(), ..ada.clone() },
        planted,
        ada.clone().header("sec-fetch-site", "same-site"),
    ] {
        assert_eq!(forged.submit(&approve, &[]).await.status, 403);
    }
    assert_eq!(
        site.nobody().submit("/sign-in", &[("name", "admin"), ("password", PASSWORD)]).await.status,
        403
    );
    assert_eq!(ada.clone().submit(&approve, &[("reason", &"x".repeat(300_000))]).await.status, 413);
    assert!(site.shop.compensation(101).await.approvers.is_empty());

    for (back, location) in [
        ("/jobs", "/ops/jobs"),
        ("//example.org", "/ops"),
        ("https://example.org", "/ops"),
        ("/\\example.org", "/ops"),
    ] {
        assert_eq!(ada.clone().submit(&approve, &[("back", back)]).await.header("location"), location);
    }
    assert_eq!(site.shop.compensation(101).await.approvers, ["approver"]);
}

on_every_database!(guessing_is_throttled_and_sessions_end);

async fn guessing_is_throttled_and_sessions_end(db: Db) {
    let site = Site::with(db, |dashboard| dashboard.session(Duration::from_secs(60)).https(true)).await;
    let (users, shell, db) = (site.users(), User::shell(), &site.shop.db);
    users.set_password(&shell, "viewer", PASSWORD).await.unwrap();
    let mut vic = site.nobody();
    for name in ["viewer", "nobody"] {
        for _ in 0..5 {
            assert!(
                vic.sign_in(name, "a wrong guess").await.text.contains("the name or the password is wrong")
            );
        }
        assert_eq!(vic.sign_in(name, PASSWORD).await.status, 429);
    }
    db.run("UPDATE evenkeel_throttles SET locked_until = '2020-01-01 00:00:00'").await;
    let signed_in = vic.sign_in("Viewer", PASSWORD).await;
    assert!(
        signed_in.header("set-cookie").ends_with("; HttpOnly; SameSite=Lax; Secure; Path=/ops; Max-Age=60"),
        "{signed_in:?}"
    );
    assert_eq!(vic.get("/jobs").await.status, 200);

    let mut stolen = vic.clone();
    vic.submit("/sign-out", &[]).await;
    assert_eq!(stolen.get("/jobs").await.header("location"), "/ops/sign-in?next=%2Fjobs");
    let mut sessions = [
        site.browser("viewer").await,
        site.browser("operator").await,
        site.browser("approver").await,
        site.browser("admin").await,
    ];
    users.set_password(&shell, "viewer", "another passphrase").await.unwrap();
    users.remove(&shell, "operator").await.unwrap();
    users.add(&shell, "operator", Role::Admin, None).await.unwrap();
    db.run("UPDATE evenkeel_tokens SET expires_at = '2020-01-01 00:00:00' WHERE user_name = 'approver'")
        .await;
    users.set_role(&shell, "admin", Role::Viewer).await.unwrap();
    for (session, status) in sessions.iter_mut().zip([303, 303, 303, 403]) {
        assert_eq!(session.get("/users").await.status, status);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_mounts_it_under_its_own_login() {
    let own = |request: &axum::http::request::Parts| {
        User::new(request.headers.get("x-user")?.to_str().ok()?, Role::Approver).ok()
    };
    let site = Site::with(Db::new(Server::Sqlite).await, |dashboard| dashboard.login(own)).await;
    assert_eq!([site.nobody().get("/").await.status, site.nobody().get("/sign-in").await.status], [401; 2]);
    let mut guest = site.nobody().header("x-user", "admin");
    assert_eq!(guest.get("/approvals").await.status, 200);
    guest.submit(&format!("/do/compensations/{}/approve", site.shop.compensation(101).await.id), &[]).await;
    assert_eq!(site.shop.compensation(101).await.approvers, ["admin"]);
    assert!(
        !guest.submit("/do/account/token", &[]).await.text.contains("ek_"),
        "that is another admin's name"
    );
}
