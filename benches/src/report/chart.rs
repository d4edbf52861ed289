//! SVG charts.

use std::path::Path;

use anyhow::{Result, ensure};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::summary::{Summary, summarize_runs};
use super::table::format_number;
use crate::implementation::Implementation;
use crate::measurement::Metric;
use crate::record::Record;

const FONT: (&str, u32) = ("sans-serif", 15);
const TITLE_FONT: (&str, u32) = ("sans-serif", 19);
const COLORS: [RGBColor; 3] =
    [RGBColor(0x2b, 0x7b, 0xba), RGBColor(0xe0, 0x80, 0x1f), RGBColor(0x55, 0x55, 0x55)];
const GRID_COLOR: RGBColor = RGBColor(0xdd, 0xdd, 0xdd);

/// The ratio axis spans these powers of two. Ratios beyond it are drawn at its ends.
const MIN_EXPONENT: i32 = -3;
const MAX_EXPONENT: i32 = 5;
const AXIS_LEFT: i32 = 370;
const PIXELS_PER_EXPONENT: f64 = 56.0;
const ROW_HEIGHT: i32 = 17;
const HEADER_HEIGHT: i32 = 84;

/// Draws the main metric of each primary case: its median ratios, and their ranges across runs.
pub fn draw_ratio_chart(groups: &[Vec<&Record>], path: &Path) -> Result<()> {
    let rows: Vec<_> = groups.iter().filter(|runs| runs[0].suite.is_primary()).collect();
    ensure!(!rows.is_empty(), "--ratio-chart needs results from a primary suite");
    let bottom = HEADER_HEIGHT + ROW_HEIGHT * rows.len() as i32;
    let area = SVGBackend::new(path, (930, bottom as u32 + 8)).into_drawing_area();
    area.fill(&WHITE)?;
    let draw_text = |text: &str, position, alignment, color: &RGBColor| {
        let style = FONT.into_font().color(color).pos(Pos::new(alignment, VPos::Center));
        area.draw_text(text, &style, position)
    };
    let get_x = |ratio: f64| {
        let exponent = ratio.log2().clamp(MIN_EXPONENT.into(), MAX_EXPONENT.into());
        AXIS_LEFT + ((exponent - f64::from(MIN_EXPONENT)) * PIXELS_PER_EXPONENT) as i32
    };

    let title = "Ratio to other pools: above 1, offramp is better (median and range of runs)";
    area.draw_text(title, &TITLE_FONT.into(), (10, 10))?;
    for (index, label) in ["vs spawn_blocking", "vs the best peer"].into_iter().enumerate() {
        let x = AXIS_LEFT + 170 * index as i32;
        area.draw(&Circle::new((x, 44), 4, COLORS[index].filled()))?;
        draw_text(label, (x + 10, 44), HPos::Left, &COLORS[index])?;
    }
    for exponent in MIN_EXPONENT..=MAX_EXPONENT {
        let ratio = 2f64.powi(exponent);
        let (x, color) = (get_x(ratio), if exponent == 0 { BLACK } else { GRID_COLOR });
        area.draw(&PathElement::new([(x, HEADER_HEIGHT - 8), (x, bottom)], color))?;
        draw_text(&ratio.to_string(), (x, HEADER_HEIGHT - 17), HPos::Center, &BLACK)?;
    }
    for (row_index, runs) in rows.into_iter().enumerate() {
        let y = HEADER_HEIGHT + ROW_HEIGHT * row_index as i32 + ROW_HEIGHT / 2;
        let Record { case, topology, metric, .. } = runs[0];
        let metric_name = match metric {
            Metric::Throughput => "throughput",
            Metric::P99 => "p99",
            Metric::Cpu => "CPU time",
        };
        let label = format!("{case}, {topology}: {metric_name}");
        draw_text(&label, (AXIS_LEFT - 12, y), HPos::Right, &BLACK)?;
        let summaries = [Record::get_baseline_ratio, Record::get_best_ratio]
            .map(|get_ratio| summarize_runs(runs, |record| get_ratio(record, *metric)));
        for (index, summary) in summaries.into_iter().enumerate() {
            let Some(Summary { median, min, max }) = summary else { continue };
            let (color, marker_y) = (COLORS[index], y - 2 + 4 * index as i32);
            area.draw(&PathElement::new([(get_x(min), marker_y), (get_x(max), marker_y)], color))?;
            area.draw(&Circle::new((get_x(median), marker_y), 4, color.filled()))?;
            let text_x = get_x(f64::INFINITY) + 50 * (index as i32 + 1);
            draw_text(&format_number(median), (text_x, y), HPos::Right, &color)?;
        }
    }
    Ok(area.present()?)
}

/// Draws the median goodput of each implementation against the offered load.
pub fn draw_goodput_chart(groups: &[Vec<&Record>], path: &Path) -> Result<()> {
    let mut loads: Vec<_> = groups
        .iter()
        .filter_map(|runs| Some((runs[0].offramp.samples.first()?.offered_load?, runs)))
        .collect();
    ensure!(!loads.is_empty(), "--goodput-chart needs results of the overload cases");
    loads.sort_by(|left, right| left.0.total_cmp(&right.0));
    let max_load = loads[loads.len() - 1].0;

    let area = SVGBackend::new(path, (760, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("Goodput with callers that time out", TITLE_FONT)
        .margin(14)
        .x_label_area_size(44)
        .y_label_area_size(58)
        .build_cartesian_2d(0.0..max_load + 0.1, 0.0..105.0)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID_COLOR)
        .label_style(FONT)
        .x_desc("Offered load (multiple of capacity)")
        .y_desc("Goodput (% of capacity)")
        .y_label_formatter(&|percent| format!("{percent:.0}"))
        .draw()?;
    let lines = [
        (Implementation::Offramp, "offramp with target_queue_delay"),
        (Implementation::Semaphore, "spawn_blocking with a semaphore"),
        (Implementation::SpawnBlocking, "spawn_blocking"),
    ];
    for ((implementation, label), color) in lines.into_iter().zip(COLORS) {
        let get_goodput = |record: &Record| {
            let mut all_series = record.iter_series();
            all_series.find(|series| series.implementation == implementation)?.get_median_goodput()
        };
        let points = loads.iter().filter_map(|&(offered_load, runs)| {
            Some((offered_load, 100.0 * summarize_runs(runs, get_goodput)?.median))
        });
        let style = color.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, style).point_size(3))?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::MiddleRight)
        .background_style(WHITE)
        .label_font(FONT)
        .draw()?;
    Ok(area.present()?)
}
