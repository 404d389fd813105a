//! Which part of the flat buffers each rank updates.

use std::ops::Range;

use nwm_graph::Layout;

/// Elements. Larger buckets would start late, and end long after the backward pass.
const MAX_BUCKET: usize = 32 << 20;
const BUCKETS: usize = 16;

/// The buffers are cut into buckets, and each bucket into a slice for each rank. A rank holds the moments and the EMA
/// of its own slices only, one after the other.
#[derive(Clone, Copy, Debug)]
pub struct Shards {
    pub rank: usize,
    pub ranks: usize,
    /// Of a whole buffer, padded so that the slices are equal.
    pub len: usize,
    bucket: usize,
}

/// One rank's part of a bucket.
pub struct Slice {
    /// In the weights and the gradients.
    pub whole: Range<usize>,
    /// In a buffer of this rank's slices.
    pub own: Range<usize>,
}

impl Shards {
    pub fn new(layout: &Layout, rank: usize, ranks: usize) -> Self {
        let unit = ranks * Layout::ALIGNMENT;
        let len = layout.padded_len().next_multiple_of(unit);
        let bucket = if ranks == 1 { len } else { len.div_ceil(BUCKETS).min(MAX_BUCKET).next_multiple_of(unit) };
        Self { rank, ranks, len, bucket }
    }

    pub fn alone(layout: &Layout) -> Self {
        Self::new(layout, 0, 1)
    }

    pub fn own_len(self) -> usize {
        self.len / self.ranks
    }

    /// In the order in which a backward pass finishes them.
    pub fn buckets(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.len).step_by(self.bucket).rev().map(move |start| start..self.len.min(start + self.bucket))
    }

    pub fn slices(self) -> impl Iterator<Item = Slice> {
        self.buckets().map(move |bucket| {
            let len = bucket.len() / self.ranks;
            let [whole, own] =
                [bucket.start + self.rank * len, bucket.start / self.ranks].map(|start| start..start + len);
            Slice { whole, own }
        })
    }
}
