//! One event as JSON, and as a line of text.

use std::fmt::{self, Write};

use aenv_journal::Lsn;
use aenv_statemachine::{
    Actor, Decoded, EndReason, Envelope, Event, Phase,
    SandboxEvent::{Incident, Killed, StartFailed},
    Timestamp,
};
use serde_json::Value;

/// The flat JSON form of one event: `lsn`, `time` (RFC 3339), `kind`, `actor`, `outcome`
/// (`requested`, `succeeded` or `failed`), and the event's own fields.
///
/// The event that ends a sandbox has a string `reason`, and `platform_fault`, which an incident
/// has too. No secret appears.
pub fn describe(lsn: Lsn, record: &Decoded) -> Value {
    let Envelope { at, actor, kind, .. } = &record.envelope;
    let is_fault = match &record.event {
        Some(Event::Sandbox(Incident { incident, .. })) => Some(incident.cause.is_platform_fault()),
        _ => ending(record).map(EndReason::is_platform_fault),
    };
    let mut value = to_json(record);
    let failed = kind.ends_with("_failed")
        || kind == "incident"
        || is_fault == Some(true)
        || value["failure"].is_object();
    let unless_failed = if kind.ends_with("_requested") { "requested" } else { "succeeded" };
    value["outcome"] = if failed { "failed" } else { unless_failed }.into();
    value["lsn"] = lsn.0.into();
    value["time"] = rfc3339(*at).into();
    value["actor"] = to_json(actor);
    if let Some(is_fault) = is_fault {
        value["platform_fault"] = is_fault.into();
    }
    value
}

/// Why the record's sandbox ended, if it did.
pub(crate) fn ending(record: &Decoded) -> Option<EndReason> {
    match record.event {
        Some(Event::Sandbox(Killed { reason, .. } | StartFailed { reason, .. })) => Some(reason),
        _ => None,
    }
}

/// A value of the state machine as JSON, with its times readable.
pub(crate) fn to_json(value: &impl serde::Serialize) -> Value {
    let mut value = serde_json::to_value(value).expect("every key of a stored map is text");
    spell_times(&mut value);
    value
}

/// Users' labels are strings, so a label with one of these names is left alone.
fn spell_times(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                let is_time = name == "at" || name == "deadline" || name.ends_with("_at");
                match field.as_u64() {
                    Some(millis) if is_time => *field = rfc3339(Timestamp(millis)).into(),
                    _ => spell_times(field),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(spell_times),
        _ => {}
    }
}

/// UTC, to the millisecond. A time past the year 9999 is shown as the last there is.
pub(crate) fn rfc3339(at: Timestamp) -> String {
    let time = i64::try_from(at.0).ok().and_then(|millis| jiff::Timestamp::from_millisecond(millis).ok());
    format!("{:.3}", time.unwrap_or(jiff::Timestamp::MAX))
}

/// A phase's name, as in the state's JSON.
pub(crate) fn phase_name(phase: &Phase) -> String {
    to_json(phase)["state"].as_str().unwrap_or_default().to_owned()
}

/// Users' text, with whatever a terminal would act on or reorder spelled out.
pub(crate) struct Plain<'a>(pub(crate) &'a str);

impl fmt::Display for Plain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if c.is_control() || reorders { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// Who caused an event, for a person.
pub(crate) fn actor_text(actor: &Actor) -> String {
    match actor {
        Actor::Client { key, peer } => format!("{}@{}", Plain(key), Plain(peer)),
        _ => "node".into(),
    }
}

/// The fields of an event that a person wants to see, as `name=value`. JSON has them all.
pub(crate) fn details(record: &Decoded) -> String {
    const SHOWN_ELSEWHERE_OR_BULKY: [&str; 7] =
        ["kind", "sandbox", "op", "image", "vmm", "serial", "confirmed_below"];
    let Value::Object(mut fields) = to_json(record) else { return String::new() };
    if let Some(Value::Object(mut spec)) = fields.remove("spec") {
        fields.extend(["metadata", "on_timeout"].into_iter().filter_map(|name| spec.remove_entry(name)));
    }
    fields.sort_keys();
    let mut shown = Vec::new();
    for (name, value) in fields.iter().filter(|(name, _)| !SHOWN_ELSEWHERE_OR_BULKY.contains(&name.as_str()))
    {
        let value = match name.as_str() {
            "template" if value["name"].is_string() => &value["name"],
            "template" => &value["id"],
            "key" if value.is_object() => &value["key"],
            "to" if value.is_object() => &value["node"],
            "failure" => &value["message"],
            _ => value,
        };
        let text = match value {
            Value::Null => continue,
            Value::Object(map) if map.is_empty() => continue,
            Value::Array(items) => items.len().to_string(),
            Value::String(word) if !word.is_empty() && !word.contains([' ', '"', '=']) => word.clone(),
            other => other.to_string(),
        };
        shown.push(format!("{name}={}", Plain(&text)));
    }
    shown.join(" ")
}

/// One event as a line of text: position, time, sandbox, kind, actor and details.
pub fn describe_line(lsn: Lsn, record: &Decoded) -> String {
    let Envelope { at, actor, sandboxes, kind, .. } = &record.envelope;
    let sandbox = sandboxes.first().map_or_else(|| "-".into(), ToString::to_string);
    let (time, actor) = (rfc3339(*at), actor_text(actor));
    let line = format!("{lsn:>7}  {time}  {sandbox:<32}  {kind:<18}  {actor}  {}", details(record));
    line.trim_end().to_owned()
}
