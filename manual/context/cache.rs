use evenkeel_cache::{Cache, Caches, Redis};
type Limit = i64;
async fn find_limit(pool: PgPool, account: i64) -> sqlx::Result<Option<Limit>> { given() }
let (pool, caches): (PgPool, Caches) = given();
