//! Statistics across runs.

use crate::measurement::compute_median;
use crate::record::Record;

/// The distribution of one value across the runs that have it.
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

pub fn summarize_runs(
    runs: &[&Record],
    get_value: impl Fn(&Record) -> Option<f64>,
) -> Option<Summary> {
    let values = runs.iter().filter_map(|record| get_value(record));
    Some(Summary {
        median: compute_median(values.clone())?,
        min: values.clone().reduce(f64::min)?,
        max: values.reduce(f64::max)?,
    })
}

/// Returns the runs of each case and topology, in order of first appearance.
pub fn group_records(records: &[Record]) -> Vec<Vec<&Record>> {
    let mut groups: Vec<Vec<&Record>> = Vec::new();
    for record in records {
        let is_same_row = |runs: &&mut Vec<&Record>| {
            runs[0].case == record.case && runs[0].topology == record.topology
        };
        match groups.iter_mut().find(is_same_row) {
            Some(runs) => runs.push(record),
            None => groups.push(vec![record]),
        }
    }
    groups
}
