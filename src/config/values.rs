//! Small types that configs and flags share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::de::{Error, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// A choice, or the word `auto`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Auto<T>(pub Option<T>);

impl<T> Default for Auto<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Serialize> Serialize for Auto<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(choice) => choice.serialize(serializer),
            None => serializer.serialize_str("auto"),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Auto<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let word = String::deserialize(deserializer)?;
        let choice = (word != "auto").then(|| T::deserialize(word.into_deserializer())).transpose();
        choice.map(Auto).map_err(|error: D::Error| D::Error::custom(format!("{error}, or `auto`")))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TokenizerChoice {
    SdVae,
    Pixels,
    #[serde(untagged)]
    Folder(PathBuf),
}

/// `KEY=VALUE`, with a dotted key and a YAML value.
#[derive(Clone, Debug)]
pub struct Override {
    pub key: String,
    pub value: Value,
}

impl Override {
    /// For a flag that stands for a key.
    pub fn of(key: &str, value: Option<impl Serialize>) -> Option<Self> {
        value.map(|value| Self { key: key.into(), value: serde_json::json!(value) })
    }
}

impl FromStr for Override {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) = text.split_once('=').context("write it as KEY=VALUE")?;
        ensure!(key.split('.').all(|part| !part.is_empty()), "the key is incomplete");
        ensure!(!value.is_empty(), "the value is empty; write {key}=null for the default");
        // A path or a name is taken as typed, even where YAML would see a number or a comment in it.
        let literal = value != "null" && (key == "run_name" || is_path_key(key));
        let value = if literal { value.into() } else { serde_saphyr::from_str(value)? };
        Ok(Self { key: key.into(), value })
    }
}

pub fn is_path_key(key: &str) -> bool {
    let names = [
        "results_dir",
        "cache_dir",
        "tokenizer",
        "init_from",
        "from_checkpoint",
        "data_folder",
        "train",
        "test",
        "weights_dir",
    ];
    key.rsplit('.').next().is_some_and(|name| names.contains(&name))
}

/// The values of nested mappings, by dotted key.
pub fn dotted(tree: &Value) -> BTreeMap<String, &Value> {
    let mut flat = BTreeMap::new();
    for (key, value) in tree.as_object().into_iter().flatten() {
        match value {
            Value::Object(_) => {
                flat.extend(dotted(value).into_iter().map(|(inner, value)| (format!("{key}.{inner}"), value)))
            }
            value => drop(flat.insert(key.clone(), value)),
        }
    }
    flat
}
