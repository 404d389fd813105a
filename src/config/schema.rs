//! A JSON Schema of configs, for editors. It is made from [`Config`] and the defaults, so it cannot fall behind them.

use nwm_models::cdit::PRESETS;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::Config;
use super::load::{IDLE_KEYS, defaults};

pub fn schema() -> Value {
    let generator = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator();
    let mut schema = generator.into_root_schema_for::<Config>().to_value();
    add_defaults(&mut schema, &defaults());
    let keys = &mut schema["properties"];
    keys["model"] = json!({ "anyOf": [{ "enum": PRESETS.map(|(name, _)| name) }, keys["model"].take()] });
    keys["run_name"]["type"] = json!(["string", "number"]);
    // YAML 1.1 reads 8e-5 as text.
    keys["lr"]["type"] = json!(["number", "string", "null"]);
    IDLE_KEYS
        .into_iter()
        .for_each(|key| keys[key] = json!({ "description": "Upstream's configs have it. It does nothing." }));
    schema
}

/// A key that has a default may be left out, or be null.
fn add_defaults(schema: &mut Value, defaults: &Value) {
    let Some(defaults) = defaults.as_object().filter(|_| schema.get("properties").is_some()) else { return };
    if let Some(required) = schema.get_mut("required").and_then(Value::as_array_mut) {
        required.retain(|key| !key.as_str().is_some_and(|key| defaults.contains_key(key)));
    }
    for (key, default) in defaults.iter().filter(|(_, default)| !default.is_null()) {
        let property = &mut schema["properties"][key];
        add_defaults(property, default);
        property["default"] = default.clone();
        if let Some(kind @ Value::String(_)) = property.get_mut("type") {
            *kind = json!([kind.take(), "null"]);
        }
    }
}
