//! A boot as a picture: one bar for each piece of work in a run's report.

use std::fmt::Write;

use anyhow::Result;

use crate::agent::Report;

const LABELS: f64 = 230.0;
const PLOT: f64 = 520.0;
const ROW: usize = 22;

#[derive(Debug, PartialEq)]
struct Bar {
    name: String,
    start: f64,
    end: f64,
}

/// `report` is what `apply --json` printed, and the node was Ready `ready` seconds after its start.
pub fn draw(report: &str, ready: f64) -> Result<String> {
    let bars = bars(serde_json::from_str(report)?, ready);
    let total = bars.iter().map(|bar| bar.end).fold(0.0, f64::max);
    let x = |seconds: f64| LABELS + PLOT * seconds / total;
    let (width, bottom) = (LABELS + PLOT + 70.0, (bars.len() + 1) * ROW);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <title>A boot that ends in a Ready node after {ready:.2} s</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n",
        bottom + ROW
    );
    for tick in (0..=(total * 2.0) as u32).map(|halves| f64::from(halves) / 2.0) {
        let (at, below) = (x(tick), bottom + 14);
        writeln!(svg, "<path d=\"M{at:.1} 8V{bottom}\" stroke=\"#ddd\"/>")?;
        writeln!(
            svg,
            "<text x=\"{at:.1}\" y=\"{below}\" text-anchor=\"middle\">{tick} s</text>"
        )?;
    }
    for (row, Bar { name, start, end }) in bars.iter().enumerate() {
        let (top, line) = (row * ROW + 12, row * ROW + 24);
        let (left, right) = (x(*start), x(*end).max(x(*start) + 1.0));
        let name = name.replace('&', "&amp;").replace('<', "&lt;");
        let colour = match name.split_once(':') {
            Some(("asset" | "image", _)) => "#3b7dd8",
            Some(("unit", _)) => "#2e9e6b",
            _ => "#8a8f98",
        };
        writeln!(
            svg,
            "<text x=\"8\" y=\"{line}\">{name}</text>\
             <rect x=\"{left:.1}\" y=\"{top}\" width=\"{:.1}\" height=\"15\" fill=\"{colour}\"/>\
             <text x=\"{:.1}\" y=\"{line}\" fill=\"#555\">{:.0} ms</text>",
            right - left,
            right + 5.0,
            (end - start) * 1000.0
        )?;
    }
    Ok(svg + "</svg>\n")
}

/// Resources that are small and many share a bar, if they are of one kind and start together.
fn bars(report: Report, ready: f64) -> Vec<Bar> {
    let mut bars = Vec::<Bar>::new();
    for change in report.changes {
        let start = change.start_millis / 1000.0;
        let end = start + change.millis / 1000.0;
        let name = match change.resource.split_once(':') {
            Some(("asset" | "image" | "unit", _)) | None => change.resource.clone(),
            Some((kind, _)) => format!("{kind}s"),
        };
        let is_beside = |bar: &&mut Bar| bar.name == name && (bar.start - start).abs() < 0.1;
        match bars.iter_mut().find(is_beside) {
            Some(bar) => (bar.start, bar.end) = (bar.start.min(start), bar.end.max(end)),
            None => bars.push(Bar { name, start, end }),
        }
    }
    let kubelet = bars.iter().find(|bar| bar.name == "unit:kubelet.service");
    bars.extend(kubelet.map(|kubelet| Bar {
        name: "kubelet joins and turns Ready".into(),
        start: kubelet.end.min(ready),
        end: ready,
    }));
    bars.sort_by(|a, b| a.start.total_cmp(&b.start));
    bars
}
