//! Transactions across services.

use evenkeel_store::{Error, Result};
use serde_json::{Value, json};

use crate::{
    api::transactions as api,
    operation::{Call, Operation},
    param::text,
};

pub(super) fn pages() -> Vec<Operation> {
    vec![
        Operation::get("/transactions", "Transactions", search)
            .takes(api::listing())
            .takes([text("q", "An id")])
            .shows("transactions.html"),
        Operation::get("/transactions/{id}", "A transaction", api::show)
            .takes([text("id", "Its id").required()])
            .shows("transaction.html"),
    ]
}

async fn search(call: Call) -> Result<Value> {
    let mut page = match call.text("q") {
        None => api::list(call.clone()).await?,
        Some(id) => match api::show(call.with(json!({ "id": id.trim() }))).await {
            Err(Error::Missing(_)) => json!({ "items": [] }),
            found => json!({ "items": [found?] }),
        },
    };
    let stuck = call.dashboard.coordinator.transactions().stuck().await?;
    page["stuck"] = stuck.count().into();
    page["seen"] = json!(stuck);
    Ok(page)
}
