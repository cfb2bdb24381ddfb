//! What was done about a record before: under its own discrepancy, and under other names or keys of its job.

use std::collections::{BTreeMap, HashMap};

use evenkeel_store::{Executor, Result, Value};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Compensation, CompensationStatus, Discrepancy, DiscrepancyStatus, Stake,
    book::rows,
    case::Case,
    definition::Definitions,
    discrepancy::{job_seed, key_hash},
};

/// How many earlier repairs a compensation shows.
const SHOWN: usize = 10;

/// Another compensation for the same record, which has or may have taken effect.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct EarlierRepair {
    /// Its number.
    pub id: i64,
    /// Its job, which may have been renamed since.
    pub job: String,
    /// The rule that gave its action.
    pub rule: String,
    /// Where it stands.
    pub status: CompensationStatus,
    /// The money that was in doubt.
    #[serde(flatten)]
    pub stake: Stake,
    /// When it last changed.
    pub updated_at: Timestamp,
    /// Whether both have one idempotency key, so that a receiver acts on only one of them.
    pub same_idempotency_key: bool,
}

/// What other discrepancies say about one discrepancy's record.
#[derive(Debug, Default)]
pub(crate) struct History {
    /// The compensations of jobs that see the same record.
    pub compensations: Vec<Compensation>,
    /// Those of any other discrepancy that have the idempotency key of its active compensation.
    pub lookalikes: Vec<Compensation>,
    /// One of those other discrepancies that people have ignored.
    pub ignored: Option<i64>,
}

impl History {
    /// The history of each case that has one, by its discrepancy's id.
    pub(crate) async fn of(cases: &[Case], on: &mut impl Executor) -> Result<HashMap<i64, Self>> {
        let definitions = Definitions::read(on).await?;
        let mut seekers = HashMap::<i64, Vec<&Discrepancy>>::new();
        for Case { discrepancy, .. } in cases {
            for hash in other_hashes(discrepancy, &definitions)? {
                seekers.entry(hash).or_default().push(discrepancy);
            }
        }
        let hashes: Vec<_> = seekers.keys().copied().collect();
        let mut histories = HashMap::<i64, Self>::new();
        for hashes in hashes.chunks(5000) {
            let select =
                rows::select_discrepancies().and("key_hash = ANY(?)", Some(Value::list(hashes.to_vec())));
            for Case { discrepancy: other, compensations, .. } in
                rows::cases(select, Timestamp::now(), on).await?
            {
                for ours in &seekers[&other.hash] {
                    let keys_recur = definitions.of(&ours.job).next().is_some_and(|it| it.keys_recur);
                    if keys_recur && ours.period != other.period {
                        continue;
                    }
                    let history = histories.entry(ours.id).or_default();
                    history.compensations.extend_from_slice(&compensations);
                    if other.status == DiscrepancyStatus::Ignored {
                        history.ignored = Some(other.id);
                    }
                }
            }
        }
        let active: Vec<_> = cases.iter().filter_map(Case::active).collect();
        for some in active.chunks(5000) {
            let keys = Value::list(some.iter().map(|it| &it.idempotency_key));
            let select = rows::select_compensations().and("idempotency_key = ANY(?)", Some(keys));
            let mut found = rows::compensations(select, on).await?;
            found.sort_by(|a, b| a.idempotency_key.cmp(&b.idempotency_key));
            for ours in some {
                let first = found.partition_point(|it| it.idempotency_key < ours.idempotency_key);
                let same_key =
                    found[first..].iter().take_while(|it| it.idempotency_key == ours.idempotency_key);
                for other in same_key.filter(|it| it.discrepancy != ours.discrepancy) {
                    let history = histories.entry(ours.discrepancy).or_default();
                    if !history.compensations.contains(other) {
                        history.lookalikes.push(other.clone());
                    }
                }
            }
        }
        Ok(histories)
    }

    /// The record's other compensations, here and in its own case, oldest first.
    pub(crate) fn before<'a>(&'a self, compensation: &Compensation, case: &'a Case) -> Vec<&'a Compensation> {
        let own = case.compensations.iter().filter(|it| it.id != compensation.id);
        let mut all: Vec<_> = own.chain(&self.compensations).collect();
        all.sort_by_key(|it| it.id);
        all
    }

    /// A compensation of another job that a receiver could not tell from this one.
    pub(crate) fn clash(&self, compensation: &Compensation) -> Option<&Compensation> {
        self.lookalikes
            .iter()
            .find(|it| it.idempotency_key == compensation.idempotency_key && it.may_take_effect())
    }

    /// What people must know before they decide about a compensation.
    pub(crate) fn earlier_repairs(&self, compensation: &Compensation, case: &Case) -> Vec<EarlierRepair> {
        let mut earlier = self.before(compensation, case);
        earlier.retain(|it| it.may_take_effect());
        let mut shown: Vec<_> = earlier.iter().rev().take(SHOWN).rev().map(|it| (*it, true)).collect();
        shown.extend(self.clash(compensation).map(|it| (it, it.action == compensation.action)));
        let repair = |(it, keeps_its_key): (&Compensation, bool)| EarlierRepair {
            id: it.id,
            job: it.job.clone(),
            rule: it.rule.clone(),
            status: it.status,
            stake: it.stake.clone(),
            updated_at: it.updated_at,
            same_idempotency_key: keeps_its_key && it.idempotency_key == compensation.idempotency_key,
        };
        shown.into_iter().map(repair).collect()
    }
}

/// The hashes under which the jobs that see this record, with any key that they have had, would have stored it.
fn other_hashes(discrepancy: &Discrepancy, definitions: &Definitions) -> Result<Vec<i64>> {
    let jobs: Vec<_> =
        definitions.jobs().filter(|job| definitions.may_share_records(&discrepancy.job, job)).collect();
    if jobs.len() == 1 && definitions.of(&discrepancy.job).count() == 1 {
        return Ok(Vec::new());
    }
    let (key, evidence) = (discrepancy.key.get()?, discrepancy.evidence.get()?);
    let fields = evidence.right.iter().chain(&evidence.left).flat_map(|row| &row.values).chain(&key);
    let values: BTreeMap<_, _> =
        fields.map(|(name, value)| (name.to_lowercase(), value.as_deref().unwrap_or_default())).collect();
    let joined = |names: &[String]| {
        names.iter().map(|name| values.get(name).copied()).collect::<Option<Vec<_>>>().map(|it| it.join(","))
    };
    let key_as_it_is = key.values().map(|it| it.as_deref().unwrap_or_default()).collect::<Vec<_>>().join(",");
    let mut spellings = vec![key_as_it_is];
    spellings.extend(definitions.of(&discrepancy.job).filter_map(|it| joined(&it.key)));

    let mut hashes = Vec::new();
    for job in jobs {
        let theirs: Vec<_> = definitions.of(job).filter_map(|it| joined(&it.key)).collect();
        hashes.extend(theirs.iter().chain(&spellings).map(|values| key_hash(job_seed(job), values)));
    }
    hashes.retain(|hash| *hash != discrepancy.hash);
    hashes.sort_unstable();
    hashes.dedup();
    Ok(hashes)
}
