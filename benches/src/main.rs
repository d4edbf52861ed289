//! Benchmarks offramp against other thread pools, on Linux.

mod case;
mod catalog;
mod implementation;
mod measurement;
mod pool;
mod record;
mod report;
mod runner;
mod sample;
mod task;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser};

use case::{Case, Suite, Topology};
use implementation::Implementation;
use record::Record;
use runner::Runner;

/// Benchmarks offramp against other thread pools. A ratio above 1 means that offramp is better.
#[derive(Parser)]
enum Command {
    /// Runs cases and prints a Markdown table of the medians.
    Run(RunArgs),
    /// Lists cases with their suite and topologies.
    List(Selection),
    /// Takes one sample in this process, for a profiler, and prints it as JSON.
    Sample(SampleArgs),
    /// Merges saved runs into one table: the median and the range of each ratio.
    Report(ReportArgs),
}

#[derive(Args)]
struct Selection {
    /// Case names, or substrings of case names.
    filters: Vec<String>,
    /// [default: every suite if there are filters, otherwise real-load, overhead and capabilities]
    #[arg(long, value_delimiter = ',')]
    suite: Vec<Suite>,
    /// Skips the cases whose names contain one of these substrings.
    #[arg(long, value_delimiter = ',')]
    skip: Vec<String>,
    /// Selects among the topologies of each case.
    #[arg(long, value_delimiter = ',')]
    topology: Vec<Topology>,
}

#[derive(Args)]
struct RunArgs {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    runner: Runner,
    /// Appends every sample to this JSON Lines file, for `report`.
    #[arg(long)]
    save: Option<PathBuf>,
    /// Also prints the medians of each implementation.
    #[arg(long)]
    details: bool,
}

#[derive(Args)]
struct SampleArgs {
    /// The exact case name.
    case: String,
    /// [default: the first topology of the case]
    #[arg(long)]
    topology: Option<Topology>,
    #[arg(long, default_value = "offramp")]
    implementation: Implementation,
    /// Overrides the measurement duration of the case.
    #[arg(long)]
    duration_ms: Option<u64>,
    /// Seeds the arrival times and the task order.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The speed of CPU tasks, which `run` calibrates once for all samples.
    #[arg(long, hide = true)]
    steps_per_microsecond: Option<u32>,
}

#[derive(Args)]
struct ReportArgs {
    /// Files that `run --save` wrote.
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Reports only these suites.
    #[arg(long, value_delimiter = ',')]
    suite: Vec<Suite>,
    /// Also prints the medians of each implementation.
    #[arg(long)]
    details: bool,
    /// Prints one row for each case, with medians only.
    #[arg(long)]
    compact: bool,
    /// Writes an SVG chart of the ratios of the primary suites to this file.
    #[arg(long)]
    ratio_chart: Option<PathBuf>,
    /// Writes an SVG chart of goodput against offered load to this file.
    #[arg(long)]
    goodput_chart: Option<PathBuf>,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Run(args) => run_cases(args),
        Command::List(selection) => list_cases(&selection),
        Command::Sample(args) => print_sample(args),
        Command::Report(args) => print_report(args),
    }
}

impl Selection {
    fn select_cases(&self) -> Result<Vec<Case>> {
        let mut cases = catalog::build_cases();
        let names: Vec<String> = cases.iter().map(|case| case.name.clone()).collect();
        let matches_filter = |name: &String, filter: &String| {
            if names.contains(filter) { name == filter } else { name.contains(filter) }
        };
        for filter in &self.filters {
            let has_match = names.iter().any(|name| matches_filter(name, filter));
            ensure!(has_match, "no case name contains {filter:?}; see `list --help`");
        }
        cases.retain_mut(|case| {
            case.topologies.retain(|topology| is_selected(&self.topology, topology));
            let is_named = if self.filters.is_empty() {
                !self.suite.is_empty() || case.suite.is_primary()
            } else {
                self.filters.iter().any(|filter| matches_filter(&case.name, filter))
            };
            is_named
                && is_selected(&self.suite, &case.suite)
                && !case.topologies.is_empty()
                && !self.skip.iter().any(|substring| case.name.contains(substring))
        });
        ensure!(!cases.is_empty(), "no case matches the filters, --suite, --skip and --topology");
        Ok(cases)
    }
}

/// An empty `selection` selects everything.
fn is_selected<T: PartialEq>(selection: &[T], value: &T) -> bool {
    selection.is_empty() || selection.contains(value)
}

fn list_cases(selection: &Selection) -> Result<()> {
    for case in selection.select_cases()? {
        let topologies: Vec<_> = case.topologies.iter().map(Topology::to_string).collect();
        println!("{:36} {:13} {}", case.name, case.suite.to_string(), topologies.join(" "));
    }
    Ok(())
}

fn run_cases(args: RunArgs) -> Result<()> {
    let cases = args.selection.select_cases()?;
    let steps_per_microsecond = task::calibrate_cpu();
    let mut records = Vec::new();
    println!("{}", report::TABLE_HEADER);
    for case in &cases {
        for &topology in &case.topologies {
            let record = args.runner.run_case(case, topology, steps_per_microsecond)?;
            println!("{}", report::format_row(&[&record]));
            if let Some(path) = &args.save {
                record.append_to(path)?;
            }
            records.push(record);
        }
    }
    report::print_footer(&records, args.details);
    ensure!(!records.iter().any(Record::has_offramp_failure), "a sample of offramp failed");
    Ok(())
}

fn print_sample(args: SampleArgs) -> Result<()> {
    let case = catalog::build_cases().into_iter().find(|case| case.name == args.case);
    let mut case = case.with_context(|| format!("no case is named {:?}", args.case))?;
    if let Some(duration_ms) = args.duration_ms {
        case.duration = Duration::from_millis(duration_ms);
    }
    let topology = args.topology.unwrap_or(case.topologies[0]);
    let steps_per_microsecond = args.steps_per_microsecond.unwrap_or_else(task::calibrate_cpu);
    let measurement =
        sample::take_sample(case, topology, args.implementation, args.seed, steps_per_microsecond)?;
    println!("{}", serde_json::to_string(&measurement)?);
    Ok(())
}

fn print_report(args: ReportArgs) -> Result<()> {
    let mut records = Vec::new();
    for path in &args.files {
        records.extend(Record::read_all(path)?);
    }
    records.retain(|record| is_selected(&args.suite, &record.suite));
    let groups = report::group_records(&records);
    if args.compact {
        report::print_compact_table(&groups);
    } else {
        println!("{}", report::TABLE_HEADER);
        for runs in &groups {
            println!("{}", report::format_row(runs));
        }
    }
    report::print_footer(&records, args.details);
    if let Some(path) = &args.ratio_chart {
        report::draw_ratio_chart(&groups, path)?;
    }
    if let Some(path) = &args.goodput_chart {
        report::draw_goodput_chart(&groups, path)?;
    }
    Ok(())
}
