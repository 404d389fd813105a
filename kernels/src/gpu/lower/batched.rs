//! Attention as batched products around a softmax kernel, for where the fused kernels cannot serve.
//!
//! A batched product has one stride, so heads are first gathered into `[samples·heads·tokens, size]`, with the keys
//! and the size padded with zeros to whole vectors. Scores are float32. They are not kept: the backward pass makes
//! them again, which costs a fifth more products and spares a matrix for each head of each block.

use nwm_graph::Attention;

use super::Lowering;
use crate::Precision::{self, Bf16, F32};
use crate::gpu::gemm::Product;
use crate::gpu::kernel::{Gather, Heads, Op, WIDE_LINE};
use crate::gpu::program::Operand;
use crate::plan::{Factor, Target};

/// An attention's operands by head, and its softmax.
struct Weighed {
    queries: Operand,
    keys: Operand,
    values: Operand,
    scores: Operand,
    weights: Operand,
}

/// How queries, or keys and values, are laid out by head.
fn heads(op: &Attention<Operand>) -> [Heads; 2] {
    let (heads, queries, keys) = (op.heads, op.queries.rows / op.samples, op.keys.rows / op.samples);
    let (size, slots) = (op.queries.cols / heads, (keys + usize::from(op.extra.is_some())).next_multiple_of(WIDE_LINE));
    [Heads { heads, size, tokens: queries, slots: queries }, Heads { heads, size, tokens: keys, slots }]
}

impl Lowering {
    fn split_heads(&mut self, x: Operand, extra: Option<Operand>, heads: Heads) -> Operand {
        let rows = x.rows / heads.tokens * heads.heads * heads.slots;
        let split = self.temporary([rows, heads.size.next_multiple_of(WIDE_LINE)], Bf16);
        self.launch(Op::Gather(Gather::Split { heads, extra: extra.is_some() }), &[x, extra.unwrap_or(x), split]);
        split
    }

    fn join_heads(&mut self, split: Operand, heads: Heads, first: usize, out: Operand) {
        self.launch(Op::Gather(Gather::Join { heads, first }), &[split, split, out]);
    }

    /// `left · rightᵀ` for each head, into a new temporary.
    fn by_head(
        &mut self,
        op: &Attention<Operand>,
        [left, right]: [Factor<Operand>; 2],
        precision: Precision,
    ) -> Operand {
        let batch = op.samples * op.heads;
        let [rows, cols] = [left, right].map(|it| if it.transposed { it.stored.cols } else { it.stored.rows / batch });
        let out = self.temporary([batch * rows, cols], precision);
        self.multiply(Product { left, right, bias: None, out: Target::set(out), batch });
        out
    }

    fn weigh(&mut self, op: &Attention<Operand>) -> Weighed {
        let [by_query, by_key] = heads(op);
        let queries = self.split_heads(op.queries, None, by_query);
        let [keys, values] =
            [0, 1].map(|i| self.split_heads([op.keys, op.values][i], op.extra.map(|it| it[i]), by_key));
        let scores = self.by_head(op, [queries, keys].map(Factor::plain), F32);
        let (weights, count) = (self.temporary(scores.shape(), Bf16), by_key.tokens + usize::from(op.extra.is_some()));
        self.launch(Op::Softmax { keys: count, size: by_key.size }, &[scores, weights]);
        Weighed { queries, keys, values, scores, weights }
    }

    pub(super) fn attention_by_products(&mut self, op: Attention<Operand>, out: Operand) {
        let Weighed { weights, values, .. } = self.weigh(&op);
        let mixed = self.by_head(&op, [Factor::plain(weights), Factor::transposed(values)], Bf16);
        self.join_heads(mixed, heads(&op)[0], 0, out);
    }

    pub(super) fn attention_backward_by_products(
        &mut self,
        op: Attention<Operand>,
        d_out: Operand,
        d_qkv: [Operand; 3],
        d_extra: Option<Operand>,
    ) {
        let ([by_query, by_key], Weighed { queries, keys, values, scores, weights }) = (heads(&op), self.weigh(&op));
        let d_out = self.split_heads(d_out, None, by_query);
        let d_values = self.by_head(&op, [weights, d_out].map(Factor::transposed), Bf16);

        // The weights' gradient takes the scores' place, and the scores' gradient the weights'.
        let (left, right, batch) = (Factor::plain(d_out), Factor::plain(values), op.samples * op.heads);
        self.multiply(Product { left, right, bias: None, out: Target::set(scores), batch });
        self.launch(Op::SoftmaxBackward { size: by_key.size }, &[scores, weights]);
        let d_scores = weights;
        let d_queries = self.by_head(&op, [Factor::plain(d_scores), Factor::transposed(keys)], Bf16);
        let d_keys = self.by_head(&op, [d_scores, queries].map(Factor::transposed), Bf16);

        self.join_heads(d_queries, by_query, 0, d_qkv[0]);
        for (which, split) in [d_keys, d_values].into_iter().enumerate() {
            self.join_heads(split, by_key, 0, d_qkv[1 + which]);
            if let Some(both) = d_extra {
                let width = op.keys.cols;
                self.join_heads(
                    split,
                    Heads { tokens: 1, ..by_key },
                    by_key.tokens,
                    both.columns(which * width, width),
                );
            }
        }
    }
}
