//! What was measured, beside its target.

use std::{fmt, fs};

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::repository;

#[derive(Clone)]
pub struct Figure {
    key: String,
    value: f64,
    at_most: Option<f64>,
}

impl Figure {
    /// A figure that only explains others, until it is given a target.
    pub fn new(key: &str, value: f64) -> Self {
        Self { key: key.to_owned(), value, at_most: None }
    }

    pub fn at_most(self, target: f64) -> Self {
        Self { at_most: Some(target), ..self }
    }

    fn meets_target(&self) -> bool {
        self.at_most.is_none_or(|target| self.value <= target)
    }

    fn rounded(&self) -> f64 {
        (self.value * 1000.0).round() / 1000.0
    }
}

pub struct Figures(pub Vec<Figure>);

impl Figures {
    /// Prints the table, and writes its figures into `target/<file>` beside those that other runs have left there.
    pub fn report(&self, file: &str) -> Result<()> {
        let path = repository().join("target").join(file);
        let earlier = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let mut all: Map<String, Value> = earlier.unwrap_or_default();
        all.extend(self.0.iter().map(|figure| (figure.key.clone(), figure.rounded().into())));
        fs::create_dir_all(repository().join("target"))?;
        // The file is root's if a real-cluster run wrote it last.
        _ = fs::remove_file(&path);
        fs::write(&path, format!("{:#}\n", Value::from(all)))?;
        println!("\n{self}\nWritten to target/{file}");
        ensure!(self.0.iter().all(Figure::meets_target), "a target was missed");
        Ok(())
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<32}{:>10}{:>10}", "KEY", "MEASURED", "AT MOST")?;
        for figure in &self.0 {
            write!(f, "{:<32}{:>10}", figure.key, figure.rounded())?;
            if let Some(target) = figure.at_most {
                write!(f, "{target:>10}  {}", if figure.meets_target() { "met" } else { "MISSED" })?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
