//! The dashboard in headless Chromium, served by the real binary.

use evenkeel_servers::Chromium;
use evenkeel_tests::{Server, until};
use fantoccini::{ClientBuilder, Locator, elements::Element};
use hyper_util::client::legacy::connect::HttpConnector;

use super::*;

struct Browser(fantoccini::Client);

impl Browser {
    async fn find(&self, xpath: &str) -> Element {
        self.0
            .wait()
            .for_element(Locator::XPath(xpath))
            .await
            .unwrap_or_else(|error| panic!("{xpath}: {error}"))
    }

    async fn click(&self, text: &str) {
        let open = "[not(ancestor::details[not(@open)]) or self::summary]";
        self.find(&format!(
            "//*[self::button or self::a or self::summary][starts-with(normalize-space(), '{text}')]{open}"
        ))
        .await
        .click()
        .await
        .unwrap();
    }

    /// Types into the field that has the focus, and moves on with Tab or sends with Enter.
    async fn keys(&self, keys: &str) {
        self.0
            .active_element()
            .await
            .unwrap()
            .send_keys(&keys.replace('\t', "\u{e004}").replace('\n', "\u{e007}"))
            .await
            .unwrap();
    }

    async fn sees(&self, text: &str) {
        self.find(&format!("//main[contains(normalize-space(), '{text}')]")).await;
    }

    async fn sign_in(&self, name: &str) {
        self.sees("Sign in").await;
        self.find("//input[@name='name']").await.click().await.unwrap();
        self.keys(&format!("{name}\t{PASSWORD}\n")).await;
        self.sees("Overview").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_person_approves_and_sees_the_books_corrected() {
    let shop = Merchant::on(Server::Postgres).await;
    fill(&shop, &shop.reconciler("breaker = false", &rules())).await;
    let serve = shop.db.spawn("serve --listen 127.0.0.1:0", &shop.config("breaker = false", &rules()));
    let chromium = tokio::task::spawn_blocking(Chromium::start).await.unwrap().unwrap();
    let (binary, args) = chromium.options();
    let options =
        json!({ "goog:chromeOptions": { "binary": binary, "args": args } }).as_object().unwrap().clone();
    let browser = Browser(
        ClientBuilder::new(HttpConnector::new())
            .capabilities(options)
            .connect(&chromium.url())
            .await
            .unwrap(),
    );
    browser.0.set_window_size(1280, 900).await.unwrap();

    // The first admin comes by the link that the server prints, and adds a colleague.
    serve.until_logged("/setup?link=").await;
    let link = serve.log().split_whitespace().find(|word| word.contains("/setup?link=")).unwrap().to_owned();
    browser.0.goto(&link).await.unwrap();
    browser.find("//input[@name='name']").await.click().await.unwrap();
    browser.keys(&format!("ada\t{PASSWORD}\n")).await;
    browser.sees("3 compensations wait for approval").await;
    browser.click("Users").await;
    browser.click("Add a user").await;
    browser.find("//details[@open]//input[@name='name']").await.click().await.unwrap();
    browser.keys(&format!("bob\tapprover\t{PASSWORD}\n")).await;
    browser.sees("User added").await;

    // She proposes a repair, and cannot approve it.
    let case = format!("{}/discrepancies/{}", serve.url().await, shop.discrepancy(102).await.id);
    browser.0.goto(&case).await.unwrap();
    browser.click("Propose another").await;
    browser.find("//select[@name='rule']").await.select_by_value("correct").await.unwrap();
    browser.find("//details[@open]//textarea").await.click().await.unwrap();
    browser.keys("The bank confirms ten euros.\t\n").await;
    browser.sees("You proposed it, so someone else approves it").await;

    // No page runs users' text, or is wider than a phone.
    browser.0.set_window_size(390, 800).await.unwrap();
    for page in every_page(&shop).await {
        browser.0.goto(&format!("{}{page}", serve.url().await)).await.unwrap();
        let facts = "const page = document.documentElement; return [page.scrollWidth <= page.clientWidth, document.querySelectorAll('main img').length, getComputedStyle(document.body).margin]";
        assert_eq!(browser.0.execute(facts, Vec::new()).await.unwrap(), json!([true, 0, "0px"]), "{page}");
    }
    browser.0.set_window_size(1280, 900).await.unwrap();
    browser.click("Sign out").await;

    // He gets there by keyboard, and watches the repair happen.
    browser.sign_in("bob").await;
    browser.keys("ga").await;
    browser.sees("The bank confirms ten euros").await;
    browser.keys("j\n").await;
    assert!(browser.find("//tr[@class='differs']").await.text().await.unwrap().contains("1012.50"));
    browser.sees("Timeline").await;
    browser.find("//button[.='Approve']").await.click().await.unwrap();
    browser.sees("the sides agree after the compensation").await;
    assert!(shop.has_amount(102, "10.00").await && shop.has_amount(101, "11.00").await);
    assert_eq!(shop.timeline(102).await, "found proposed voided proposed approved done resolved");

    browser.0.goto(&link).await.unwrap();
    browser.find("//input[@name='name']").await.click().await.unwrap();
    browser.keys(&format!("eve\t{PASSWORD}\n")).await;
    browser.sees("this link has been used").await;
    browser.0.close().await.unwrap();
    until("the charts have a point", async || shop.db.count("evenkeel_samples").await > 0).await;
}
