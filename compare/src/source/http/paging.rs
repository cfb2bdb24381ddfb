//! Works out each next page's URL, and notices when an API's pages cannot be the whole list.

use std::hash::BuildHasher;

use url::Url;

use super::{Page, text_of};
use crate::{
    Paging,
    error::{Result, invalid, quoted},
    value::json::{self, Object},
};

/// Members by which APIs say that more follows. With no paging set, ignoring one would lose rows.
const SIGNS_OF_MORE: [&str; 13] = [
    "has_more",
    "hasMore",
    "next",
    "next_cursor",
    "nextCursor",
    "next_page",
    "nextPage",
    "next_page_token",
    "nextPageToken",
    "links.next",
    "meta.next_cursor",
    "paging.next",
    "pagination.next",
];

pub(super) struct Pager<'a> {
    paging: &'a Paging,
    start: &'a Url,
    pub pages: u64,
    pub records: u64,
    pub total: Option<u64>,
    hasher: foldhash::quality::RandomState,
    /// An earlier page's fingerprint, renewed at each power of two, by which a circle of any length is noticed.
    landmark: Option<u64>,
}

impl<'a> Pager<'a> {
    pub(super) fn new(paging: &'a Paging, start: &'a Url) -> Result<Self> {
        let Paging { next, cursor, after, page, offset, param, .. } = paging;
        if [next, cursor, after, page, offset].iter().filter(|way| way.is_some()).count() > 1 {
            return Err(invalid!(
                "`paging` takes only one of `next`, `cursor`, `after`, `page` and `offset`"
            ));
        }
        if (cursor.is_some() || after.is_some()) != param.is_some() {
            return Err(invalid!(
                "in `paging`, `cursor` or `after` goes with `param`, the query parameter that takes it"
            ));
        }
        Ok(Self {
            paging,
            start,
            pages: 0,
            records: 0,
            total: None,
            hasher: Default::default(),
            landmark: None,
        })
    }

    pub(super) fn first(&self) -> Url {
        self.numbered().unwrap_or_else(|| self.start.clone())
    }

    /// The path at which a response points to the next page, if it does.
    pub(super) fn pointer(&self) -> Option<&'a String> {
        self.paging.next.as_ref().or(self.paging.cursor.as_ref())
    }

    /// The page after this one, if there is one.
    pub(super) fn after(&mut self, url: &Url, page: &Page<'_>, links: &[String]) -> Result<Option<Url>> {
        self.pages += 1;
        self.records += page.records.len() as u64;
        if let Some(path) = &self.paging.total
            && !(page.records.is_empty() && self.total.is_some())
        {
            let total = page.text(path)?.and_then(|text| text.parse().ok());
            self.total =
                Some(total.ok_or_else(|| invalid!("the response has no count at {}", quoted(path)))?);
        }
        let more = self.paging.more.as_ref().map(|path| match page.text(path)?.as_deref() {
            Some("true") => Ok(true),
            Some("false") => Ok(false),
            _ => Err(invalid!("the response has no true or false at {}", quoted(path))),
        });
        let more = more.transpose()?;
        let next = if more == Some(false) { None } else { self.next(url, page, links)? };

        match (&next, self.total) {
            (None, _) if more == Some(true) => {
                Err(invalid!("the response says that more follows, but not where"))
            }
            (None, Some(total)) if total != self.records => Err(invalid!(
                "the API counts {total} records but its pages held {}; the list may have changed meanwhile",
                self.records
            )),
            (None, _) => Ok(None),
            // The headers hold credentials, which are for this server only.
            (Some(next), _) if next.origin() != self.start.origin() => Err(invalid!(
                "the next page is on another server, {}, and is not asked for",
                next.origin().ascii_serialization()
            )),
            (Some(next), _) => self.check_progress(next, page).map(|()| Some(next.clone())),
        }
    }

    fn next(&self, url: &Url, page: &Page<'_>, links: &[String]) -> Result<Option<Url>> {
        let follow = |link: &str| {
            url.join(link).map_err(|error| invalid!("the next page's URL is malformed: {error}"))
        };
        let send = |cursor: Option<String>| {
            self.paging.param.as_ref().zip(cursor).map(|(name, value)| self.with(name, &value))
        };
        let Paging { next, after, .. } = self.paging;
        if let Some(path) = self.pointer() {
            let Some(text) = page.text(path)? else { return self.end(page) };
            return if next.is_some() { follow(&text).map(Some) } else { Ok(send(Some(text))) };
        }
        if let Some(field) = after {
            let Some(last) = page.records.last() else { return Ok(None) };
            let cursor = text_of(json::parse::<Object>(last.get())?.find(field))?;
            return send(cursor)
                .map(Some)
                .ok_or_else(|| invalid!("its last record has no {}", quoted(field)));
        }
        match (self.numbered(), links.iter().find_map(|header| next_link(header))) {
            (Some(numbered), _) => Ok((!page.records.is_empty()).then_some(numbered)),
            (None, Some(link)) => follow(link).map(Some),
            (None, None) => self.end(page),
        }
    }

    /// Ends the reading, unless it is the first page and shows that the paging is missing or misspelled.
    fn end(&self, page: &Page<'_>) -> Result<Option<Url>> {
        for sign in SIGNS_OF_MORE.iter().filter(|_| self.pages == 1) {
            if page.text(sign)?.is_some_and(|text| text != "false") {
                return Err(invalid!("the response's {} says that more pages follow", quoted(sign))
                    .set("paging", "to say how to get them"));
            }
        }
        Ok(None)
    }

    fn numbered(&self) -> Option<Url> {
        let by_page =
            self.paging.page.as_ref().map(|name| (name, self.paging.first.unwrap_or(1) + self.pages));
        let by_offset = self.paging.offset.as_ref().map(|name| (name, self.records));
        by_page.or(by_offset).map(|(name, number)| self.with(name, &number.to_string()))
    }

    fn with(&self, name: &str, value: &str) -> Url {
        let mut url = self.start.clone();
        let others = self.start.query_pairs().filter(|(other, _)| other != name);
        url.query_pairs_mut().clear().extend_pairs(others).append_pair(name, value);
        url
    }

    fn check_progress(&mut self, next: &Url, page: &Page<'_>) -> Result<()> {
        let fingerprint = match &page.records[..] {
            [] => self.hasher.hash_one(next),
            records => self.hasher.hash_one(records.iter().map(|record| record.get()).collect::<Vec<_>>()),
        };
        if self.landmark == Some(fingerprint) {
            return Err(invalid!("it repeats an earlier page, so the pages would never end")
                .set("paging", "to the parameter that this API takes"));
        }
        if self.pages.is_power_of_two() {
            self.landmark = Some(fingerprint);
        }
        Ok(())
    }
}

/// The target of the link whose relation is `next`, in a `Link` header.
fn next_link(header: &str) -> Option<&str> {
    header.split('<').filter_map(|link| link.split_once('>')).find_map(|(target, parameters)| {
        let relations = parameters.split([';', ',']).filter_map(|parameter| parameter.split_once('='));
        let mut relations = relations.filter(|(name, _)| name.trim().eq_ignore_ascii_case("rel"));
        let is_next =
            relations.any(|(_, value)| value.split([' ', '"']).any(|word| word.eq_ignore_ascii_case("next")));
        is_next.then_some(target)
    })
}
