//! An HTTP API that answers GET with pages of JSON.

mod client;
mod paging;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use client::Client;
use evenkeel_http::{Address, escape, new_client};
use paging::Pager;
use serde_json::value::RawValue;
use url::Url;

use super::{Request, Sink, Source, block_on, objects::Objects};
use crate::{
    Secret, Settings, Variables,
    error::{Error, ErrorKind, Result, invalid, listed, quoted},
    value::json::{self, Object},
};

pub(super) struct Api {
    url: Url,
    settings: Arc<Settings>,
    variables: Variables,
    client: Client,
}

impl Api {
    pub(super) fn new(url: &Secret, settings: &Arc<Settings>, variables: &Variables) -> Result<Self> {
        let url = address(&url.0, variables)?;
        Pager::new(&settings.paging, &url)?;
        Ok(Self {
            url,
            settings: settings.clone(),
            variables: variables.clone(),
            client: Client::new(settings)?,
        })
    }

    async fn read_pages(
        &self,
        url: &Url,
        look_up: bool,
        request: &Request,
        objects: &mut Objects<'_>,
    ) -> Result<()> {
        let connections = new_client().map_err(|error| Error::unavailable(error.to_string()))?;
        let unpaged = crate::Paging::default();
        let mut pager = Pager::new(if look_up { &unpaged } else { &self.settings.paging }, url)?;
        let mut next = Some(pager.first());
        while let Some(url) = next {
            let place = match request.key().filter(|_| look_up) {
                Some(key) => {
                    format!("{}, key {}", lookup_name(&url), listed(key.iter().map(|(_, value)| value)))
                }
                None => format!("{}, page {}", shown(&url), pager.pages + 1),
            };
            let Some(response) =
                self.client.get(&connections, &url, request).await.map_err(|error| error.at(&place))?
            else {
                let kind = if pager.pages == 0 { ErrorKind::Missing } else { ErrorKind::Invalid };
                let absent =
                    Error::new(kind, format!("{place}: the server answered 404 Not Found; check the URL"));
                return if look_up && pager.pages == 0 { Ok(()) } else { Err(absent) };
            };
            let page = Page::new(&response.body, self.settings.records.as_deref(), look_up);
            let page = page.map_err(|error| error.at(&place))?;
            for (record, number) in page.records.iter().zip(pager.records + 1..) {
                objects.add(number, record.get())?;
            }
            next = pager.after(&url, &page, &response.links).map_err(|error| error.at(&place))?;
            let pointer = pager.pointer().filter(|_| pager.pages == 1 && self.settings.paging.more.is_none());
            if let Some(path) =
                pointer.filter(|path| page.envelope.as_ref().and_then(|all| all.find(path)).is_none())
            {
                objects
                    .note(format!("{place}: there is no {}, so it was taken as the only page", quoted(path)));
            }
            request.gauge.expected_rows.store(pager.total.unwrap_or(0), Relaxed);
        }
        Ok(())
    }
}

impl Source for Api {
    fn read(&self, request: &Request, sink: &mut dyn Sink) -> Result<()> {
        let lookup = self.settings.lookup.as_ref().zip(request.key()).map(|(template, key)| {
            // A URL reads these as "this folder" and "the one above", however they are escaped.
            if key.iter().any(|(_, value)| matches!(value.as_str(), "" | "." | "..")) {
                return Err(invalid!("a key that is empty or only dots cannot be put in a URL"));
            }
            let variables = key.iter().fold(self.variables.clone(), |variables, (field, value)| {
                variables.with(field, value).with(format!("key.{field}"), value)
            });
            address(&template.0, &variables)
        });
        let lookup = lookup.transpose()?;
        let name = lookup.as_ref().map_or_else(|| shown(&self.url), lookup_name);
        let mut objects = Objects::new(&name, request, sink);
        block_on(self.read_pages(
            lookup.as_ref().unwrap_or(&self.url),
            lookup.is_some(),
            request,
            &mut objects,
        ))?;
        objects.finish()
    }
}

fn address(template: &str, variables: &Variables) -> Result<Url> {
    let address: Address = variables.fill(template, escape)?.parse().map_err(|error| invalid!("{error}"))?;
    Ok(address.expose().clone())
}

/// The URL without its credentials and its query, where tokens are put.
fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

/// A lookup is named without its path, which has a record's key in it.
fn lookup_name(url: &Url) -> String {
    format!("a lookup on {}", url.origin().ascii_serialization())
}

/// One response.
struct Page<'a> {
    /// What surrounds the records, unless the response is a bare array.
    envelope: Option<Object<'a>>,
    records: Vec<&'a RawValue>,
}

impl<'a> Page<'a> {
    /// The answer to a look-up may be one object instead of a list.
    fn new(body: &'a str, path: Option<&str>, look_up: bool) -> Result<Self> {
        let whole: &RawValue = json::parse(body.trim_start_matches('\u{feff}'))?;
        if whole.get().starts_with('[') {
            return Ok(Self { envelope: None, records: json::parse(whole.get())? });
        }
        let envelope: Object = json::parse(whole.get())?;
        let records = match path.and_then(|path| envelope.find(path)) {
            Some(list) if list.get().starts_with('[') => json::parse(list.get())?,
            Some(one) if look_up && one.get().starts_with('{') => vec![one],
            Some(none) if look_up && none.get() == "null" => Vec::new(),
            None if look_up => return Ok(Self { envelope: None, records: vec![whole] }),
            _ => {
                let place = path.map(|path| format!(" at {}", quoted(path))).unwrap_or_default();
                let members = listed(envelope.0.iter().map(|(name, _)| name));
                return Err(invalid!(
                    "the response has no list of records{place}; its members are {members}"
                )
                .set("records", "to the list's path"));
            }
        };
        Ok(Self { envelope: Some(envelope), records })
    }

    /// The text at a path of the envelope, unless it is absent, null or empty.
    fn text(&self, path: &str) -> Result<Option<String>> {
        text_of(self.envelope.as_ref().and_then(|envelope| envelope.find(path)))
    }
}

fn text_of(json: Option<&RawValue>) -> Result<Option<String>> {
    let value = json.map(super::objects::value).transpose()?;
    Ok(value.and_then(|value| value.into_text()).map(String::from).filter(|text| !text.is_empty()))
}
