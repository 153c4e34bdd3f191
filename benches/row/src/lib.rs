//! One result of a benchmark, as `scripts/bench` reads it from a program's output.
//!
//! Each program takes a scratch directory on a real disk, and then the names of the rows to run.
//! With `AENV_BENCH_QUICK=1` it does a sliver of the work, which shows only that the rows run.

use serde::Serialize;

/// A figure beside its baseline.
#[derive(Debug, Serialize)]
pub struct Row {
    name: String,
    ours: f64,
    baseline: f64,
    ratio: f64,
    unit: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    ours_p99: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline_p99: Option<f64>,
}

impl Row {
    /// `name` is `row` or `row/case`.
    pub fn new(name: impl Into<String>, ours: f64, baseline: f64, unit: &'static str) -> Self {
        let ratio = ours / baseline;
        Self { name: name.into(), ours, baseline, ratio, unit, ours_p99: None, baseline_p99: None }
    }

    /// The medians of samples that were taken in turn, and their p99 if there are 200 or more.
    pub fn of_samples(name: impl Into<String>, ours: &[f64], baseline: &[f64], unit: &'static str) -> Self {
        let p99 = |samples: &[f64]| (samples.len() >= 200).then(|| percentile(samples, 99));
        let medians = Self::new(name, percentile(ours, 50), percentile(baseline, 50), unit);
        Self { ours_p99: p99(ours), baseline_p99: p99(baseline), ..medians }
    }

    /// Writes it as one line of JSON.
    pub fn print(&self) {
        println!("{}", serde_json::to_string(self).expect("numbers and text are JSON"));
    }
}

/// The least sample that `percent` of them do not exceed. There must be one.
pub fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}

/// Whether only a sliver of the work is wanted.
pub fn is_quick() -> bool {
    std::env::var_os("AENV_BENCH_QUICK").is_some_and(|value| value == "1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn p99_is_given_from_200_samples_only() {
        let samples: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        let row = Row::of_samples("row", &samples, &[50.0; 199], "ms");
        assert_eq!((row.ours, row.ratio, row.ours_p99, row.baseline_p99), (100.0, 2.0, Some(198.0), None));
    }
}
