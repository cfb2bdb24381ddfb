//! A second click, or a key that stays down, decides nothing on the page that follows the first.

use std::time::{Duration, Instant};

use evenkeel_tests::Server;
use fantoccini::actions::{InputSource, MOUSE_BUTTON_LEFT, MouseActions, PointerAction};

use super::{browser::Browser, *};

const APPROVE: &str = "//button[.='Approve']";

async fn signed_in(site: &Site, scripts: bool) -> Browser {
    let browser = Browser::open(scripts).await;
    let link = site.users().new_link(&User::shell(), "approver").await.unwrap();
    browser.client.goto(&format!("{}/sign-in?link={link}&next=/approvals", site.url)).await.unwrap();
    browser
}

#[tokio::test(flavor = "multi_thread")]
async fn a_double_click_approves_one_card_with_scripts_and_without() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    for id in 105..=120 {
        site.shop.set_amount(id, "12.00").await;
    }
    reconcile(&site.reconciler, 0).await;
    let approvals = async || site.shop.db.count("evenkeel_audit WHERE action = 'compensation.approve'").await;
    for scripts in [true, false] {
        let browser = signed_in(&site, scripts).await;
        // From here on each page has a notice, and so the next card's button is where the last one's was.
        browser.click("Approve").await;
        browser.sees("is approved").await;
        for gap in [200, 250, 300].map(Duration::from_millis) {
            let (before, element) = (approvals().await, browser.ready(APPROVE).await);
            let place = element.rectangle().await.unwrap();
            let button = MOUSE_BUTTON_LEFT;
            let clicks = MouseActions::new("mouse".into())
                .then(PointerAction::MoveToElement { element, duration: None, x: 0.0, y: 0.0 })
                .then(PointerAction::Down { button })
                .then(PointerAction::Up { button })
                .pause(gap)
                .then(PointerAction::Down { button })
                .then(PointerAction::Up { button });
            browser.client.perform_actions(clicks).await.unwrap();
            evenkeel_tests::until("the first click counts", async || approvals().await > before).await;
            let next = browser.ready(APPROVE).await.rectangle().await.unwrap();
            assert_eq!((approvals().await, next), (before + 1, place), "{gap:?}, scripts: {scripts}");
        }
        browser.client.close().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn enter_that_is_held_or_pressed_twice_sends_no_form_that_it_has_just_unfolded() {
    let site = Site::new(Db::new(Server::Sqlite).await).await;
    let browser = signed_in(&site, true).await;
    let press = async || {
        browser.enter("keyDown", false).await;
        browser.enter("keyUp", false).await;
    };
    let runs = async || site.shop.db.count("evenkeel_audit WHERE action = 'job.run'").await;
    let open_page = async || {
        browser.client.goto(&format!("{}/jobs/payments", site.url)).await.unwrap();
        let summary = json!(browser.ready("//summary[.='Run now']").await);
        browser.client.execute("arguments[0].focus()", vec![summary]).await.unwrap();
        runs().await
    };
    let unsent = "//details[@open]//button[.='Start the run']";

    // On a busy machine the two presses may be so far apart that they count as two.
    let bounce = async || {
        let before = open_page().await;
        let start = Instant::now();
        press().await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        press().await;
        (start.elapsed() < Duration::from_millis(550)).then_some(before)
    };
    let before = evenkeel_tests::until_some("Enter is pressed twice in a moment", bounce).await;
    browser.ready(unsent).await;
    assert_eq!(runs().await, before);

    // The key stays down for longer than a form takes to settle.
    open_page().await;
    browser.enter("keyDown", false).await;
    tokio::time::sleep(Duration::from_millis(700)).await;
    browser.enter("keyDown", true).await;
    browser.enter("keyUp", false).await;
    browser.ready(unsent).await;
    assert_eq!(runs().await, before);

    press().await;
    browser.sees("The run starts in a moment").await;
    assert_eq!(runs().await, before + 1);
    browser.client.close().await.unwrap();
}
