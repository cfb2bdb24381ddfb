//! A difference as a line of JSON. There may be millions, so it is written straight from the packed rows.

use super::{Difference, Found, Hand, Kind, Pair};
use crate::{
    engine::{plan::Planned, record},
    value::json,
};

/// The names of the members that describe a row.
struct Names {
    values: &'static str,
    file: &'static str,
    line: &'static str,
}

const LEFT: Names = Names { values: ",\"left\":", file: ",\"left_file\":", line: ",\"left_line\":" };
const RIGHT: Names = Names { values: ",\"right\":", file: ",\"right_file\":", line: ",\"right_line\":" };
const LISTED: Names = Names { values: "{\"values\":", file: ",\"file\":", line: ",\"line\":" };

impl Difference<'_> {
    /// Appends the difference as one JSON object, in which every value is a string or null.
    pub fn write_json(self, out: &mut String) {
        out.push_str("{\"kind\":\"");
        out.push_str(self.kind().name());
        out.push_str("\",\"key\":");
        self.write_key(out);
        out.push_str(",\"fields\":[");
        for (at, field) in self.differing().enumerate() {
            if at > 0 {
                out.push(',');
            }
            out.push_str(&field.json_name);
        }
        out.push(']');
        self.write_side(Hand::Left, &LEFT, out);
        self.write_side(Hand::Right, &RIGHT, out);
        out.push('}');
    }

    #[inline(always)]
    fn write_side(self, hand: Hand, names: &Names, out: &mut String) {
        match self.row(hand) {
            Some(row) => row.write_json(names, out),
            None => out.extend([names.values, "null"]),
        }
        if self.count(hand) > 1 || self.kind() == Kind::Duplicate {
            self.write_several(hand, out);
        }
    }

    fn write_several(self, hand: Hand, out: &mut String) {
        out.extend([",\"", hand.name(), "_count\":", itoa::Buffer::new().format(self.count(hand))]);
        if self.kind() == Kind::Duplicate {
            out.extend([",\"", hand.name(), "_rows\":["]);
            for (at, row) in self.rows(hand).enumerate() {
                out.push_str(if at == 0 { "" } else { "," });
                row.write_open(out);
                out.push('}');
            }
            out.push(']');
        }
    }
}

impl Pair<'_> {
    /// Appends the key as a JSON object.
    #[inline]
    pub fn write_key(self, out: &mut String) {
        write_object(&self.batch.context.plan.fields, self.packed_key(), out);
    }
}

impl Found<'_> {
    /// Appends a JSON object of `values`, with `file` and `line` if it has a place, and leaves it open for more.
    pub fn write_open(self, out: &mut String) {
        self.write_json(&LISTED, out);
    }

    #[inline(always)]
    fn write_json(self, names: &Names, out: &mut String) {
        out.push_str(names.values);
        write_object(self.fields(), self.packed_values(), out);
        if let Some((part, line)) = self.context.places[self.hand as usize].find(self.record.place()) {
            out.push_str(names.file);
            out.push_str(&part.json_name);
            out.push_str(names.line);
            out.push_str(itoa::Buffer::new().format(line));
        }
    }
}

fn write_object(fields: &[Planned], values: &[u8], out: &mut String) {
    out.push('{');
    for (at, value) in record::values(values).enumerate() {
        if at > 0 {
            out.push(',');
        }
        out.push_str(&fields[at].json_name);
        out.push(':');
        if let Some(Ok(text)) = value.text().map(str::from_utf8) {
            json::write_string(text, out);
        } else if value.is_null() {
            out.push_str("null");
        } else {
            out.push('"');
            match value.number() {
                Some(number) => number.write(out),
                None => value.unpack().write(out),
            }
            out.push('"');
        }
    }
    out.push('}');
}
