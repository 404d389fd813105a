//! `nwm serve`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::gpu_runs::simulated;
use crate::processes::Running;
use crate::support::{Lab, number};

const FRAMES: [&str; 3] =
    ["room/frames/walk_00004/0.jpg", "room/frames/walk_00004/1.jpg", "room/frames/walk_00004/7.jpg"];

/// With its address.
fn serve(lab: &Lab, run: &str) -> (Running, String) {
    lab.run(&format!("train config.yaml --max-steps 10 --set run_name={run}"));
    listen(lab, run)
}

fn listen(lab: &Lab, run: &str) -> (Running, String) {
    let mut server = Running::start(&mut lab.command(&format!("serve out/{run} --port 0")));
    server.until_it_says("/\n");
    let address = server.output().trim().strip_prefix("Drive at http://").unwrap().trim_end_matches('/').to_owned();
    assert!(address.starts_with("127.0.0.1:"));
    (server, address)
}

fn post(address: &str, path: &str, question: Value) -> (u16, Value) {
    let response = ureq::OrAnyStatus::or_any_status(
        ureq::builder()
            .try_proxy_from_env(false)
            .build()
            .post(&format!("http://{address}/api/{path}"))
            .send_string(&question.to_string()),
    )
    .unwrap();
    (response.status(), serde_json::from_reader(response.into_reader()).unwrap())
}

#[test]
fn the_api_answers_as_the_commands_do() {
    let lab = Lab::new();
    let (_server, address) = serve(&lab, "run");
    let [first, second, goal] = FRAMES.map(|file| BASE64_STANDARD.encode(lab.read(file)));
    let (context, flags) = (
        json!([first, format!("data:image/jpeg;base64,{second}")]),
        format!("out/run --context {} {}", FRAMES[0], FRAMES[1]),
    );
    let actions = json!([{ "forward": 0.2, "turn": 0.1 }]);
    lab.run(&format!("predict {flags} --action 0.2,0,0.1 --out next.png"));
    let direct = post(&address, "predict", json!({ "context": context, "actions": actions })).1;
    assert_eq!(direct["frames"], json!([BASE64_STANDARD.encode(lab.read("next.png"))]));
    let state = post(&address, "predict", json!({ "context": context })).1["state"].take();
    assert_eq!(post(&address, "predict", json!({ "state": state, "actions": actions })).1, direct);

    let plan = post(
        &address,
        "plan",
        json!({ "state": state, "goal": goal, "search": { "population": 8, "constraints": ["no-left"] } }),
    )
    .1;
    assert_eq!(
        plan["waypoints"],
        lab.json(&format!("plan {flags} --goal {} --population 8 --constraint no-left", FRAMES[2]))["waypoints"]
    );
    let ranked = post(
        &address,
        "rank",
        json!({ "state": state, "goal": goal, "candidates": [[[0.1, 0.0]], plan["waypoints"]] }),
    )
    .1;
    assert!((number(&ranked["costs"][1]) / number(&plan["cost"]) - 1.0).abs() < 1e-4);

    for (path, question, words) in [
        ("predict", json!({ "context": [first] }), "needs 2 context images"),
        ("predict", json!({ "state": "AAAA" }), "not one of this model's"),
        ("predict", json!({ "state": state, "actions": [{ "foward": 1 }] }), "foward"),
        ("predict", json!({ "state": state, "actions": vec![json!({}); 257] }), "256"),
        ("plan", json!({ "state": state, "goal": "junk" }), "goal"),
        ("plan", json!({ "state": state, "goal": goal, "search": { "population": 1_000_000 } }), "population"),
        ("plan", json!({ "state": state, "goal": goal, "search": { "population": 9999, "repeats": 99 } }), "limit"),
        ("animation", json!({ "frames": [goal] }), "size"),
    ] {
        let (status, answer) = post(&address, path, question);
        assert!(status == 400 && answer["error"].as_str().unwrap().contains(words), "{answer}");
    }
}

#[test]
#[cfg_attr(not(test_cuda), ignore = "needs NWM_TEST_CUDA")]
fn a_question_too_large_for_the_gpu_leaves_the_next_one_unharmed() {
    let lab = simulated(&[("SIM_FREE_MB", "38")]);
    lab.run("train config.yaml --max-steps 1 --device cpu --set image_size=32");
    let (_server, address) = listen(&lab, "run");
    let predict = || post(&address, "predict", json!({ "start": 0, "actions": [{ "forward": 0.2 }] }));
    let (before, goal) = (predict(), BASE64_STANDARD.encode(lab.read(FRAMES[2])));
    let refusal = post(&address, "plan", json!({ "start": 0, "goal": goal, "search": { "population": 256 } })).1;
    assert!(before.0 == 200 && refusal["error"].as_str().unwrap().contains("GiB free"), "{refusal}");
    assert_eq!(predict(), before);
}

#[test]
fn other_origins_and_oversized_requests_are_refused() {
    let lab = Lab::new();
    let (_server, address) = serve(&lab, "run");
    let status = |request: String| {
        let (mut stream, mut line) = (TcpStream::connect(&address).unwrap(), String::new());
        stream.write_all(format!("{request}\r\n\r\n").as_bytes()).unwrap();
        BufReader::new(stream).read_line(&mut line).unwrap();
        line.split(' ').nth(1).unwrap().parse::<u16>().unwrap()
    };
    for (request, expected) in [
        ("GET /api/model HTTP/1.1\r\nHost: other.example:80".into(), 403),
        (format!("POST /api/predict HTTP/1.1\r\nHost: {address}\r\nOrigin: http://other.example"), 403),
        (format!("POST /api/predict HTTP/1.1\r\nHost: {address}\r\nOrigin: null"), 403),
        (format!("POST /api/predict HTTP/1.1\r\nHost: {address}\r\nContent-Length: 99999999999"), 413),
        (format!("POST /api/plan HTTP/1.1\r\nHost: {address}\r\nConnection: Upgrade\r\nContent-Length: 0"), 400),
        (format!("GET /../config.yaml HTTP/1.1\r\nHost: {address}"), 404),
        ("GET / HTTP/1.1\r\nHost: localhost:9000\r\nOrigin: http://localhost:9000".into(), 200),
    ] {
        assert_eq!(status(request.clone()), expected, "{request}");
    }
    lab.fails(&format!("serve out/run --port {}", address.rsplit(':').next().unwrap()), 2, &["--port"]);
}

#[test]
#[cfg_attr(not(all(test_python, test_browser)), ignore = "needs NWM_TEST_PYTHON and NWM_TEST_BROWSER")]
fn a_browser_drives_undoes_saves_and_uploads() {
    let lab = Lab::new();
    let (_server, address) = serve(&lab, "<script>");
    let seen = lab.oracle(&format!("oracle_watching.py drive http://{address}/ room/frames/walk_00000/3.jpg"));
    assert_eq!([&seen["title"], &seen["starts"]], [&json!("<script>, step 10"), &json!(11)]);
    let path: Vec<[f64; 2]> = serde_json::from_value(seen["path"].clone()).unwrap();
    assert!(path[3][0] == 0.0 && path[3][1] < -0.5 && path[6] == path[3] && path[9][0] < -0.1, "{path:?}");
}
