//! The comparison itself.
//!
//! Each side is read once, on its own thread ([`scan`]). Every row is typed and shaped ([`shape`]), packed
//! into bytes ([`pack`], [`record`]) and put in one of a fixed number of partitions by a hash of its key ([`partition`]),
//! which spill to disk past the memory budget. Only when both sides have been read whole are the partitions
//! joined, pair by pair ([`join`]). Rows with equal bytes are equal; the others get a closer look ([`agree`]).
//!
//! Nothing depends on the order of a source's rows or on its collation.

pub(crate) mod agree;
pub(crate) mod filter;
pub(crate) mod group;
pub(crate) mod join;
pub(crate) mod pack;
pub(crate) mod partition;
pub(crate) mod plan;
pub(crate) mod record;
pub(crate) mod scan;
pub(crate) mod shape;

/// What is known once both sides have been read.
#[derive(Debug)]
pub(crate) struct Context {
    pub plan: plan::Plan,
    pub with_equal: bool,
    /// For each field, the digits of a second that the left and the right side keep.
    pub time_digits: Vec<[u8; 2]>,
    pub places: [scan::Places; 2],
}
