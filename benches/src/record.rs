//! The samples of one case in one topology, which are one line of a saved run.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::case::{Suite, Topology};
use crate::implementation::Implementation;
use crate::measurement::{Measurement, Metric, compute_median};

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub case: String,
    pub suite: Suite,
    pub topology: Topology,
    pub metric: Metric,
    pub offramp: Series,
    /// The first is the baseline.
    pub peers: Vec<Series>,
}

/// The samples of one implementation.
#[derive(Serialize, Deserialize)]
pub struct Series {
    pub implementation: Implementation,
    pub samples: Vec<Measurement>,
    /// The timeout or error of each failed sample.
    pub failures: Vec<String>,
}

impl Series {
    pub fn new(implementation: Implementation) -> Self {
        Self { implementation, samples: Vec::new(), failures: Vec::new() }
    }

    pub fn get_median_goodput(&self) -> Option<f64> {
        compute_median(self.samples.iter().filter_map(|sample| sample.goodput))
    }

    pub fn get_median(&self, metric: Metric) -> Option<f64> {
        compute_median(self.samples.iter().filter_map(|sample| sample.get_metric(metric)))
    }
}

impl Record {
    pub fn iter_series(&self) -> impl Iterator<Item = &Series> {
        std::iter::once(&self.offramp).chain(&self.peers)
    }

    pub fn has_offramp_failure(&self) -> bool {
        !self.offramp.failures.is_empty()
    }

    /// Returns the peer with the best median, and that median.
    pub fn find_best_peer(&self, metric: Metric) -> Option<(Implementation, f64)> {
        let peers = self.peers.iter().filter(|series| series.implementation.is_peer());
        let medians =
            peers.filter_map(|series| Some((series.implementation, series.get_median(metric)?)));
        medians.reduce(
            |best, next| if metric.compute_ratio(next.1, best.1) > 1.0 { next } else { best },
        )
    }

    pub fn get_baseline_ratio(&self, metric: Metric) -> Option<f64> {
        let baseline = self.peers.first()?.get_median(metric)?;
        Some(metric.compute_ratio(self.offramp.get_median(metric)?, baseline))
    }

    /// Returns `None` if the baseline is the only peer.
    pub fn get_best_ratio(&self, metric: Metric) -> Option<f64> {
        let (_, best) = self.find_best_peer(metric).filter(|_| self.peers.len() > 1)?;
        Some(metric.compute_ratio(self.offramp.get_median(metric)?, best))
    }

    pub fn append_to(&self, path: &Path) -> Result<()> {
        let line = serde_json::to_string(self)? + "\n";
        let file = File::options().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(line.as_bytes()))
            .with_context(|| format!("failed to append to {}", path.display()))
    }

    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let context = || format!("failed to read saved results from {}", path.display());
        let text = fs::read_to_string(path).with_context(context)?;
        let records = serde_json::Deserializer::from_str(&text).into_iter();
        records.collect::<Result<_, _>>().with_context(context)
    }
}
