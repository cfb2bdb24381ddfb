//! What a request calls.

use std::{future::pending, marker::PhantomData};

use anyhow::{Result, bail, ensure};
use evenkeel_buffer::{Buffer, Failure};
use evenkeel_cache::{Cache, Caches};
use evenkeel_consumer::{Request, RequestKeys, Transitions};
use evenkeel_coordinator::{
    Branch, Coordinator, Guard, HeldMessage, Plan, Reservation, Saga, Status, Step, Tcc,
};
use evenkeel_idgen::Counter;
use evenkeel_outbox::{Message, Outbox};
use evenkeel_servers::Scratch;
use evenkeel_store::{Backend, Dialect, sql};
use sqlx::{Pool, Transaction};
use tokio_util::task::AbortOnDropHandle;

use super::{Shop, new_id, place_order};
use crate::{load::timed, report::Table, store::execute};

struct Clients<'a, DB: Backend> {
    shop: &'a Shop<DB>,
    count: usize,
    seconds: f64,
    table: &'a mut Table,
}

pub(super) async fn measure<DB: Backend>(
    shop: &Shop<DB>,
    count: usize,
    seconds: f64,
    table: &mut Table,
) -> Result<()> {
    let mut clients = Clients { shop, count, seconds, table };
    clients.in_a_transaction().await?;
    clients.across_services().await?;
    clients.on_the_request_path().await
}

impl<DB: Backend> Clients<'_, DB> {
    /// Each call gets a new id.
    async fn time(&mut self, name: &'static str, call: impl AsyncFn(&str) -> Result<()>) -> Result<()> {
        let call = async || call(&new_id()).await;
        // This opens the connections and prepares the statements.
        timed(self.count, self.seconds / 5.0, &call).await?;
        self.table.record(name, &timed(self.count, self.seconds, &call).await?);
        Ok(())
    }

    /// Times a transaction that places an order, and then does `more`.
    async fn time_order(
        &mut self,
        name: &'static str,
        more: impl AsyncFn(&mut Transaction<'static, DB>, &str) -> Result<()>,
    ) -> Result<()> {
        let shop = self.shop;
        self.time(name, async |id| {
            let mut tx = shop.begin().await?;
            place_order::<DB>(&mut tx, id).await?;
            more(&mut tx, id).await?;
            Ok(tx.commit().await?)
        })
        .await
    }

    async fn in_a_transaction(&mut self) -> Result<()> {
        self.time_order("an order alone", async |_, _| Ok(())).await?;
        let outbox = Outbox::new();
        self.time_order("with a message", async |tx, id| {
            Ok(outbox.enqueue(tx, Message::bytes("orders", [b'x'; 256]).key(id)).await.map(drop)?)
        })
        .await?;
        let keys = RequestKeys::new(&self.shop.database);
        self.time_order("with a request key", async |tx, id| {
            match keys.start::<i64>(tx, "orders", id, &id).await? {
                Request::First(started) => Ok(started.finish(tx, 7).await.map(drop)?),
                _ => bail!("a new key was known"),
            }
        })
        .await?;
        let orders = Transitions::new("orders", "id", "status").stage(["placed"]).stage(["paid"]);
        self.time_order("with a transition", async |tx, id| {
            Ok(orders.advance(tx, id, "paid").await.map(drop)?)
        })
        .await?;
        let guard = Guard::new(&self.shop.pool);
        self.time("under a participant's guard", async |id| {
            let branch = Branch::from_query(&format!("gid={id}&trans_type=saga&branch_id=01&op=action"))?;
            // A participant that finds SQLite busy says "not yet", and is called again.
            loop {
                match guard.run(&branch, async |tx| Ok(place_order::<DB>(tx, id).await?)).await {
                    Ok(()) => return Ok(()),
                    Err(evenkeel_coordinator::Failure::NotYet) => {}
                    Err(failure) => bail!("{failure:?}"),
                }
            }
        })
        .await
    }

    async fn across_services(&mut self) -> Result<()> {
        let (shop, has_xa) = (self.shop, self.shop.database.dialect() != Dialect::Sqlite);
        let mut coordinator =
            Coordinator::new(&shop.pool, "shop")?.function("step", async |_, (): ()| Ok(()));
        if has_xa {
            coordinator = coordinator.database("east", &shop.pool)?.database("west", &shop.pool)?;
        }
        let _serving = AbortOnDropHandle::new(tokio::spawn(coordinator.clone().serve(pending())));
        let committed = async |id: &str| {
            ensure!(coordinator.wait(id).await?.status == Status::Committed, "{id} did not commit");
            Ok(())
        };
        let run = async |plan: Plan| committed(&coordinator.start(plan).await?.id).await;
        let (step, reservation) = (Step::new("step", &())?, Reservation::new("step", &())?);
        let saga = |id: &str| Saga::new(id).step(step.clone()).step(step.clone());
        self.time("a saga of two steps", async |id| run(saga(id).into()).await).await?;
        self.time("a saga that starts with an order", async |id| {
            let mut tx = shop.begin().await?;
            place_order::<DB>(&mut tx, id).await?;
            coordinator.start_in(&mut tx, saga(id)).await?;
            tx.commit().await?;
            committed(id).await
        })
        .await?;
        let tcc = |id: &str| Tcc::new(id).step(reservation.clone()).step(reservation.clone());
        self.time("a TCC of two steps", async |id| run(tcc(id).into()).await).await?;
        self.time("a held message", async |id| {
            coordinator.start(HeldMessage::new(id, "step").publish("orders", Some(id), &id)?).await?;
            coordinator.confirm(id).await?;
            committed(id).await
        })
        .await?;
        if has_xa {
            self.time("two orders in two phases", async |id| {
                let commit = coordinator.two_phase(["east", "west"]).run(async |on| {
                    place_order::<DB>(on.database::<DB>("east")?, id).await?;
                    place_order::<DB>(on.database::<DB>("west")?, &new_id()).await
                });
                Ok(commit.await?)
            })
            .await?;
        }
        Ok(())
    }

    async fn on_the_request_path(&mut self) -> Result<()> {
        let shop = self.shop;
        let counter = Counter::new(&shop.pool, "receipts");
        self.time("a reserved range of ids", async |_| Ok(counter.reserve(10).await.map(drop)?)).await?;

        let caches = Caches::builder(&shop.pool).start().await?;
        let cache: Cache<String, usize> =
            caches.cache("orders").load(async |id: String| Ok::<_, sqlx::Error>(Some(id.len())))?;
        self.time("an order with an invalidation", async |id| {
            let mut tx = shop.begin().await?;
            place_order::<DB>(&mut tx, id).await?;
            cache.invalidate(&mut tx, id).await?;
            Ok(caches.commit(tx).await?)
        })
        .await?;

        let (folder, before) = (Scratch::new("buffer")?, shop.orders().await?);
        let buffer = Buffer::builder(shop.pool.clone(), "orders", Orders(PhantomData));
        let buffer = buffer.open(folder.path().join("buffer.db")).await?;
        self.time("an order through the buffer", async |id| Ok(buffer.put(id, &()).await?)).await?;
        buffer.flush().await?;
        buffer.close().await;
        ensure!(shop.orders().await? > before, "the buffer applied nothing");
        Ok(())
    }
}

struct Orders<DB>(PhantomData<fn() -> DB>);

impl<DB: Backend> evenkeel_buffer::Table for Orders<DB> {
    type Database = DB;
    type Value = ();

    async fn put(&self, tx: &mut DB::Connection, id: &str, (): ()) -> Result<(), Failure> {
        Ok(place_order::<DB>(tx, id).await?)
    }

    async fn delete(&self, tx: &mut DB::Connection, id: &str) -> Result<(), Failure> {
        Ok(execute::<DB>(sql("DELETE FROM orders WHERE id = $1").bind(id), tx).await.map(drop)?)
    }

    async fn get(&self, _: &Pool<DB>, _: &str) -> sqlx::Result<Option<()>> {
        Err(sqlx::Error::Protocol("the benchmark only writes".into()))
    }
}
