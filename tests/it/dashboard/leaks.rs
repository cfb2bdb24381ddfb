//! A masked value is planted wherever a record can put it, and sought in all that the binary lets people read.

use std::collections::BTreeSet;

use evenkeel_coordinator::{Coordinator, Failure, Saga, Step};
use evenkeel_ops::Act;
use evenkeel_tests::{Process, Server, until, until_some};

use super::*;
use crate::reconcile::Endpoint;

/// Every planted value begins so. It has letters, so that nothing hides it just for being a long number.
const STEM: &str = "QZ7K WX9P";
/// The stem as another system may spell it.
const RESPELLED: &str = "qz7k-wx9p";
const MASK: &str = "[dashboard]\nmask = ['card_number']\n";

/// All that people could read, each with where it was.
#[derive(Default)]
struct Seen(Vec<(String, String)>);

impl Seen {
    fn reply(&mut self, place: &str, Reply { headers, text, .. }: &Reply) {
        self.0.push((place.into(), format!("{headers:?} {text}")));
    }

    fn leaks(&self) -> Vec<String> {
        let leak = |(place, text): &(String, String)| {
            let text = text.to_lowercase();
            let line = text.lines().find(|line| ["qz7k", "wx9p", CARD].iter().any(|it| line.contains(it)))?;
            Some(format!("{place}: {line:.1500}"))
        };
        self.0.iter().filter_map(leak).collect()
    }
}

/// `cards` has the masked field as its key, and `payments` beside it. The other two jobs cannot be read.
fn config(db: &Db, provider: &Endpoint) -> String {
    let (url, folder, provider) = (&db.url, db.folder.path().display(), &provider.url);
    let sides = |table: &str, file: &str| {
        format!(
            "grace = '0s'\nbreaker = false\nleft = {{ database = '{url}', table = '{table}' }}\n\
             right = {{ file = '{folder}/{file}.csv', columns = {{ card_number = 'PAN' }} }}"
        )
    };
    let (cards, payments, broken) =
        (sides("cards", "cards"), sides("payments", "payments"), sides("payments", "broken"));
    format!(
        r#"
        [consumers.refunds]
        topics = ['refunds']
        sql = 'INSERT INTO effects (n) VALUES ($1::bigint)'
        args = ['payload.pan']

        [jobs.cards]
        key = ['card_number']
        {cards}
        [[jobs.cards.compensations]]
        name = 'publish'
        when = 'only_left'
        publish = {{ topic = 'refunds', payload = {{ pan = '{{key.card_number}}', text = '{{left.memo}}' }} }}
        [[jobs.cards.compensations]]
        name = 'call'
        when = 'only_right'
        http = '{provider}/cards/{{key.card_number}}'

        [jobs.payments]
        key = ['id']
        {payments}
        [[jobs.payments.compensations]]
        name = 'fail'
        when = 'mismatch'
        sql = 'INSERT INTO effects (n) VALUES ($1::bigint)'
        args = ['right.card_number']
        [[jobs.payments.compensations]]
        name = 'ask'
        when = 'only_right'
        manual = 'Ask about {{right.card_number}}'

        [jobs.broken]
        key = ['id']
        fields = {{ card_number = 'text', amount = 'decimal' }}
        {broken}

        [jobs.lookup]
        key = ['card_number']
        left = {{ database = '{url}', table = 'cards' }}
        right = {{ url = '{provider}/all', lookup = '{provider}/one/{{card_number}}' }}
        "#
    )
}

fn write_payments(db: &Db, card_of_2: &str) {
    let mut bill =
        format!("id,PAN,amount,memo\n1,{STEM} D4,11.00,paid by {RESPELLED}-d4\n2,{STEM} {card_of_2},5.00,\n");
    // Its discrepancy outlives this row, which alone tells that the key has a card's number in it.
    if !db.folder.path().join("payments.csv").exists() {
        bill += &format!("{RESPELLED}-k2-R7,{STEM} K2,1.00,\n");
    }
    std::fs::write(db.folder.path().join("payments.csv"), bill).unwrap();
}

async fn plant(db: &Db) {
    db.create_table("cards", "card_number TEXT, amount NUMERIC(12,2), memo TEXT").await;
    db.create_table("payments", "id TEXT, card_number TEXT, amount NUMERIC(12,2), memo TEXT").await;
    db.run(&format!("INSERT INTO cards VALUES ('{STEM} A1', 10, 'for {RESPELLED}-a1')")).await;
    db.run(&format!("INSERT INTO payments VALUES (1, '{STEM} C3', 10, NULL)")).await;
    let write = |name, text: String| std::fs::write(db.folder.path().join(name), text).unwrap();
    write("cards.csv", format!("PAN,amount,memo\n{STEM} B2,7.00,\n"));
    write("broken.csv", format!("id,PAN,amount\n1,10.00,{STEM} G7\n"));
    write_payments(db, "E5");

    let card = format!("{STEM} H8");
    let order = Message::json("refunds", &json!({ "card_number": card, "pan": card })).unwrap();
    db.enqueue([order.id("order").key(&card).header("about", encoded(&card))]).await;

    // The timeline cuts this answer short in the middle of the value.
    let fail =
        async |_, payload: Value| Err(Failure::Unknown(format!("{:290}{}", "no", payload["card_number"])));
    let once = RetryPolicy { max_attempts: 1, ..RetryPolicy::default() };
    let coordinator = Coordinator::new(&db.app, "shop").unwrap().retry(once).function("charge", fail);
    let get_stuck = async {
        let charge = Step::new("charge", &json!({ "card_number": format!("{STEM} J9") })).unwrap();
        coordinator.start(Saga::new("saga").step(charge)).await.unwrap();
        coordinator.wait("saga").await.unwrap();
    };
    coordinator.clone().serve(get_stuck).await.unwrap();
}

/// Both outputs of a command, which may fail.
async fn output(db: &Db, line: &str, key: Option<&str>, config: &str) -> String {
    let output = db.command(line, config).args(key.map(|key| format!("--key={key}"))).output().await.unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// The values of an attribute in some HTML.
fn attributes(html: &str, name: &str) -> Vec<String> {
    let entities =
        [("&#x2f;", "/"), ("&quot;", "\""), ("&#x27;", "'"), ("&lt;", "<"), ("&gt;", ">"), ("&amp;", "&")];
    let value = |rest: &str| {
        let escaped = rest.split('"').next().unwrap().to_owned();
        entities.iter().fold(escaped, |text, (entity, plain)| text.replace(entity, plain))
    };
    html.split(&format!(" {name}=\"")).skip(1).map(value).collect()
}

/// Fills in the form on a page whose target ends so, and reads the notice that follows.
async fn fill_in(browser: &mut Client, page: &str, target: &str, field: (&str, &str), seen: &mut Seen) {
    let html = browser.get(page).await.text;
    let mut forms = html.split("<form").skip(1).map(|rest| rest.split("</form>").next().unwrap());
    let form = forms.find(|form| attributes(form, "action").iter().any(|action| action.ends_with(target)));
    let form = form.unwrap_or_else(|| panic!("{page} has no form for {target}: {html}"));
    let hidden = form.split("<input type=\"hidden\"").skip(1);
    let hidden: Vec<_> =
        hidden.map(|input| ["name", "value"].map(|it| attributes(input, it).remove(0))).collect();
    let given = hidden.iter().map(|[name, value]| (&**name, &**value)).filter(|(name, _)| *name != "csrf");
    let fields: Vec<_> = given.chain([field]).collect();
    let reply = browser.submit(&attributes(form, "action")[0], &fields).await;
    assert!(reply.header("set-cookie").starts_with("evenkeel_notice=+"), "{page}, {target}: {reply:?}");
    seen.reply(target, &reply);
    seen.reply(page, &browser.get(reply.header("location")).await);
}

/// Follows the links from the overview. Those that combine many filters only lead to the same rows again.
async fn walk_pages(browser: &mut Client, seen: &mut Seen) -> BTreeSet<String> {
    let (mut waiting, mut known) = (vec!["/".to_owned()], BTreeSet::new());
    while let Some(page) = waiting.pop() {
        let reply = browser.get(&page).await;
        seen.reply(&page, &reply);
        for link in attributes(&reply.text, "href") {
            let here = if link.starts_with('?') { page.split('?').next().unwrap() } else { "" };
            let link = format!("{here}{link}");
            if link.starts_with('/') && link.matches('&').count() < 2 && known.insert(link.clone()) {
                waiting.push(link);
            }
        }
    }
    known
}

fn collect_ids(reply: &Value, ids: &mut BTreeSet<String>) {
    let id = &reply["id"];
    ids.extend(id.as_str().map(Into::into).or(id.as_i64().map(|id| id.to_string())));
    let members = reply.as_object().into_iter().flat_map(|members| members.values());
    members.chain(reply.as_array().into_iter().flatten()).for_each(|inner| collect_ids(inner, ids));
}

/// Calls each operation that reads, with every id that the lists give. Each change that takes an id is then tried with
/// every id too, for its replies and its refusals.
async fn walk_api(program: &mut Client, seen: &mut Seen) {
    let document = program.get("/api/v1/openapi.json").await.json();
    let paths = document["paths"].as_object().unwrap();
    let (mut ids, mut by_id) = (BTreeSet::new(), Vec::new());
    for (path, methods) in paths.iter().filter(|(_, methods)| methods["get"].is_object()) {
        let parameters = methods["get"]["parameters"].as_array().unwrap();
        match parameters.iter().find(|it| it["required"] == true).map(|it| it["name"].as_str().unwrap()) {
            Some(_) if path.contains('{') => by_id.push(path.clone()),
            Some(name) => by_id.push(format!("{path}?{name}={{id}}")),
            None => {
                let reply = program.get(path).await;
                assert_eq!(reply.status, 200, "{path}: {}", reply.text);
                collect_ids(&serde_json::from_str(&reply.text).unwrap_or_default(), &mut ids);
                seen.reply(path, &reply);
            }
        }
    }
    for path in by_id {
        let mut answered = false;
        for path in ids.iter().map(|id| path.replace("{id}", &encoded(id))) {
            let reply = program.get(&path).await;
            answered |= reply.status == 200;
            seen.reply(&path, &reply);
        }
        assert!(answered, "nothing was planted for {path}");
    }
    for (path, _) in
        paths.iter().filter(|(path, methods)| path.contains("{id}") && methods["post"].is_object())
    {
        for path in ids.iter().map(|id| path.replace("{id}", &encoded(id))) {
            seen.reply(&path, &program.post(&path, json!({})).await);
        }
    }
}

/// An admin in a browser and as a program.
async fn admin(db: &Db, serve: &Process) -> (Client, Client) {
    let (users, shell) = (Users::new(&db.app), User::shell());
    users.add(&shell, "ada", Role::Admin, None).await.unwrap();
    let mut browser = Client::at(&serve.url().await);
    let token = format!("Bearer {}", users.new_token(&shell, "ada").await.unwrap());
    let program = browser.clone().header("authorization", &token);
    browser.get(&format!("/sign-in?link={}", users.new_link(&shell, "ada").await.unwrap())).await;
    (browser, program)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_masked_value_is_in_no_page_export_reply_alert_or_log() {
    let (db, provider, chat) =
        (Db::new(Server::Postgres).await, Endpoint::start().await, Endpoint::start().await);
    let mut seen = Seen::default();
    let unmasked = config(&db, &provider);
    let masked = format!("{unmasked}\n{MASK}[alerts]\nwebhook = '{}'\nrepeat = '1s'\n", chat.url);
    plant(&db).await;
    let by_column = masked.replace("mask = ['card_number']", "mask = ['PAN']");
    for (job, config) in [("cards", &masked), ("payments", &masked), ("payments", &by_column)] {
        let preview = output(&db, &format!("reconcile {job} --dry-run --format json"), None, config).await;
        assert!(preview.contains("\"action\":{"), "{preview}");
        seen.0.push((format!("the dry run of {job}"), preview));
    }

    // What is stored before there is a mask: proposals, an error, an alert that is yet to be sent, audit entries.
    for job in ["cards", "payments"] {
        output(&db, &format!("reconcile {job}"), None, &unmasked).await;
    }
    assert!(output(&db, "reconcile broken", None, &unmasked).await.contains(STEM));
    output(&db, "dead-letters retry", Some(&format!("{STEM} H8")), &unmasked).await;
    assert_eq!(db.count("evenkeel_audit WHERE state_before LIKE '%QZ7K%'").await, 1);
    let (shell, reason) = (User::shell(), format!("It is {RESPELLED}-j9"));
    let act = Act::new(&shell, "transaction.retry", "transaction saga").reason(Some(&reason));
    act.record(&mut db.app.session().await.unwrap()).await.unwrap();

    let mut serve = db.spawn("serve --listen 127.0.0.1:0", &masked);
    let (mut browser, mut program) = admin(&db, &serve).await;
    let alerted = async || chat.calls().iter().any(|call| call.body.to_string().contains("is not a number"));
    until("the stored alert is sent", alerted).await;

    write_payments(&db, "F6");
    provider.will_answer(&[400]);
    for (line, key, says) in [
        ("reconcile lookup", Some(format!("{STEM} A1")), "400 Bad Request"),
        ("reconcile cards", Some(format!("{STEM} A1")), "1 open"),
        ("reconcile payments", None, "2 open"),
        ("reconcile broken", None, r#"broken.csv, line 2: column "amount": "#),
    ] {
        let said = output(&db, line, key.as_deref(), &masked).await;
        seen.0.push((line.into(), said.clone()));
        assert!(said.contains(says), "{line}: {said}");
    }
    program.post("/api/v1/jobs/broken/run", json!({})).await.json();
    serve.until_logged("is not a number").await;

    // People repeat the values in their own words.
    let compensations = program.get("/api/v1/compensations").await.json();
    let page_of = |rule: &str| {
        let found = compensations["items"].as_array().unwrap().iter().find(|it| it["rule"] == rule);
        format!("/compensations/{}", found.unwrap()["id"])
    };
    for (page, target, field, card) in [
        (page_of("publish"), "/approve", "reason", "a1"),
        (page_of("call"), "/approve", "reason", "b2"),
        (page_of("fail"), "/approve", "reason", "c3"),
        (page_of("ask"), "/comment", "text", "e5"),
        ("/transactions/saga".into(), "/abort", "reason", "j9"),
    ] {
        fill_in(&mut browser, &page, target, (field, &format!("About {RESPELLED}-{card}")), &mut seen).await;
    }
    serve.until_logged("invalid input syntax for type bigint").await;
    until("the statement has failed", async || {
        db.count("evenkeel_compensations WHERE status = 'failed'").await == 1
    })
    .await;
    until("both messages have failed", async || db.count("evenkeel_held WHERE error IS NOT NULL").await == 2)
        .await;

    // The receivers get the true values.
    let called = async || provider.calls().into_iter().find(|call| call.uri.starts_with("/cards"));
    assert_eq!(until_some("the provider is called", called).await.uri, "/cards/QZ7K%20WX9P%20B2");
    let published = db.json("messages list").await.remove(0);
    assert_eq!(published["key"], format!("{STEM} A1"));
    assert_eq!(db.count(&format!("evenkeel_held WHERE error LIKE '%{STEM} A1%'")).await, 1);

    let mut pages = walk_pages(&mut browser, &mut seen).await;
    let reason = format!("Not {RESPELLED}-h8");
    fill_in(&mut browser, "/message?id=order", "/dead-letters/discard", ("reason", &reason), &mut seen).await;
    let reason = format!("Not {RESPELLED}-a1");
    fill_in(&mut browser, "/failures", "/dead-letters/discard", ("reason", &reason), &mut seen).await;
    let pause = json!({ "service": "relay:default", "reason": format!("Until {CARD} is settled") });
    program.post("/api/v1/services/pause", pause).await.json();
    pages.extend(walk_pages(&mut browser, &mut seen).await);
    walk_api(&mut program, &mut seen).await;
    for reached in
        ["/audit.csv", "/discrepancies.csv", "/discrepancies/", "/runs/", "/failures/group", "/message?"]
    {
        assert!(pages.iter().any(|page| page.starts_with(reached)), "{reached} is not among {pages:?}");
    }

    seen.0.push(("the metrics".into(), serve.get("/metrics").await.1));
    serve.terminate().await;
    seen.0.push(("the log".into(), serve.log()));
    seen.0.extend(chat.calls().iter().map(|call| ("an alert".into(), call.body.to_string())));
    assert!(seen.leaks().is_empty(), "{}", seen.leaks().join("\n\n"));
}
