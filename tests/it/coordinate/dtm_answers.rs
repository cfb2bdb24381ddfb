//! Answers whose status says 200 and whose body says otherwise, as DTM's participants may give them.

use axum::{Json, Router, body::Body};
use evenkeel_coordinator::{Happening, Saga, Step};
use evenkeel_tests::{Db, Server, until_some};
use futures_util::{StreamExt, stream};

use super::{Instance, coordinator, millis, participant::listen};

#[tokio::test]
async fn a_body_that_dtm_takes_for_a_refusal_is_never_taken_for_done() {
    // It sends the parts of its payload one after another, and `null` breaks the connection.
    let echo = async |Json(parts): Json<Vec<Option<String>>>| {
        Body::from_stream(stream::iter(parts).then(async |part| {
            tokio::time::sleep(millis(20)).await;
            part.ok_or("the participant died")
        }))
    };
    let db = Db::new(Server::Sqlite).await;
    let (url, _server) = listen(Router::new().fallback(echo)).await;
    let (caller, _instance) = (coordinator(&db, &url, 1), Instance::start(coordinator(&db, &url, 1)));
    let long = " ".repeat(200_000);
    let long = Some(long.as_str());
    let answers = [
        (vec![Some(r#"{"dtm_result":"SUCCESS"}"#)], Happening::Done),
        (vec![long, Some("failure is no word of DTM's")], Happening::Done),
        (vec![Some(r#"{"dtm_result": "FAILURE", "message": "no money"}"#)], Happening::Refused),
        (vec![Some("FAILURE\n")], Happening::Refused),
        (vec![Some(r#"{"dtm_result":"ONGOING"}"#)], Happening::NotYet),
        (vec![Some(r#"{"memo":"FAILURE"}"#)], Happening::Unknown),
        (vec![long, Some("a FAIL"), Some("URE"), long, long], Happening::Unknown),
        (vec![Some(r#"{"dtm_result":"#), None], Happening::Unknown),
    ];
    for (id, (parts, meaning)) in answers.into_iter().enumerate() {
        let id = id.to_string();
        caller.start(Saga::new(&id).step(Step::new(&url, &parts).unwrap())).await.unwrap();
        let first = async || caller.status(&id).await.unwrap().timeline.first().map(|moment| moment.what);
        assert_eq!(until_some("it is answered", first).await, meaning, "answer {id}");
    }
}
