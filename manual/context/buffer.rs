use evenkeel_buffer::{Buffer, Failure, Table};
struct Requests;
#[derive(serde::Serialize, serde::Deserialize)]
struct Request;
async fn upsert(tx: &mut PgConnection, id: &str, request: Request) -> sqlx::Result<()> { given() }
async fn remove(tx: &mut PgConnection, id: &str) -> sqlx::Result<()> { given() }
async fn find(pool: &PgPool, id: &str) -> sqlx::Result<Option<Request>> { given() }
let (pool, id, request): (PgPool, String, Request) = given();
