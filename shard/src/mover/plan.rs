//! Choosing the buckets that even the shards out.

use std::{cmp::Reverse, collections::BTreeMap};

use evenkeel_store::Bucket;

/// The fewest moves, as bucket, old shard and new shard, after which the `takers` have all buckets in even shares.
pub(super) fn balance(owners: &BTreeMap<Bucket, usize>, takers: &[bool]) -> Vec<(Bucket, usize, usize)> {
    let mut held = vec![Vec::new(); takers.len()];
    owners.iter().for_each(|(bucket, shard)| held[*shard].push(*bucket));
    // The buckets that are left over stay with those that have the most.
    let mut order: Vec<_> = (0..takers.len()).filter(|shard| takers[*shard]).collect();
    order.sort_by_key(|shard| Reverse(held[*shard].len()));
    let mut shares = vec![0; takers.len()];
    for (rank, shard) in order.iter().enumerate() {
        shares[*shard] = owners.len() / order.len() + usize::from(rank < owners.len() % order.len());
    }
    let shards = || held.iter().zip(&shares).enumerate();
    let surplus = shards()
        .flat_map(|(shard, (held, share))| held.iter().skip(*share).map(move |bucket| (*bucket, shard)));
    let room = shards()
        .flat_map(|(shard, (held, share))| std::iter::repeat_n(shard, share.saturating_sub(held.len())));
    surplus.zip(room).map(|((bucket, from), to)| (bucket, from, to)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_map_is_evened_out_and_no_shard_both_gives_and_takes() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut takers: Vec<_> = (0..random.usize(1..9)).map(|_| random.u8(..4) > 0).collect();
            takers[0] = true;
            let used = random.usize(1..=takers.len());
            let mut owners: BTreeMap<_, _> =
                Bucket::all().map(|bucket| (bucket, random.usize(..used))).collect();
            let moves = balance(&owners, &takers);
            for (bucket, from, to) in &moves {
                assert_eq!(owners.insert(*bucket, *to), Some(*from));
                assert!(moves.iter().all(|other| other.1 != *to));
            }
            let even = Bucket::COUNT / takers.iter().filter(|takes| **takes).count();
            for (shard, takes) in takers.iter().enumerate() {
                let count = owners.values().filter(|owner| **owner == shard).count();
                assert!(if *takes { count == even || count == even + 1 } else { count == 0 });
            }
            assert_eq!(balance(&owners, &takers), []);
        }
    }
}
