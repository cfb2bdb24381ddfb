//! Recognizing the events that were copied from Debezium's outbox table.

use base64::prelude::{BASE64_STANDARD, Engine};

/// Whether a record's `ce_id` is a UUID, and its `id` header the same one: as text, or as Debezium writes 16 bytes.
pub(super) fn is_same_uuid(ce_id: &[u8], header: &[u8]) -> bool {
    let groups = || ce_id.split(|byte| *byte == b'-');
    let in_base64 = || {
        let bytes = hex::decode(groups().collect::<Vec<_>>().concat());
        bytes.is_ok_and(|bytes| BASE64_STANDARD.encode(bytes).as_bytes() == header)
    };
    groups().map(<[u8]>::len).eq([8, 4, 4, 4, 12]) && (header == ce_id || in_base64())
}
