//! Line charts as SVG.

use maud::{Markup, html};

const SIZE: [f64; 2] = [440.0, 260.0];
/// Left and right, and below and above.
const MARGINS: [[f64; 2]; 2] = [[58.0, 18.0], [42.0, 10.0]];
/// A longer line is drawn as the means of runs of its points.
const MOST_POINTS: usize = 400;
const DASHES: [&str; 3] = ["none", "7 4", "2 4"];

pub struct Line {
    pub name: String,
    /// Among the page's colours, and among the dashes.
    pub colour: usize,
    pub dash: usize,
    pub points: Vec<[f64; 2]>,
}

struct Axis {
    ticks: Vec<f64>,
    step: f64,
    /// Where its first and last ticks are drawn.
    ends: [f64; 2],
}

impl Axis {
    fn over(values: impl Iterator<Item = f64>, ends: [f64; 2]) -> Self {
        let [low, high] = values.fold([f64::MAX, f64::MIN], |[low, high], value| [low.min(value), high.max(value)]);
        let rough = (high - low).max(1e-3 * high.abs()).max(1e-12) / 5.0;
        let step = [1.0, 2.0, 5.0, 10.0]
            .map(|unit| unit * 10f64.powf(rough.log10().floor()))
            .into_iter()
            .find(|&step| step >= rough);
        let step = step.unwrap_or(rough);
        let first = (low / step).floor() as i64;
        Self {
            ticks: (first..=((high / step).ceil() as i64).max(first + 1)).map(|tick| tick as f64 * step).collect(),
            step,
            ends,
        }
    }

    fn place(&self, value: f64) -> String {
        let share = (value - self.ticks[0]) / (self.ticks[self.ticks.len() - 1] - self.ticks[0]);
        format!("{:.1}", self.ends[0] + share * (self.ends[1] - self.ends[0]))
    }

    fn label(&self, value: f64) -> String {
        format!("{value:.*}", (-self.step.log10().floor()).max(0.0) as usize)
    }
}

/// Nothing if no line has a point.
pub fn chart(title: &str, across: &str, mut lines: Vec<Line>) -> Markup {
    for line in &mut lines {
        line.points.retain(|point| point.iter().all(|value| value.abs() < 1e15));
        let mean =
            |run: &[[f64; 2]]| [0, 1].map(|axis| run.iter().map(|point| point[axis]).sum::<f64>() / run.len() as f64);
        line.points = line.points.chunks(line.points.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect();
    }
    lines.retain(|line| !line.points.is_empty());
    if lines.is_empty() {
        return html! {};
    }
    let values = |axis: usize| lines.iter().flat_map(|line| &line.points).map(move |point| point[axis]);
    let x = Axis::over(values(0), [MARGINS[0][0], SIZE[0] - MARGINS[0][1]]);
    let y = Axis::over(values(1), [SIZE[1] - MARGINS[1][0], MARGINS[1][1]]);
    let colour = |line: &Line| format!("var(--run{})", line.colour % 6);
    html! {
        figure.chart {
            figcaption { (title) }
            svg viewBox=(format!("0 0 {} {}", SIZE[0], SIZE[1])) role="img" aria-label=(title) {
                @for &tick in &y.ticks {
                    line.grid x1=(x.ends[0]) x2=(x.ends[1]) y1=(y.place(tick)) y2=(y.place(tick)) {}
                    text x=(x.ends[0] - 6.0) y=(y.place(tick)) dy="4" text-anchor="end" { (y.label(tick)) }
                }
                @for &tick in &x.ticks {
                    text x=(x.place(tick)) y=(y.ends[0] + 16.0) text-anchor="middle" { (x.label(tick)) }
                }
                text x=((x.ends[0] + x.ends[1]) / 2.0) y=(SIZE[1] - 6.0) text-anchor="middle" { (across) }
                @for line in &lines {
                    @let points = line.points.iter().map(|&[across, up]| format!("{},{} ", x.place(across), y.place(up)));
                    polyline points=(String::from_iter(points)) stroke=(colour(line)) stroke-dasharray=(DASHES[line.dash % 3]) {}
                    @for &[across, up] in line.points.iter().filter(|_| line.points.len() < 20) {
                        circle cx=(x.place(across)) cy=(y.place(up)) r="3" fill=(colour(line)) { title { (line.name) ": " (format!("{up:.4}")) } }
                    }
                }
            }
            @for line in &lines {
                span.key {
                    svg viewBox="0 0 24 8" { polyline points="0,4 24,4" stroke=(colour(line)) stroke-dasharray=(DASHES[line.dash % 3]) {} }
                    (line.name)
                }
            }
        }
    }
}
