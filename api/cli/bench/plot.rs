//! The benchmark's results as an SVG picture, with a panel for each workload.

use std::error::Error;
use std::time::Duration;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::report::{Figure, bytes};

const PANEL: (u32, u32) = (480, 320);
const INK: RGBColor = RGBColor(0x1f, 0x5f, 0xa8);
const TAIL: RGBColor = RGBColor(0xc8, 0x5a, 0x17);

/// Draws the figures, which are grouped by workload. `match` has a panel for each size.
pub fn draw(figures: &[Figure]) -> Result<String, Box<dyn Error>> {
    let groups: Vec<_> = figures
        .chunk_by(|one, next| {
            one.workload == next.workload && (one.depth.is_none() || one.size == next.size)
        })
        .collect();
    let columns = groups.len().clamp(1, 2);
    let rows = groups.len().div_ceil(columns).max(1);
    let mut svg = String::new();
    {
        let size = (PANEL.0 * columns as u32, PANEL.1 * rows as u32);
        let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        canvas.fill(&WHITE)?;
        for (area, group) in canvas.split_evenly((rows, columns)).iter().zip(groups) {
            panel(area, group)?;
        }
        canvas.present()?;
    }
    Ok(svg)
}

/// Sizes, or depths, go on a scale of powers of two. Times go on a logarithmic scale too.
fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    figures: &[Figure],
) -> Result<(), Box<dyn Error>> {
    let first = &figures[0];
    let (by_depth, logarithmic) = (first.depth.is_some(), first.unit == "ns");
    let across = |figure: &Figure| (figure.depth.unwrap_or(figure.size).max(1) as f64).log2();
    let up = |value: f64| if logarithmic { value.max(1.0).log10() } else { value };
    let series = |value: &dyn Fn(&Figure) -> Option<f64>| {
        let mut points: Vec<_> = figures
            .iter()
            .filter_map(|figure| Some((across(figure), up(value(figure)?))))
            .collect();
        points.sort_by(|one, other| one.0.total_cmp(&other.0));
        points
    };
    let main = series(&|figure| Some(figure.value));
    let tail = series(&|figure| figure.spread.map(|spread| spread.p99_9 as f64));
    let heights = || main.iter().chain(&tail).map(|point| point.1);
    let (low, high) = (heights().fold(f64::MAX, f64::min), heights().fold(1e-9, f64::max));
    let heights = if logarithmic {
        low.floor()..high.ceil().max(low.floor() + 1.0)
    } else {
        0.0..high * 1.15
    };
    let widths = (main[0].0 - 1.0).floor()..(main[main.len() - 1].0 + 1.0).ceil();

    let size = if by_depth { format!(", {}", bytes(first.size)) } else { String::new() };
    let mut chart = ChartBuilder::on(area)
        .caption(
            format!("{} over {}{size}", first.workload.name(), first.device),
            ("sans-serif", 20),
        )
        .margin(12)
        .margin_right(28)
        .x_label_area_size(42)
        .y_label_area_size(72)
        .build_cartesian_2d(widths, heights)?;
    let whole = |at: f64| at >= 0.0 && (at - at.round()).abs() < 1e-6;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 14))
        .x_labels(7)
        .y_labels(7)
        .x_desc(if by_depth { "receives posted" } else { "message size" })
        .y_desc(if logarithmic { "time" } else { first.unit })
        .x_label_formatter(&|&at| match (whole(at), by_depth) {
            (false, _) => String::new(),
            (true, true) => (1u64 << at.round() as u32).to_string(),
            (true, false) => bytes(1 << at.round() as u32),
        })
        .y_label_formatter(&|&at| match logarithmic {
            true if whole(at) => {
                format!("{:?}", Duration::from_nanos(10u64.pow(at.round() as u32)))
            }
            true => String::new(),
            false => format!("{}", (at * 1e6).round() / 1e6),
        })
        .draw()?;
    for (points, colour, label) in [(&tail, TAIL, "p99.9"), (&main, INK, "mean")] {
        if !points.is_empty() {
            chart
                .draw_series(
                    LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2))
                        .point_size(3),
                )?
                .label(label)
                .legend(move |(x, y)| {
                    PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2))
                });
        }
    }
    if !tail.is_empty() {
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerRight)
            .background_style(WHITE.mix(0.9))
            .label_font(("sans-serif", 14))
            .draw()?;
    }
    Ok(())
}
