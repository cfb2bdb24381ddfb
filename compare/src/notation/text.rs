//! Text, as saving a file may have changed it.

use std::borrow::Cow;

use unicode_normalization::UnicodeNormalization;

/// `str::trim`, quick for the usual cell that has no padding.
#[inline(always)]
pub(crate) fn trim(text: &str) -> &str {
    match text.as_bytes() {
        [b'!'..=b'~', .., b'!'..=b'~'] | [] => text,
        _ => text.trim(),
    }
}

/// Undoes what saving a file does to text: other line ends, and accents stored as separate characters.
pub(crate) fn tidy(text: &str) -> Cow<'_, str> {
    if is_tidy(text) || !text.contains('\r') && unicode_normalization::is_nfc(text) {
        return text.into();
    }
    text.replace("\r\n", "\n").replace('\r', "\n").nfc().collect()
}

/// Whether the text is printable ASCII with no padding, and not empty. It looks at eight bytes at a time.
#[inline(always)]
pub(super) fn is_tidy(text: &str) -> bool {
    const ONES: u64 = u64::MAX / 255;
    let bytes = text.as_bytes();
    let flags =
        |word: &[u8; 8]| u64::from_le_bytes(*word) | u64::from_le_bytes(*word).wrapping_sub(0x20 * ONES);
    let printable = match bytes.last_chunk() {
        Some(last) => {
            bytes.as_chunks().0.iter().fold(flags(last), |all, word| all | flags(word)) & (0x80 * ONES) == 0
        }
        None => bytes.iter().all(|byte| byte.cast_signed() >= 0x20),
    };
    printable && !matches!(bytes, [] | [b' ', ..] | [.., b' '])
}
