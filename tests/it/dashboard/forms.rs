//! The forms of a page, to send as a browser would.

use super::*;

/// A form that posts to an operation, with its hidden fields.
#[derive(Clone, Debug)]
pub(super) struct Form {
    pub action: String,
    pub fields: Vec<(String, String)>,
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

fn unescaped(text: &str) -> String {
    let entities = [("&#x2f;", "/"), ("&quot;", "\""), ("&#x27;", "'"), ("&lt;", "<"), ("&gt;", ">")];
    entities.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to)).replace("&amp;", "&")
}

impl Reply {
    /// A button with a `formaction` counts as a form of its own.
    pub(super) fn forms(&self) -> Vec<Form> {
        let mut forms = Vec::new();
        for form in self.text.split("<form method=\"post\"").skip(1) {
            let form = form.split_once("</form>").unwrap().0;
            let field = |input: &str| {
                let value = between(input, "value=\"", "\"").unwrap();
                (between(input, "name=\"", "\"").unwrap().to_owned(), unescaped(value))
            };
            let fields: Vec<_> = form.split("<input type=\"hidden\"").skip(1).map(field).collect();
            for action in form.split("action=\"").skip(1) {
                let action = unescaped(action.split_once('"').unwrap().0);
                if let Some(start) = action.find("/do/") {
                    forms.push(Form { action: action[start..].into(), fields: fields.clone() });
                }
            }
        }
        forms
    }

    /// The first form whose action ends like this.
    pub(super) fn form(&self, end: &str) -> Form {
        let found = self.forms().into_iter().find(|form| form.action.ends_with(end));
        found.unwrap_or_else(|| panic!("no form posts to {end}: {}", self.text))
    }

    /// The secret that the page shows once.
    pub(super) fn secret(&self) -> String {
        let element = between(&self.text, "id=\"secret\"", "</").unwrap_or_else(|| panic!("{}", self.text));
        unescaped(element.split_once('>').unwrap().1)
    }
}

impl Form {
    pub(super) fn has(&self, name: &str) -> bool {
        self.fields.iter().any(|(field, _)| field == name)
    }
}

impl Client {
    /// Sends a form with what a person has typed, and gives the page that follows.
    pub(super) async fn press(&mut self, form: &Form, typed: &[(&str, &str)]) -> Reply {
        let hidden = form.fields.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let reply = self.submit(&form.action, &hidden.chain(typed.iter().copied()).collect::<Vec<_>>()).await;
        match reply.header("location").strip_prefix("/ops") {
            Some(next) => self.get(next).await,
            None => reply,
        }
    }
}
