//! Presents the records of one or more runs.

mod chart;
mod summary;
mod table;

pub use chart::{draw_goodput_chart, draw_ratio_chart};
pub use summary::group_records;
pub use table::{TABLE_HEADER, format_row, print_compact_table, print_footer};
