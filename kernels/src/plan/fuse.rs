//! Merges an elementwise step into the kernel that has just made its operand.

use std::collections::HashMap;

use super::{Finish, Place, Step, Target, View};

pub fn merge_maps(steps: Vec<Step>, output: View) -> Vec<Step> {
    let mut uses = HashMap::<Place, usize>::new();
    for view in steps.iter().flat_map(Step::views).chain([output]) {
        *uses.entry(view.place).or_default() += 1;
    }
    let mut merged: Vec<Step> = Vec::new();
    for step in steps {
        if let Step::Map { x, finish: next } = step
            && step.views().iter().filter(|view| view.place == x.place).count() == 1
            && let Some(finish) = merged.last_mut().and_then(finish_of)
            && finish.map.is_none()
            && finish.out == Target::set(x)
        {
            // Written once and read once: it need never reach memory.
            let transient = uses[&x.place] == 2;
            *finish = Finish { keep: (!transient).then_some(x), ..next };
        } else {
            merged.push(step);
        }
    }
    merged
}

fn finish_of(step: &mut Step) -> Option<&mut Finish> {
    match step {
        Step::Product { finish, .. } | Step::Convolution { finish, .. } | Step::GroupNorm { finish, .. } => {
            Some(finish)
        }
        _ => None,
    }
}
