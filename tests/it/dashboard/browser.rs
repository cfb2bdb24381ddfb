//! The dashboard in headless Chromium, served by the real binary.

use evenkeel_servers::Chromium;
use evenkeel_tests::{Server, until};
use fantoccini::{ClientBuilder, Locator, elements::Element};
use hyper_util::client::legacy::connect::HttpConnector;

use super::*;

pub(super) struct Browser {
    pub client: fantoccini::Client,
    driver: Chromium,
}

impl Browser {
    pub(super) async fn open(scripts: bool) -> Self {
        let driver = tokio::task::spawn_blocking(Chromium::start).await.unwrap().unwrap();
        let (binary, args) = driver.options();
        let prefs =
            json!({ "profile.managed_default_content_settings.javascript": if scripts { 1 } else { 2 } });
        let options = json!({ "goog:chromeOptions": { "binary": binary, "args": args, "prefs": prefs } });
        let client = ClientBuilder::new(HttpConnector::new())
            .capabilities(options.as_object().unwrap().clone())
            .connect(&driver.url())
            .await
            .unwrap();
        client.set_window_size(1280, 900).await.unwrap();
        Self { client, driver }
    }

    /// Sends an event of the Enter key through DevTools, since WebDriver cannot mark one as a held key's repeat.
    pub(super) async fn enter(&self, kind: &str, is_repeat: bool) {
        let session = self.client.session_id().await.unwrap().unwrap();
        let event = json!({ "type": kind, "key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13, "autoRepeat": is_repeat });
        let command = json!({ "cmd": "Input.dispatchKeyEvent", "params": event });
        let url = format!("{}/session/{session}/goog/cdp/execute", self.driver.url());
        let request = evenkeel_http::client().unwrap().post(url).body(command.to_string());
        request.send().await.unwrap().error_for_status().unwrap();
    }

    /// An element, once the page has stood long enough for its buttons to work.
    pub(super) async fn ready(&self, xpath: &str) -> Element {
        self.find(xpath).await;
        let still = "return document.readyState == 'complete' && document.getAnimations().length == 0";
        let is_still = async || self.client.execute(still, Vec::new()).await.is_ok_and(|still| still == true);
        until("the page takes clicks", is_still).await;
        self.find(xpath).await
    }

    async fn find(&self, xpath: &str) -> Element {
        self.client
            .wait()
            .for_element(Locator::XPath(xpath))
            .await
            .unwrap_or_else(|error| panic!("{xpath}: {error}"))
    }

    pub(super) async fn click(&self, text: &str) {
        let open = "[not(ancestor::details[not(@open)]) or self::summary]";
        let kinds = "[self::button or self::a or self::summary]";
        let xpath = format!("//*{kinds}[starts-with(normalize-space(), '{text}')]{open}");
        // A page that keeps itself current may replace the element just before the click.
        until(&format!("{text} is clicked"), async || self.ready(&xpath).await.click().await.is_ok()).await;
    }

    /// Types into the field that has the focus, and moves on with Tab or sends with Enter.
    async fn keys(&self, keys: &str) {
        self.client
            .active_element()
            .await
            .unwrap()
            .send_keys(&keys.replace('\t', "\u{e004}").replace('\n', "\u{e007}"))
            .await
            .unwrap();
    }

    pub(super) async fn sees(&self, text: &str) {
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
    let browser = Browser::open(true).await;

    // The first admin comes by the link that the server prints, and invites a colleague.
    serve.until_logged("/setup?link=").await;
    let link = serve.log().split_whitespace().find(|word| word.contains("/setup?link=")).unwrap().to_owned();
    browser.client.goto(&link).await.unwrap();
    browser.find("//input[@name='name']").await.click().await.unwrap();
    browser.keys(&format!("ada\t{PASSWORD}\n")).await;
    browser.sees("3 compensations wait for approval").await;
    browser.click("Users").await;
    browser.click("Invite someone").await;
    browser.find("//details[@open]//input[@name='name']").await.click().await.unwrap();
    browser.keys("bob\tapprover").await;
    browser.click("Make the link").await;
    let invitation = browser.ready("//*[@id='secret']").await.text().await.unwrap();

    // She proposes a repair, and cannot approve it.
    let case = format!("{}/discrepancies/{}", serve.url().await, shop.discrepancy(102).await.id);
    browser.client.goto(&case).await.unwrap();
    browser.click("Propose another").await;
    browser.find("//select[@name='rule']").await.select_by_value("correct").await.unwrap();
    browser.find("//details[@open]//textarea").await.click().await.unwrap();
    browser.keys("The bank confirms ten euros.").await;
    browser.ready("//button[.='Propose']").await.click().await.unwrap();
    browser.sees("You proposed it, so someone else approves it").await;

    // No page runs users' text, or is wider than a phone.
    browser.client.set_window_size(390, 800).await.unwrap();
    for page in every_page(&shop).await {
        browser.client.goto(&format!("{}{page}", serve.url().await)).await.unwrap();
        let facts = "const page = document.documentElement; return [page.scrollWidth <= page.clientWidth, document.querySelectorAll('main img').length, getComputedStyle(document.body).margin]";
        assert_eq!(
            browser.client.execute(facts, Vec::new()).await.unwrap(),
            json!([true, 0, "0px"]),
            "{page}"
        );
    }
    browser.client.set_window_size(1280, 900).await.unwrap();
    browser.click("Sign out").await;

    // He chooses his password, gets to the repair by keyboard, and watches it happen.
    browser.sees("Sign in").await;
    browser.client.goto(&invitation).await.unwrap();
    browser.find("//input[@name='password']").await.click().await.unwrap();
    browser.keys(&format!("{PASSWORD}\n")).await;
    browser.click("Sign out").await;
    browser.sign_in("bob").await;
    browser.keys("ga").await;
    browser.sees("The bank confirms ten euros").await;
    browser.keys("j\n").await;
    assert!(browser.find("//tr[@class='differs']").await.text().await.unwrap().contains("1012.50"));
    browser.sees("Timeline").await;
    browser.click("Approve").await;
    browser.sees("the sides agree after the compensation").await;
    assert!(shop.has_amount(102, "10.00").await && shop.has_amount(101, "11.00").await);
    assert_eq!(shop.timeline(102).await, "found proposed voided proposed approved done resolved");

    browser.client.goto(&link).await.unwrap();
    browser.find("//input[@name='name']").await.click().await.unwrap();
    browser.keys(&format!("eve\t{PASSWORD}\n")).await;
    browser.sees("this link has been used").await;
    browser.client.close().await.unwrap();
    until("the charts have a point", async || shop.db.count("evenkeel_samples").await > 0).await;
}
