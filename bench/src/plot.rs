//! The speed of copies against their size, as an SVG picture with a panel for each way
//! of pinned and of pageable memory.

use std::fmt::{self, Display};

use crate::Work;
use crate::work::{Memory, size};

const PANEL: [f64; 2] = [420.0, 240.0];
/// The curves' box within a panel: left, top, width and height.
const FRAME: [f64; 4] = [44.0, 30.0, 350.0, 176.0];
const LEGEND_HEIGHT: f64 = 28.0;
/// Each side's name and the style of its line, which differ in more than colour.
const SIDES: [(&str, &str); 2] = [
    ("native", r##"stroke="#666" stroke-dasharray="5 4""##),
    ("Margay", r##"stroke="#c4510a""##),
];

/// One copy, and its speed in GB/s natively and through Margay.
pub(crate) struct Point {
    pub work: Work,
    pub speeds: [f64; 2],
}

/// What [`compare_copies`](crate::compare_copies) measured. It displays as SVG.
pub struct Plot(pub(crate) Vec<Point>);

impl Plot {
    fn panel(&self, f: &mut fmt::Formatter<'_>, kind: (Memory, bool)) -> fmt::Result {
        let of_kind = |point: &Point| match point.work {
            Work::Copy {
                memory,
                upward,
                len,
            } if (memory, upward) == kind => Some((len, point.speeds)),
            _ => None,
        };
        let points: Vec<_> = self.0.iter().filter_map(of_kind).collect();
        let fastest = points
            .iter()
            .flat_map(|(_, speeds)| *speeds)
            .fold(1.0, f64::max);
        let ceiling = (fastest / 5.0).ceil() * 5.0;
        let [left, top, width, height] = FRAME;
        // Each size is the same multiple of the last, so even steps make a logarithmic axis.
        let x = |index: usize| left + width * index as f64 / (points.len().max(2) - 1) as f64;
        let y = |speed: f64| top + height * (1.0 - speed / ceiling);

        let memory = kind.0;
        let direction = if kind.1 { "to" } else { "from" };
        writeln!(
            f,
            r#"<text x="{left}" y="18" font-weight="bold">{memory:?}, {direction} the device, GB/s</text>"#
        )?;
        for speed in (0..=5).map(|step| ceiling * f64::from(step) / 5.0) {
            let y = y(speed);
            writeln!(f, r##"<path d="M{left} {y:.1}h{width}" stroke="#ddd"/>"##)?;
            writeln!(
                f,
                r#"<text x="{left}" y="{y:.1}" dx="-8" dy="4" text-anchor="end">{speed}</text>"#
            )?;
        }
        for (index, &(len, _)) in points.iter().enumerate() {
            let (x, y) = (x(index), y(0.0));
            writeln!(
                f,
                r#"<text x="{x:.1}" y="{y}" dy="16" font-size="10" text-anchor="middle">{}</text>"#,
                size(len)
            )?;
        }
        for (side, (_, style)) in SIDES.into_iter().enumerate() {
            write!(
                f,
                r#"<polyline fill="none" stroke-width="2" {style} points=""#
            )?;
            for (index, (_, speeds)) in points.iter().enumerate() {
                write!(f, "{:.1},{:.1} ", x(index), y(speeds[side]))?;
            }
            writeln!(f, r#""/>"#)?;
        }
        Ok(())
    }
}

impl Display for Plot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (width, height) = (2.0 * PANEL[0], 2.0 * PANEL[1] + LEGEND_HEIGHT);
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
        )?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        for (y, memory) in [(0.0, Memory::Pinned), (PANEL[1], Memory::Pageable)] {
            for (x, upward) in [(0.0, true), (PANEL[0], false)] {
                writeln!(f, r#"<g transform="translate({x} {y})">"#)?;
                self.panel(f, (memory, upward))?;
                writeln!(f, "</g>")?;
            }
        }
        for (x, (name, style)) in [-110.0, 20.0]
            .map(|offset| PANEL[0] + offset)
            .into_iter()
            .zip(SIDES)
        {
            let y = height - LEGEND_HEIGHT / 2.0;
            writeln!(
                f,
                r#"<path d="M{x} {y}h30" stroke-width="2" {style}/><text x="{x}" y="{y}" dx="38" dy="4">{name}</text>"#
            )?;
        }
        writeln!(f, "</svg>")
    }
}
