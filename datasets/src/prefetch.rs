//! Making things on threads before they are needed.

use std::ops::Range;
use std::sync::mpsc::sync_channel;
use std::thread::Scope;

/// `make` of each index, in order. Each worker runs two items ahead, and stops when the iterator is dropped.
pub fn prefetch<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    workers: usize,
    indices: Range<u64>,
    make: &'scope (impl Fn(u64) -> T + Sync),
) -> impl Iterator<Item = T> {
    let start_worker = |worker| {
        let ((sender, receiver), own) = (sync_channel(1), indices.clone().skip(worker).step_by(workers));
        scope.spawn(move || own.map(make).try_for_each(|item| sender.send(item).ok()));
        receiver
    };
    let receivers: Vec<_> = (0..workers).map(start_worker).collect();
    (0..workers).cycle().map_while(move |worker| receivers[worker].recv().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_arrive_in_order_and_workers_stop_when_unwanted() {
        for workers in 1..6 {
            std::thread::scope(|scope| {
                assert_eq!(Vec::from_iter(prefetch(scope, workers, 3..7, &|i| i * i)), [9, 16, 25, 36]);
                assert_eq!(prefetch(scope, workers, 0..u64::MAX, &|i| i).nth(40), Some(40));
            });
        }
    }
}
