//! Plans the way to a goal picture, and imagines the first move of the plan.
//!
//! `cargo run --release --example navigate -- CHECKPOINT GOAL CONTEXT...`

use std::path::PathBuf;

use anyhow::{Result, bail};
use nwm::{Action, Constraint, Options, Search, Units};

fn main() -> Result<()> {
    let paths = Vec::from_iter(std::env::args_os().skip(1).map(PathBuf::from));
    let [checkpoint, goal, context @ ..] = &paths[..] else { bail!("usage: navigate CHECKPOINT GOAL CONTEXT...") };
    let mut model = nwm::open(checkpoint, &Options::default(), &Units::default())?;
    let context = model.observe(&context.iter().map(|path| nwm::read_image(path)).collect::<Result<Vec<_>>>()?)?;

    let search = Search { constraints: vec![Constraint::NoReverse], ..Default::default() };
    let plan = model.plan(&context, &nwm::read_image(goal)?, &search, 0)?;
    for pose in &plan.best.waypoints {
        println!("{:.2} m forward, {:.2} m left, facing {:.2} rad", pose.x, pose.y, pose.yaw);
    }

    let first = plan.best.waypoints[0];
    let action = Action { forward: first.x, left: first.y, turn: first.yaw, seconds: None };
    Ok(model.predict(&context, &[action], 0)?.frames[0].save("next.png")?)
}
