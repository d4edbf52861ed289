//! Markdown tables.

use super::summary::{Summary, summarize_runs};
use crate::case::Topology;
use crate::measurement::{Metric, compute_median};
use crate::record::Record;

pub const TABLE_HEADER: &str = "\
| Case | Topology | Throughput | vs `spawn_blocking` | vs best | p99 | vs `spawn_blocking` | vs best | CPU time | vs `spawn_blocking` | vs best |
|---|---|--:|--:|---|--:|--:|---|--:|--:|---|";

/// Formats the runs of one case and topology.
pub fn format_row(runs: &[&Record]) -> String {
    let mut cells = vec![runs[0].case.clone(), runs[0].topology.to_string()];
    for metric in Metric::ALL {
        let offramp = summarize_runs(runs, |record| record.offramp.get_median(metric));
        let baseline = summarize_runs(runs, |record| record.get_baseline_ratio(metric));
        let best = summarize_runs(runs, |record| record.get_best_ratio(metric));
        let mut value = format_value(metric, offramp.map(|summary| summary.median));
        if metric == Metric::Throughput
            && let Some(goodput) =
                summarize_runs(runs, |record| record.offramp.get_median_goodput())
        {
            value += &format!(" ({:.1}% of capacity)", 100.0 * goodput.median);
        }
        cells.extend([
            value,
            baseline.map(format_ratios).unwrap_or_default(),
            best.map(|best| format!("{} {}", format_ratios(best), format_best_peers(runs, metric)))
                .unwrap_or_default(),
        ]);
    }
    join_cells(&cells)
}

/// Prints one row for each case. A cell has the medians of the three topologies, and a ratio below
/// 0.95 is bold. offramp's own figure is that of the case's main metric.
pub fn print_compact_table(groups: &[Vec<&Record>]) {
    println!(
        "| Case | offramp | Throughput vs `spawn_blocking` | vs best | p99 vs `spawn_blocking` | CPU time vs `spawn_blocking` |"
    );
    println!("|---|---|---|---|---|---|");
    for case_groups in groups.chunk_by(|a, b| a[0].case == b[0].case) {
        let format_cell = |get_value: &dyn Fn(&Record) -> Option<f64>,
                           format: &dyn Fn(f64) -> String| {
            let values =
                [Topology::Current2, Topology::Multi2, Topology::Multi64].map(|topology| {
                    let runs = case_groups.iter().find(|runs| runs[0].topology == topology)?;
                    Some(format(summarize_runs(runs, get_value)?.median))
                });
            let has_value = values.iter().any(Option::is_some);
            if has_value {
                values.map(|value| value.unwrap_or("–".into())).join(", ")
            } else {
                String::new()
            }
        };
        let format_ratio = |ratio| match format_number(ratio) {
            text if ratio < 0.945 => format!("**{text}**"),
            text => text,
        };
        let Record { case, metric, .. } = case_groups[0][0];
        let cells = [
            case.clone(),
            format_cell(&|record| record.offramp.get_median(*metric), &|value| {
                format_value(*metric, Some(value))
            }),
            format_cell(&|record| record.get_baseline_ratio(Metric::Throughput), &format_ratio),
            format_cell(&|record| record.get_best_ratio(Metric::Throughput), &format_ratio),
            format_cell(&|record| record.get_baseline_ratio(Metric::P99), &format_ratio),
            format_cell(&|record| record.get_baseline_ratio(Metric::Cpu), &format_ratio),
        ];
        println!("{}", join_cells(&cells));
    }
}

/// Prints the failed samples and, if `has_details`, the medians of every implementation.
pub fn print_footer(records: &[Record], has_details: bool) {
    println!();
    for record in records {
        for series in record.iter_series() {
            for failure in &series.failures {
                let Record { case, topology, .. } = record;
                println!("- {case}, {topology}, {}: {failure}", series.implementation);
            }
        }
    }
    if has_details {
        print_details(records);
    }
}

fn print_details(records: &[Record]) {
    println!(
        "\n| Case | Topology | Implementation | Samples | Throughput | p99 | CPU time | p50 |"
    );
    println!("|---|---|---|--:|--:|--:|--:|--:|");
    for record in records {
        for series in record.iter_series() {
            let mut cells = vec![
                record.case.clone(),
                record.topology.to_string(),
                series.implementation.to_string(),
                series.samples.len().to_string(),
            ];
            cells.extend(Metric::ALL.map(|metric| format_value(metric, series.get_median(metric))));
            let p50 = compute_median(series.samples.iter().filter_map(|sample| sample.p50_nanos));
            cells.push(p50.map(format_duration).unwrap_or_default());
            println!("{}", join_cells(&cells));
        }
    }
}

fn join_cells(cells: &[String]) -> String {
    format!("| {} |", cells.join(" | "))
}

/// Names each peer that was the best in some run.
fn format_best_peers(runs: &[&Record], metric: Metric) -> String {
    let peers = runs.iter().filter_map(|record| record.find_best_peer(metric));
    let mut names: Vec<_> = peers.map(|(peer, _)| peer.to_string()).collect();
    names.sort();
    names.dedup();
    names.join(", ")
}

fn format_ratios(summary: Summary) -> String {
    let [median, min, max] = [summary.median, summary.min, summary.max].map(format_number);
    if min == max { median } else { format!("{median} ({min}–{max})") }
}

fn format_value(metric: Metric, value: Option<f64>) -> String {
    match (metric, value) {
        (_, None) => String::new(),
        (Metric::Throughput, Some(rate @ ..1e3)) => format!("{}/s", format_number(rate)),
        (Metric::Throughput, Some(rate @ ..1e6)) => format!("{}k/s", format_number(rate / 1e3)),
        (Metric::Throughput, Some(rate)) => format!("{}M/s", format_number(rate / 1e6)),
        (Metric::P99 | Metric::Cpu, Some(nanos)) => format_duration(nanos),
    }
}

fn format_duration(nanos: f64) -> String {
    match nanos {
        ..1e3 => format!("{} ns", format_number(nanos)),
        ..1e6 => format!("{} µs", format_number(nanos / 1e3)),
        _ => format!("{} ms", format_number(nanos / 1e6)),
    }
}

pub fn format_number(value: f64) -> String {
    match value {
        f64::INFINITY => "∞".into(),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}
