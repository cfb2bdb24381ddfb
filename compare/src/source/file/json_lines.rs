//! JSON Lines: one object on each line.

use super::{Reading, Text};
use crate::{
    Sink,
    error::{Result, invalid},
    source::objects::Objects,
};

pub(super) fn read(reading: Reading<'_>, text: Text<'_>, sink: &mut dyn Sink) -> Result<()> {
    let mut objects = Objects::new(reading.name, reading.request, sink);
    text.lines(|line, text| match text.trim() {
        "" => Ok(()),
        array if array.starts_with('[') => {
            let error =
                invalid!("this is an array, not an object on each line; convert it, as with jq -c '.[]'");
            Err(error.on_line(reading.name, line))
        }
        object => objects.add(line, object),
    })?;
    objects.finish()
}
