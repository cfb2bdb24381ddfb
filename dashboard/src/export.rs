//! A whole list as CSV, sent page by page.

use axum::{
    body::Body,
    http::header::{CONTENT_DISPOSITION, CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use evenkeel_compare::write_csv;
use evenkeel_store::{Error, Result};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use crate::{
    operation::{Call, Operation},
    param,
};

/// A heading, and the JSON pointer to its value in an item.
pub(crate) type Column = (&'static str, &'static str);

pub(crate) async fn download(operation: &'static Operation, mut call: Call) -> Result<Response> {
    call.input.insert("limit".into(), param::MOST.into());
    // Without the byte order mark, Excel would not read it as UTF-8.
    let mut head = String::from('\u{feff}');
    write_csv(operation.columns.iter().map(|(heading, _)| heading), &mut head);
    // A failure on the first page still gets a proper status. A later one breaks the connection.
    let (first, next) = lines(operation, call).await?;
    let rest = stream::try_unfold(next, move |next| async move {
        match next {
            Some(call) => lines(operation, call).await.map(Some),
            None => Ok::<_, Error>(None),
        }
    });
    let name = format!("attachment; filename=\"{}\"", operation.path.trim_start_matches('/'));
    let body = Body::from_stream(stream::iter([Ok(head + &first)]).chain(rest));
    Ok(([(CONTENT_TYPE, "text/csv; charset=utf-8"), (CONTENT_DISPOSITION, &name)], body).into_response())
}

/// One page's lines, and the call for the next.
async fn lines(operation: &Operation, mut call: Call) -> Result<(String, Option<Call>)> {
    let (mut page, mut lines) = (operation.run(call.clone()).await?, String::new());
    for item in page["items"].as_array().into_iter().flatten() {
        write_csv(operation.columns.iter().map(|(_, pointer)| cell(item.pointer(pointer))), &mut lines);
    }
    let more = !page["next"].is_null();
    call.input.insert("before".into(), page["next"].take());
    Ok((lines, more.then_some(call)))
}

fn cell(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(items)) => items.iter().map(|item| cell(Some(item))).collect::<Vec<_>>().join(" "),
        // A key of one field, which a spreadsheet can then look up.
        Some(Value::Object(members)) if members.len() == 1 && members.values().all(Value::is_string) => {
            cell(members.values().next())
        }
        Some(other) => other.to_string(),
    }
}
