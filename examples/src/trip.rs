//! A saga over HTTP: a trip books a flight and a room, and gives the flight back if there is no room.

use std::future::pending;

use axum::{
    Router,
    extract::{Path, State},
    routing::post,
};
use evenkeel_coordinator::{Branch, Coordinator, Failure, Guard, Op, Outcome, Saga, Step};
use sqlx::{PgPool, Postgres};
use tokio::net::TcpListener;

/// A participant. It would be a service of its own, with its own database.
async fn book(State(guard): State<Guard<Postgres>>, Path(what): Path<String>, branch: Branch) -> Outcome {
    let change: i64 = if branch.op == Op::Action { -1 } else { 1 };
    let update = sqlx::query("UPDATE vacancies SET free = free + $1 WHERE what = $2 AND free + $1 >= 0");
    guard
        .run(&branch, async |tx| match update.bind(change).bind(&what).execute(tx).await?.rows_affected() {
            0 => Err(Failure::refused(format!("no {what} are left"))),
            _ => Ok(()),
        })
        .await
}

/// Books two trips where there are two flights and one room, on a migrated database. Gives what is left.
pub async fn run(pool: PgPool) -> anyhow::Result<Vec<(String, i64)>> {
    let tables = "CREATE TABLE vacancies (what text, free bigint); CREATE TABLE trips (id text);
                  INSERT INTO vacancies VALUES ('flights', 2), ('rooms', 1)";
    sqlx::raw_sql(tables).execute(&pool).await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let agency = format!("http://{}", listener.local_addr()?);
    let routes = Router::new().route("/{what}", post(book)).with_state(Guard::new(&pool));
    let participants = tokio::spawn(axum::serve(listener, routes).into_future());

    let coordinator = Coordinator::new(&pool, "trips")?.allow(&agency)?;
    let serving = tokio::spawn(coordinator.clone().serve(pending()));
    for id in ["trip-1", "trip-2"] {
        let mut saga = Saga::new(id);
        for url in [format!("{agency}/flights"), format!("{agency}/rooms")] {
            saga = saga.step(Step::new(&url, &id)?.compensate(&url));
        }
        // The saga runs if and only if the trip is stored.
        let mut tx = pool.begin().await?;
        sqlx::query("INSERT INTO trips VALUES ($1)").bind(id).execute(&mut *tx).await?;
        coordinator.start_in(&mut tx, saga).await?;
        tx.commit().await?;

        let ended = coordinator.wait(id).await?;
        println!("{id} is {} {}", ended.status, ended.reason.unwrap_or_default());
    }
    serving.abort();
    participants.abort();
    Ok(sqlx::query_as("SELECT * FROM vacancies ORDER BY what").fetch_all(&pool).await?)
}
