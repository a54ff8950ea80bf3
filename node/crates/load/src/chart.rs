//! Latency against the offered rate, as an SVG.

use anyhow::Result;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::series::DashedLineSeries;

use crate::open_loop::Point;

const COLOURS: [RGBColor; 3] =
    [RGBColor(0x15, 0x70, 0xef), RGBColor(0xdc, 0x68, 0x03), RGBColor(0x66, 0x70, 0x85)];
type Percentile = fn(&Point) -> f64;
/// Each with its dashes' length and their gap.
const PERCENTILES: [(&str, Percentile, (u32, u32)); 3] = [
    ("p50", |point| point.p50_ms, (1000, 0)),
    ("p99", |point| point.p99_ms, (8, 4)),
    ("p99.9", |point| point.p999_ms, (2, 4)),
];
const FONT: (&str, u32) = ("sans-serif", 16);

/// One colour for each named curve, and one line for each percentile. No curve may be empty.
pub fn draw(curves: &[(&str, Vec<Point>)]) -> Result<String> {
    let span = |figure: fn(&Point) -> [f64; 2]| {
        let figures = || curves.iter().flat_map(|(_, points)| points).flat_map(figure);
        let least = figures().fold(f64::MAX, f64::min).max(0.001);
        // plotters puts no label below the first power of ten.
        (10_f64.powf((least / 1.1).log10().floor())..figures().fold(least, f64::max) * 1.5)
            .log_scale()
    };
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(
            span(|point| [point.offered_per_s.into(); 2]),
            span(|point| [point.p50_ms, point.p999_ms]),
        )?;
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
        for (percentile, ms, (dash, gap)) in PERCENTILES {
            let style = colour.stroke_width(2);
            let line = points.iter().map(|point| (f64::from(point.offered_per_s), ms(point)));
            chart.draw_series(line.clone().map(|at| Circle::new(at, 3, colour.filled())))?;
            chart
                .draw_series(DashedLineSeries::new(line, dash, gap, style))?
                .label(format!("{name} {percentile}"))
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
