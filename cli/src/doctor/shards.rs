//! The shards, their map, and the replicas.

use anyhow::Result;
use evenkeel_shard::Lag;

use super::{Findings, database};
use crate::{
    settings::Settings,
    shards::{describe_lag, ensure_whole},
};

pub(super) async fn shards(settings: &Settings, findings: &mut Findings) -> Result<()> {
    if let Some(node) = settings.own_node() {
        node.lags(settings.schema.as_ref()).await?.iter().for_each(|lag| replica(lag, findings));
    }
    let Some(shards) = &settings.shards else { return Ok(()) };
    let statuses = shards.status().await;
    for (shard, status) in shards.iter().zip(&statuses) {
        let (check, before) = (format!("shard {}", shard.name()), findings.0.len());
        if shard.node().url != settings.url && database::reach(shard.database(), findings).await {
            database::server(shard.database(), findings).await?;
        }
        findings.0[before..]
            .iter_mut()
            .for_each(|finding| finding.check = format!("{check}, {}", finding.check));
        if let Some(error) = &status.error {
            findings.error(&check, error, "mend that, and run `evenkeel migrate` with this configuration");
        }
        for moving in &status.moving {
            let detail = format!("buckets {} are {} {}", moving.ranges, moving.step, moving.peer);
            findings.warning(
                &check,
                detail,
                "unless a move is running, start `evenkeel relay`, which finishes it",
            );
        }
        status.replicas.iter().for_each(|lag| replica(lag, findings));
    }
    if statuses.iter().all(|status| status.error.is_none()) {
        match ensure_whole(&statuses) {
            Ok(()) => findings.ok("shards", "they have every bucket"),
            Err(error) => findings.error("shards", error, "list every shard under [shards]"),
        }
        if let Err(error) = settings.mover(shards).check_tables().await {
            findings.error("sharding", error, "correct the table, or `tables` under [sharding]");
        }
    }
    if !settings.names_database {
        let detail =
            format!("none is named, so users, jobs and alerts are in the first shard, {}", settings.url);
        findings.warning(
            "database",
            detail,
            "name it under [database], so that a new shard cannot take its place",
        );
    }
    Ok(())
}

fn replica(lag: &Lag, findings: &mut Findings) {
    if lag.healthy {
        findings.ok("replica", describe_lag(lag));
    } else {
        findings.error(
            "replica",
            describe_lag(lag),
            "mend its replication, or correct its URL or its `max_lag`",
        );
    }
}
