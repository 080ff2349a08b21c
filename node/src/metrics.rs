//! A survey in Prometheus's text format, and the server that offers it.

use std::fmt::Write as _;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::authority::Authority;
use crate::service::serve_each;
use crate::{Survey, TenantRow, UseRow, inert};

const MAX_SCRAPES: usize = 16;
const MAX_REQUEST_LEN: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

/// A metric's name without `margay_`, its help, and its value for one row.
type Metric<Row> = (&'static str, &'static str, fn(&Row) -> Option<f64>);

#[rustfmt::skip]
const OF_USES: [Metric<UseRow>; 12] = [
    ("memory_bytes", "Device memory held.", |row| Some(row.memory as f64)),
    ("memory_limit_bytes", "The quota of device memory.", |row| Some(row.memory_limit? as f64)),
    ("weight", "The claim on the GPU's time.", |row| Some(row.weight.into())),
    ("gpu_seconds_total", "GPU time.", |row| Some(row.gpu_seconds)),
    ("gated_seconds_total", "Time that threads waited for their turn.", |row| Some(row.gated_seconds)),
    ("calls_total", "Calls that reached the host.", |row| Some(row.calls as f64)),
    ("launches_total", "Launches of kernels, graphs and libraries' work.", |row| Some(row.launches as f64)),
    ("timed_launches_total", "Launches timed because of a rival.", |row| Some(row.timed_launches as f64)),
    ("waits_total", "Calls whose caller waited for the result.", |row| Some(row.waits as f64)),
    ("errors_total", "Calls that failed.", |row| Some(row.errors as f64)),
    ("quota_refusals_total", "Allocations that a quota refused.", |row| Some(row.refusals as f64)),
    ("copied_bytes_total", "Bytes of copies.", |row| Some(row.copied as f64)),
];

#[rustfmt::skip]
const OF_TENANTS: [Metric<TenantRow>; 6] = [
    ("clients", "Processes that use CUDA.", |row| Some(row.clients.len() as f64)),
    ("clients_limit", "The most such processes.", |row| Some(row.client_limit.into())),
    ("clients_refused_total", "Processes that were refused.", |row| Some(row.clients_refused as f64)),
    ("clients_ended_total", "Processes evicted, or ended for their memory.", |row| Some(row.clients_ended as f64)),
    ("pinned_bytes", "Pinned host memory.", |row| Some(row.pinned as f64)),
    ("pinned_limit_bytes", "The quota of pinned memory.", |row| Some(row.pinned_limit? as f64)),
];

fn label(name: &str, value: &str) -> String {
    format!(
        "{name}=\"{}\"",
        inert(value).replace('\\', r"\\").replace('"', "\\\"")
    )
}

fn family(
    text: &mut String,
    name: &str,
    help: &str,
    samples: impl Iterator<Item = (String, Option<f64>)>,
) {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    // Writing to a string cannot fail.
    let _ = writeln!(
        text,
        "# HELP margay_{name} {help}\n# TYPE margay_{name} {kind}"
    );
    for (labels, value) in samples {
        let labels = if labels.is_empty() {
            labels
        } else {
            format!("{{{labels}}}")
        };
        let _ = value.map(|value| writeln!(text, "margay_{name}{labels} {value}"));
    }
}

/// The labels `UUID`, `gpu` and `modelName` are spelled as dcgm-exporter spells them.
fn render(survey: &Survey) -> String {
    let mut text = String::new();
    let of_gpu = |index: usize, uuid: &str| {
        format!(
            "{},{}",
            label("gpu", &index.to_string()),
            label("UUID", uuid)
        )
    };
    let draining = [(String::new(), Some(survey.draining.into()))];
    family(
        &mut text,
        "draining",
        "Whether the node refuses new clients.",
        draining.into_iter(),
    );
    let gpus = || {
        survey.gpus.iter().map(|row| {
            let gpu = of_gpu(row.gpu.index, &row.gpu.uuid.to_string());
            (format!("{gpu},{}", label("modelName", &row.gpu.name)), row)
        })
    };
    let totals = gpus().map(|(labels, row)| (labels, Some(row.gpu.memory as f64)));
    family(
        &mut text,
        "gpu_memory_bytes",
        "All the GPU's memory.",
        totals,
    );
    let used = gpus().map(|(labels, row)| (labels, row.memory_used.map(|used| used as f64)));
    family(
        &mut text,
        "gpu_memory_used_bytes",
        "The GPU's memory in use.",
        used,
    );
    let capacity = [(String::new(), Some(survey.far_capacity as f64))];
    family(
        &mut text,
        "far_capacity_bytes",
        "The most far memory that the node lends.",
        capacity.into_iter(),
    );
    let held =
        (survey.far.iter()).map(|(name, &bytes)| (label("tenant", name), Some(bytes as f64)));
    family(&mut text, "far_bytes", "Far memory held.", held);
    let tenants = || {
        survey
            .tenants
            .iter()
            .map(|tenant| (label("tenant", &tenant.name), tenant))
    };
    for (name, help, value) in OF_TENANTS {
        family(
            &mut text,
            name,
            help,
            tenants().map(|(labels, tenant)| (labels, value(tenant))),
        );
    }
    for (name, help, value) in OF_USES {
        let samples = tenants().flat_map(|(labels, tenant)| {
            tenant.gpus.iter().map(move |row| {
                (
                    format!("{labels},{}", of_gpu(row.gpu, &row.uuid)),
                    value(row),
                )
            })
        });
        family(&mut text, name, help, samples);
    }
    text
}

/// Answers scrapes, on threads that last as long as the process.
pub(crate) fn serve(authority: &Arc<Authority>, listener: TcpListener) -> io::Result<()> {
    let authority = Arc::clone(authority);
    serve_each(
        "scrape",
        MAX_SCRAPES,
        move || listener.accept(),
        move |(stream, _)| {
            if let Err(error) = answer(&authority, &stream) {
                log::debug!("a scrape failed: {error}");
            }
        },
    )
}

fn answer(authority: &Authority, mut stream: &TcpStream) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    let (deadline, mut request, mut len) = (Instant::now() + PATIENCE, [0; MAX_REQUEST_LEN], 0);
    let has_blank_line = |head: &[u8]| {
        head.windows(3)
            .any(|end| matches!(end, b"\n\r\n" | [_, b'\n', b'\n']))
    };
    while !has_blank_line(&request[..len]) {
        // A timeout of zero is an error, as the deadline's passing should be.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match stream.read(&mut request[len..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            more => len += more,
        }
    }
    let mut words = request.split(|byte| b" ?".contains(byte));
    let (method, path) = (
        words.next().unwrap_or_default(),
        words.next().unwrap_or_default(),
    );
    let (status, body) = match (method, path) {
        (b"GET" | b"HEAD", b"/metrics") => ("200 OK", render(&Survey::of(authority))),
        _ => ("404 Not Found", "Try GET /metrics\n".to_owned()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all((head + if method == b"HEAD" { "" } else { &body }).as_bytes())
}
