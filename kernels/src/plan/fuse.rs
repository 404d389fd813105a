//! Merges steps, so that what one writes the next need not read from memory.

use std::collections::HashMap;

use super::{Finish, Map, Place, Processor, Step, Target, View};

/// An elementwise step joins the kernel that has just made its operand.
pub fn merge_maps(steps: Vec<Step>, output: View, processor: Processor) -> Vec<Step> {
    let mut uses = HashMap::<Place, usize>::new();
    for view in steps.iter().flat_map(Step::views).chain([output]) {
        *uses.entry(view.place).or_default() += 1;
    }
    let mut merged: Vec<Step> = Vec::new();
    for step in steps {
        if let Step::Map { x, finish: next } = step
            && (processor == Processor::Cpu || !matches!(next.map, Some(Map::Gate { .. })))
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

/// Brings together the steps that a GPU has one kernel for. A step moves only past those that it shares no data with.
pub fn group(steps: Vec<Step>) -> Vec<Vec<Step>> {
    let mut groups: Vec<Vec<Step>> = Vec::new();
    for step in steps {
        let operand = match step {
            Step::Norm { op, .. } => Some(op.x),
            Step::GateBackward { d_out: x, .. } | Step::Sum { x, .. } => Some(x),
            _ => None,
        };
        let latest = operand.and_then(|operand| groups.iter().rposition(|group| touches(group, &[operand])));
        let apart = |at: usize, moved: &Step| !groups[at + 1..].iter().any(|group| touches(group, &moved.views()));
        match latest.filter(|&at| continues(&groups[at], &step)) {
            Some(at) if apart(at, &step) => groups[at].push(step),
            Some(at) if groups[at].iter().all(|earlier| apart(at, earlier)) => {
                let earlier = groups.remove(at);
                groups.push([earlier, vec![step]].concat());
            }
            _ => groups.push(vec![step]),
        }
    }
    groups
}

fn touches(group: &[Step], views: &[View]) -> bool {
    let same = |a: &View, b: &View| match a.place {
        Place::Scratch(_) => a.place == b.place,
        Place::Gradients => a.place == b.place && a.offset == b.offset,
        Place::Weights | Place::RoundedWeights => false,
    };
    group.iter().flat_map(Step::views).any(|a| views.iter().any(|b| same(&a, b)))
}

fn continues(group: &[Step], step: &Step) -> bool {
    match (group, *step) {
        (&[Step::Map { finish: Finish { map: Some(Map::Gate { gate, .. }), out, .. }, .. }], Step::Norm { op, .. }) => {
            out == Target::set(op.x) && op.pick.is_none() && gate.rows == op.scale.rows
        }
        (&[Step::NormBackward { op, d_x, .. }], Step::GateBackward { d_out, gate, d_branch, .. }) => {
            d_x.to == d_out && op.pick.is_none() && gate.rows == op.scale.rows && !d_branch.add
        }
        (&[Step::NormBackward { .. }, Step::GateBackward { d_branch: made, .. }], Step::Sum { x, out })
        | (
            &[Step::Product { finish: Finish { keep: None, map: Some(Map::Slope { .. }), out: made }, .. }],
            Step::Sum { x, out },
        ) => made == Target::set(x) && out.to.rows == 1,
        _ => false,
    }
}
