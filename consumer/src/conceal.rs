//! Keeps a message's contents out of the log.

use evenkeel_store::mask::{Mask, Secrets};

use crate::Received;

impl Received {
    /// A text, such as an error, without any value of this message's payload, key or headers. It is for logs, which
    /// know no mask and have more readers than the database has.
    pub fn conceal(&self, text: &str) -> String {
        let payload = Mask::all_values_in(&String::from_utf8_lossy(self.payload().unwrap_or_default()));
        // CloudEvents' headers only say which message it is.
        let headers = self.headers().filter(|(name, _)| !name.starts_with("ce_"));
        let others = headers.filter_map(|(_, value)| value).chain(self.key_bytes());
        let mut secrets = Secrets::from_iter(payload);
        secrets.extend(others.map(String::from_utf8_lossy));
        secrets.hide(text)
    }
}
