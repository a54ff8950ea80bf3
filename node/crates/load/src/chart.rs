//! Latency against the offered rate, as an SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::series::DashedLineSeries;

use crate::open_loop::Point;

const COLOURS: [RGBColor; 3] =
    [RGBColor(0x15, 0x70, 0xef), RGBColor(0xdc, 0x68, 0x03), RGBColor(0x66, 0x70, 0x85)];
const FONT: (&str, u32) = ("sans-serif", 16);
const SIZE: (u32, u32) = (760, 440);
const DOT_RADIUS: u32 = 3;

/// One line of each curve.
struct Percentile {
    label: &'static str,
    latency_ms: fn(&Point) -> f64,
    /// The lengths of the line's dashes and of the gaps between them.
    dash: u32,
    gap: u32,
}

const PERCENTILES: [Percentile; 3] = [
    Percentile { label: "p50", latency_ms: |point| point.p50_ms, dash: 1000, gap: 0 },
    Percentile { label: "p99", latency_ms: |point| point.p99_ms, dash: 8, gap: 4 },
    Percentile { label: "p99.9", latency_ms: |point| point.p999_ms, dash: 2, gap: 4 },
];

/// One colour for each named curve, and one line for each percentile. No curve may be empty.
pub fn draw(curves: &[(&str, Vec<Point>)]) -> Result<String> {
    let points = || curves.iter().flat_map(|(_, points)| points);
    let rates = axis_range(points().map(|point| point.offered_per_s.into()));
    let latencies = axis_range(points().flat_map(|point| [point.p50_ms, point.p999_ms]));
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(rates.log_scale(), latencies.log_scale())?;
    let plain = |value: &f64| ((value * 1e3).round() / 1e3).to_string();
    chart
        .configure_mesh()
        .x_desc("Records offered a second")
        .y_desc("Milliseconds from due to acknowledged (lower is better)")
        .x_label_formatter(&plain)
        .y_label_formatter(&plain)
        .label_style(FONT)
        .light_line_style(BLACK.mix(0.04))
        .draw()?;
    for ((name, points), colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        for Percentile { label, latency_ms, dash, gap } in PERCENTILES {
            let style = colour.stroke_width(2);
            let line =
                points.iter().map(|point| (f64::from(point.offered_per_s), latency_ms(point)));
            chart
                .draw_series(line.clone().map(|at| Circle::new(at, DOT_RADIUS, colour.filled())))?;
            chart
                .draw_series(DashedLineSeries::new(line, dash, gap, style))?
                .label(format!("{name} {label}"))
                .legend(move |(x, y)| {
                    DashedPathElement::new([(x, y), (x + 20, y)], dash, gap, style)
                });
        }
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .background_style(WHITE.mix(0.8))
        .label_font(FONT)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}

/// The range of a logarithmic axis that has room for all the figures.
fn axis_range(figures: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let least = figures.clone().fold(f64::MAX, f64::min).max(0.001);
    let greatest = figures.fold(least, f64::max);
    // plotters puts no label below the first power of ten.
    let power_of_ten_below = 10_f64.powf((least / 1.1).log10().floor());
    power_of_ten_below..greatest * 1.5
}
