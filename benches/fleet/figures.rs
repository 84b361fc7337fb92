//! What was measured, beside its target.

use std::fmt;

use serde_json::Value;

#[derive(Clone)]
pub struct Figure {
    key: &'static str,
    value: f64,
    at_most: Option<f64>,
}

impl Figure {
    /// A figure that only explains others, until it is given a target.
    pub fn new(key: &'static str, value: f64) -> Self {
        Self { key, value, at_most: None }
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
    pub fn meet_targets(&self) -> bool {
        self.0.iter().all(Figure::meets_target)
    }

    pub fn json(&self) -> Value {
        self.0.iter().map(|figure| (figure.key, figure.rounded())).collect()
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
