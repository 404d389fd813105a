//! Places a plan's buffers in one arena. Two share memory only if no group of steps falls within both their lifetimes.

use std::collections::BTreeMap;

use super::{Place, Step, View};

const ALIGNMENT: usize = 256;

/// Each buffer's offset and the arena's size, in bytes.
pub fn lay_out(groups: &[Vec<Step>], inputs: &[View], output: View, buffer_bytes: &[usize]) -> (Vec<usize>, usize) {
    let views = groups.iter().map(|group| group.iter().flat_map(Step::views).collect());
    let moments = [inputs.to_vec()].into_iter().chain(views).chain([vec![output]]);
    let moments: Vec<Vec<usize>> = moments.map(|views| views.iter().filter_map(buffer_of).collect()).collect();
    let mut last_use = vec![0; buffer_bytes.len()];
    for (moment, buffers) in moments.iter().enumerate() {
        buffers.iter().for_each(|&buffer| last_use[buffer] = moment);
    }

    let mut offsets = vec![None; buffer_bytes.len()];
    let mut live = BTreeMap::new();
    let mut arena_bytes = 0;
    for (moment, buffers) in moments.iter().enumerate() {
        for &buffer in buffers {
            offsets[buffer].get_or_insert_with(|| {
                let size = buffer_bytes[buffer].next_multiple_of(ALIGNMENT);
                let start = first_gap(&live, size);
                live.insert(start, start + size);
                arena_bytes = arena_bytes.max(start + size);
                start
            });
        }
        for start in buffers.iter().filter(|&&buffer| last_use[buffer] == moment).filter_map(|&done| offsets[done]) {
            live.remove(&start);
        }
    }
    (offsets.into_iter().map(Option::unwrap_or_default).collect(), arena_bytes)
}

fn buffer_of(view: &View) -> Option<usize> {
    match view.place {
        Place::Scratch(buffer) => Some(buffer),
        _ => None,
    }
}

/// `live` maps the start of each taken range to its end.
fn first_gap(live: &BTreeMap<usize, usize>, size: usize) -> usize {
    let mut free_from = 0;
    for (&start, &end) in live {
        if start - free_from >= size {
            break;
        }
        free_from = end;
    }
    free_from
}
