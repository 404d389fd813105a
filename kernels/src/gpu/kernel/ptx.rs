//! The instructions of NVIDIA's GPUs that CubeCL has no words for, or none that need no headers.
//!
//! CubeCL has no inline assembly either. An instruction travels through it as a print statement, which [`assemble`]
//! rewrites. In its text, `<r $1 + 4>` is an operand: a constraint, and an expression of the statement's arguments.

#![allow(unused_variables, reason = "`intrinsic!` uses them only in the expanded function")]

use cubecl::intrinsic;
use cubecl::prelude::*;

use super::Chip;
use super::matrix::Matrix;

/// Turns the print statements of CUDA source into the assembly that they stand for.
pub fn assemble(source: &str) -> String {
    let line = |line: &str| {
        let Some(call) = line.trim().strip_prefix("printf(\"") else { return format!("{line}\n") };
        let (text, arguments) = call.strip_suffix(");").and_then(|it| it.split_once('"')).expect("a whole statement");
        let arguments = arguments.split(',').skip(1).enumerate();
        let text = arguments.fold(text.to_owned(), |text, (at, name)| text.replace(&format!("${at}"), name));
        let (mut pieces, mut outputs, mut inputs) = (text.split(['<', '>']), Vec::new(), Vec::new());
        let mut template = String::from_iter(pieces.next());
        while let Some((constraint, value)) = pieces.next().and_then(|operand| operand.split_once(' ')) {
            template += &format!("%{}{}", outputs.len() + inputs.len(), pieces.next().unwrap_or_default());
            let list = if constraint.starts_with(['=', '+']) { &mut outputs } else { &mut inputs };
            list.push(format!("\"{constraint}\"({value})"));
        }
        let operands = format!("\"{template}\" : {} : {}", outputs.join(", "), inputs.join(", "));
        match text.starts_with("cvt") || text.starts_with("ex2") {
            true => format!("asm({operands});\n"),
            false => format!("asm volatile({operands} : \"memory\");\n"),
        }
    };
    source.lines().map(line).collect()
}

macro_rules! emit {
    ($scope:expr, $text:expr $(, $argument:expr)*) => {
        printf_expand($scope, $text, vec![$(*$argument.expand),*])
    };
}

/// The address in shared memory of vector `$1` of `$0`.
const SHARED: &str = "(uint32)__cvta_generic_to_shared($0) + 16 * $1";

fn registers(constraint: &str, array: &str, indices: std::ops::Range<usize>) -> String {
    Vec::from_iter(indices.map(|index| format!("<{constraint} {array}[{index}]>"))).join(", ")
}

/// Two bf16 in a word.
#[cube]
pub fn pack(low: f32, high: f32) -> u32 {
    intrinsic!(|scope| {
        let word = NativeExpand::from(scope.create_local_mut(u32::as_type(scope)));
        emit!(scope, "cvt.rn.bf16x2.f32 <=r $0>, <f $1>, <f $2>;", word, high, low);
        word
    })
}

#[cube]
pub fn exp2(x: f32) -> f32 {
    intrinsic!(|scope| {
        let power = NativeExpand::from(scope.create_local_mut(f32::as_type(scope)));
        emit!(scope, "ex2.approx.ftz.f32 <=f $0>, <f $1>;", power, x);
        power
    })
}

/// One element of a float32 matrix, which CubeCL would reach only with its whole vector.
#[cube]
pub fn load_float(from: &Matrix, index: usize) -> f32 {
    intrinsic!(|scope| {
        let value = NativeExpand::from(scope.create_local_mut(f32::as_type(scope)));
        emit!(scope, "ld.global.f32 <=f $0>, [<l (float*)$1 + $2>];", value, from.words, index);
        value
    })
}

#[cube]
pub fn store_float(to: &mut Matrix, index: usize, value: f32) {
    intrinsic!(|scope| emit!(scope, "st.global.f32 [<l (float*)$0 + $1>], <f $2>;", to.words, index, value))
}

/// Starts to copy 16 bytes. Both places count such vectors.
#[cube]
pub fn start_copy(shared: &SharedMemory<u32>, to: usize, matrix: &Matrix, from: usize) {
    intrinsic!(|scope| {
        let text = format!("cp.async.cg.shared.global [<r {SHARED}>], [<l $2 + $3>], 16;");
        emit!(scope, text, shared, to, matrix.words, from)
    })
}

/// Waits for this thread's copies.
#[cube]
pub fn await_copies(#[comptime] chip: Chip) {
    intrinsic!(|scope| {
        emit!(scope, "cp.async.wait_all;");
        if chip.is_hopper() {
            emit!(scope, "fence.proxy.async.shared::cta;");
        }
    })
}

/// A factor of a product, as blocks of 8×8 that each fill eight vectors of shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// How many there are along the sum, and how many vectors apart.
    pub depth: (usize, usize),
    /// The same along a row of the result.
    pub columns: (usize, usize),
    /// Whether a vector runs along a row of the result. If so the product is added to `sums`; if not it replaces them.
    pub mixes: bool,
}

/// Starts a product of each warp's 16 rows, which four warps must do together.
///
/// Lane `4g + t` holds columns `8j + 2t` and the next, of rows `g + 8h`: in word `2j + h` of `left`, which is padded
/// with zeros to a multiple of 16 columns, and in the two floats of `sums` that would be packed into that word.
#[cube]
pub fn start_product(
    sums: &mut Array<f32>,
    left: &Array<u32>,
    shared: &SharedMemory<u32>,
    start: usize,
    #[comptime] right: Blocks,
    #[comptime] chip: Chip,
) {
    intrinsic!(|scope| {
        let pair = Array::<u32>::__expand_new(scope, 2);
        for text in if chip.is_hopper() { by_warpgroup(right, None) } else { by_warp(right) } {
            emit!(scope, text, shared, start, sums, left, pair);
        }
    })
}

/// The same on Hopper, with the four warps' rows in shared memory at `left`, and their lines `pitch` vectors apart.
#[cube]
pub fn start_shared_product(
    sums: &mut Array<f32>,
    left: usize,
    #[comptime] pitch: usize,
    shared: &SharedMemory<u32>,
    start: usize,
    #[comptime] right: Blocks,
) {
    intrinsic!(|scope| {
        for text in by_warpgroup(right, Some(pitch)) {
            emit!(scope, text, shared, start, sums, left);
        }
    })
}

/// For each 16 terms: the number of their first block, and the way to their second. Where there is no second, the
/// first is read again and meets zeros.
fn steps((count, apart): (usize, usize)) -> impl Iterator<Item = (usize, usize)> {
    (0..count).step_by(2).map(move |at| (at, if at + 1 < count { apart } else { 0 }))
}

/// Of the left factor, for the 16 terms from block `at` on.
fn left_words(at: usize) -> String {
    registers("r", "$3", 2 * at..2 * at + 4)
}

fn by_warp(Blocks { depth, columns: (count, apart), mixes }: Blocks) -> Vec<String> {
    let (mut lines, turn) = (Vec::new(), if mixes { ".trans" } else { "" });
    for (at, second) in steps(depth) {
        for column in 0..count {
            let row = format!("{} + threadIdx.x % 8 + threadIdx.x / 8 % 2 * {second}", at * depth.1 + column * apart);
            let [loaded, right] = ["=r", "r"].map(|constraint| registers(constraint, "$4", 0..2));
            lines.push(format!(
                "ldmatrix.sync.aligned.m8n8.x2{turn}.shared.b16 {{{loaded}}}, [<r {SHARED} + 16 * ({row})>];"
            ));
            let [after, before] = ["=f", "f"].map(|constraint| registers(constraint, "$2", 4 * column..4 * column + 4));
            let before = if mixes || at > 0 { before } else { ["<f 0.0f>"; 4].join(", ") };
            let operands = format!("{{{after}}}, {{{}}}, {{{right}}}, {{{before}}}", left_words(at));
            lines.push(format!("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {operands};"));
        }
    }
    lines
}

/// Where blocks lie, in vectors: from `start + first` on, with steps `along` the sum and `across` it.
fn descriptor(start: &str, first: usize, along: usize, across: usize) -> String {
    let shared = "(uint32)__cvta_generic_to_shared($0) / 16";
    format!("<l {}ull + ({shared} + {start} + {}u)>", across << 32, along << 16 | first)
}

fn by_warpgroup(Blocks { depth, columns: (count, apart), mixes }: Blocks, left_pitch: Option<usize>) -> Vec<String> {
    // Registers named in a comment are settled before the instruction.
    let settled = [
        registers("+f", "$2", 0..if mixes { 4 * count } else { 0 }),
        registers("r", "$3", 0..if left_pitch.is_some() { 0 } else { 2 * depth.0.next_multiple_of(2) }),
    ];
    let mut lines = vec![format!("wgmma.fence.sync.aligned; /* {} */", settled.join(" "))];
    for (at, second) in steps(depth) {
        let add = mixes || at > 0;
        let sums = registers(if add { "+f" } else { "=f" }, "$2", 0..4 * count);
        // Only a factor in shared memory is asked whether it is transposed.
        let (left, left_turn) = match left_pitch {
            Some(pitch) => (descriptor("$3", at * pitch, pitch, 8), "0, "),
            None => (format!("{{{}}}", left_words(at)), ""),
        };
        let (right, [add, turn]) = (descriptor("$1", at * depth.1, second, apart), [add, mixes].map(u8::from));
        let operands = format!("{{{sums}}}, {left}, {right}, {add}, 1, 1, {left_turn}{turn}");
        lines.push(format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16 {operands};", 8 * count));
    }
    lines.push("wgmma.commit_group.sync.aligned;".into());
    lines
}

/// Waits for the product that makes the `count` floats of `sums`, after which `pending` more were started.
#[cube]
pub fn await_product(
    sums: &mut Array<f32>,
    #[comptime] count: usize,
    #[comptime] pending: usize,
    #[comptime] chip: Chip,
) {
    intrinsic!(|scope| {
        if chip.is_hopper() {
            let settled = registers("+f", "$0", 0..count);
            emit!(scope, format!("wgmma.wait_group.sync.aligned {pending}; /* {settled} */"), sums);
        }
    })
}
