//! `nwm serve`: who may ask, and how much. `docs/serving.md` describes the API.

mod api;

use std::io::Read;
use std::net::{IpAddr, TcpListener};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;
use socket2::{SockRef, TcpKeepalive};
use tiny_http::{Header, Method, Request, Response, Server};

use crate::cli::ServeArgs;
use crate::report::STYLE;
use crate::{Failure, exit, log};
use api::Api;

const MAX_BODY_BYTES: usize = 32 << 20;
/// A slow sender holds up one of these, and not the model.
const WORKERS: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);
const POLICY: &str = "default-src 'self'; img-src data:; frame-ancestors 'none'";
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("page.html")),
    ("/page.js", "text/javascript", include_str!("page.js")),
    ("/page.css", "text/css", include_str!("page.css")),
    ("/style.css", "text/css", STYLE),
];

/// A status, and what to tell the sender.
type Refusal = (u16, String);

pub fn serve(ServeArgs { host, port, units, model }: ServeArgs) -> Result<()> {
    let listener = TcpListener::bind((host.as_str(), port))
        .map_err(|error| anyhow!("cannot listen on {host}:{port} ({error}); choose another --host or --port"))?;
    // Connections inherit these: an answer's last packet does not wait, and a sender that vanishes frees its worker.
    let socket = SockRef::from(&listener);
    socket.set_tcp_nodelay(true).and_then(|()| socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PATIENCE)))?;
    let (address, api) = (listener.local_addr()?, Api::open(&model.checkpoint, &model.options, &units)?);
    let server = Server::from_listener(listener, None).map_err(anyhow::Error::from_boxed)?;
    if !address.ip().is_loopback() {
        log::to_stderr("Warning: there is no password, so anyone who can reach this port can use the model");
    }
    model.output.print(&json!({ "url": format!("http://{address}/") }), format!("Drive at http://{address}/"))?;
    let work = || {
        server.incoming_requests().for_each(|request| answer(request, &api, &host));
        server.unblock();
    };
    thread::scope(|scope| (0..WORKERS).for_each(|_| drop(scope.spawn(work))));
    bail!(Failure("the system accepts no more connections; raise its limit on open files".into()))
}

fn answer(mut request: Request, api: &Api, host: &str) {
    let (status, kind, body) = match check_sender(&request, host).and_then(|()| route(&mut request, api)) {
        Ok((kind, body)) => (200, kind, body),
        Err((status, message)) => (status, "application/json", json!({ "error": message }).to_string()),
    };
    let headers = [
        ("Content-Type", kind),
        ("Content-Security-Policy", POLICY),
        ("X-Content-Type-Options", "nosniff"),
        ("Cache-Control", "no-store"),
    ];
    let headers = headers.into_iter().flat_map(|(name, value)| Header::from_bytes(name, value)).collect();
    // A sender that has gone is no concern of the others.
    let _ = request.respond(
        Response::new(status.into(), headers, body.as_bytes(), Some(body.len()), None)
            .with_chunked_threshold(usize::MAX),
    );
}

fn header<'a>(request: &'a Request, name: &'static str) -> Option<&'a str> {
    request.headers().iter().find(|header| header.field.equiv(name)).map(|header| header.value.as_str())
}

/// Another site's page could reach this port directly, or through a name of its own that it points here.
fn check_sender(request: &Request, own_name: &str) -> Result<(), Refusal> {
    let host = header(request, "Host").unwrap_or_default();
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    if name.trim_matches(['[', ']']).parse::<IpAddr>().is_err()
        && !["localhost", own_name].iter().any(|own| own.eq_ignore_ascii_case(name))
    {
        return Err((403, format!("this server is not `{name}`; use its address, or start it with that --host")));
    }
    match header(request, "Origin") {
        Some(origin) if origin != format!("http://{host}") => {
            Err((403, "requests from other origins are refused".into()))
        }
        _ => Ok(()),
    }
}

fn route(request: &mut Request, api: &Api) -> Result<(&'static str, String), Refusal> {
    let path = request.url().split('?').next().unwrap_or_default().to_owned();
    let answer = match (request.method(), path.as_str(), FILES.iter().find(|file| file.0 == path)) {
        (Method::Get, _, Some(&(_, kind, text))) => return Ok((kind, text.into())),
        (Method::Get, "/api/model", _) => Some(Ok(api.describe())),
        (Method::Post, path, _) => api.call(path, &body(request)?),
        _ => None,
    };
    let answer = answer.ok_or_else(|| (404, format!("there is no {} {path}", request.method())))?;
    let refusal = |error: anyhow::Error| (if exit::status(&error) == 2 { 400 } else { 500 }, format!("{error:#}"));
    Ok(("application/json", answer.map_err(refusal)?.to_string()))
}

fn body(request: &mut Request) -> Result<Vec<u8>, Refusal> {
    let (too_large, mut body) = ((413, format!("a request may have {} MiB", MAX_BODY_BYTES >> 20)), Vec::new());
    if request.body_length() > Some(MAX_BODY_BYTES) {
        return Err(too_large);
    }
    let most = request.body_length().unwrap_or(MAX_BODY_BYTES + 1);
    let read = request.as_reader().take(most as u64).read_to_end(&mut body);
    read.context("the request is cut short").map_err(|error| (400, error.to_string()))?;
    if body.len() > MAX_BODY_BYTES { Err(too_large) } else { Ok(body) }
}
