//! The OpenAPI description, made from the tables that the routes are made from.

use serde_json::{Map, Value, json};

use super::{OPERATIONS, PREFIX, schemas::SCHEMAS};
use crate::operation::Operation;

pub(super) fn document(base: &str) -> Value {
    let mut paths = json!({});
    for operation in OPERATIONS.iter() {
        paths[format!("{PREFIX}{}", operation.path)][operation.method.to_lowercase()] = describe(operation);
    }
    let schemas: Map<_, _> =
        SCHEMAS.iter().map(|(name, members)| ((*name).into(), object(members))).collect();
    let refusal = json!({
        "description": "400 bad input, 401 no valid token, 403 not allowed, 404 not there, 409 not in that state, 413 too large, 503 try again",
        "content": { "application/json": { "schema": schema("Error") } },
    });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "evenkeel", "version": env!("CARGO_PKG_VERSION") },
        "servers": [{ "url": if base.is_empty() { "/" } else { base } }],
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "responses": { "Refusal": refusal },
            "schemas": schemas,
        },
    })
}

fn describe(operation: &Operation) -> Value {
    let Operation { method, path, role, summary, params, returns, columns, .. } = operation;
    let in_path = |name: &str| path.contains(&format!("{{{name}}}"));
    let (in_url, in_body): (Vec<_>, Vec<_>) =
        params.iter().partition(|param| *method == "GET" || in_path(param.name));
    let parameters = in_url.iter().map(|param| {
        let place = if in_path(param.name) { "path" } else { "query" };
        json!({ "name": param.name, "in": place, "description": param.about, "required": param.required, "schema": param.schema() })
    });
    let content = match columns {
        [] => json!({ "application/json": { "schema": schema(returns) } }),
        _ => json!({ "text/csv": { "schema": schema("string") } }),
    };
    let words =
        path.split(|it: char| !it.is_alphanumeric()).filter(|word| !word.is_empty()).collect::<Vec<_>>();
    let mut described = json!({
        "operationId": format!("{}_{}", method.to_lowercase(), words.join("_")),
        "tags": [words[0]],
        "summary": summary,
        "description": format!("Needs the role {role}."),
        "x-role": role,
        "parameters": parameters.collect::<Vec<_>>(),
        "responses": { "200": { "description": "Done", "content": content }, "default": { "$ref": "#/components/responses/Refusal" } },
    });
    if !in_body.is_empty() {
        let (mut properties, required): (_, Vec<_>) =
            (json!({}), in_body.iter().filter(|it| it.required).map(|it| it.name).collect());
        for param in in_body {
            properties[param.name] = param.schema();
            properties[param.name]["description"] = param.about.into();
        }
        let body = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
        described["requestBody"] = json!({ "required": !required.is_empty(), "content": { "application/json": { "schema": body } } });
    }
    described
}

fn members(text: &str) -> Vec<(&str, &str)> {
    let inherited = |name: &str| {
        SCHEMAS.iter().filter(|(known, _)| *known == name).flat_map(|(_, text)| members(text)).collect()
    };
    text.split_whitespace()
        .flat_map(|member| member.split_once(':').map_or_else(|| inherited(&member[1..]), |own| vec![own]))
        .collect()
}

fn object(text: &str) -> Value {
    let properties: Map<_, _> =
        members(text).into_iter().map(|(name, ty)| (name.into(), schema(ty))).collect();
    let required: Vec<_> =
        members(text).into_iter().filter(|(_, ty)| !ty.ends_with('?')).map(|(name, _)| name).collect();
    json!({ "type": "object", "properties": properties, "required": required })
}

fn schema(ty: &str) -> Value {
    let inside = |open, close| ty.strip_prefix(open)?.strip_suffix(close).map(schema);
    if let Some(ty) = ty.strip_suffix('?') {
        json!({ "anyOf": [schema(ty), { "type": "null" }] })
    } else if let Some(item) = ty.strip_prefix("Page ") {
        object(&format!("items:[{item}] next:integer?"))
    } else if let Some(item) = inside('[', ']') {
        json!({ "type": "array", "items": item })
    } else if let Some(value) = inside('{', '}') {
        json!({ "type": "object", "additionalProperties": value })
    } else {
        match ty {
            "any" => json!({}),
            "time" => json!({ "type": "string", "format": "date-time" }),
            "decimal" => json!({ "type": "string", "format": "decimal" }),
            "string" | "integer" | "boolean" | "object" => json!({ "type": ty }),
            name => json!({ "$ref": format!("#/components/schemas/{name}") }),
        }
    }
}
