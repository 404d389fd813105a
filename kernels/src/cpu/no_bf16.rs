//! Stands in for `bf16.rs` on processors other than x86-64, where the engine runs in float32.

use super::product::{Strip, Term};

pub fn available() -> bool {
    false
}

pub fn round(_: &[f32], _: &mut [half::bf16]) {
    unreachable!("bf16 is not available");
}

pub fn add_up(_: &[Term], _: &mut dyn FnMut(Strip)) {
    unreachable!("bf16 is not available");
}
