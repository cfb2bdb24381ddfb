//! What the user says about the two sources and how their rows match. All of it deserialises with serde.

mod matching;
pub mod scalar;
mod source;
mod variables;

pub use matching::{Field, Matching, Tolerance};
pub use scalar::{Bytes, Zone};
pub use source::{
    ClockChange, DateOrder, DecimalMark, Derivation, Format, Origin, Paging, Preset, Scale, Secret, Settings,
};
pub use variables::Variables;
