//! What the GPU engine would hand to NVRTC and cuBLASLt, for the presets at full size.

use std::collections::{HashMap, HashSet};

use nwm_datasets::draws::{Purpose, stream};
use nwm_kernels::gpu::cuda::{Toolkit, launch_arguments};
use nwm_kernels::gpu::{Action, Gemm, Launch, Operand, Product, Program};
use nwm_kernels::ranks::Shards;
use nwm_kernels::{Factor, Graph, Layout, Pass, Precision, checks};
use nwm_models::cdit::{Architecture, BatchShape, Cdit, PRESETS};
use nwm_models::denoiser::training_graph;
use rand::RngExt;
use rayon::prelude::*;

use crate::support::cuda_wheels;

/// Training with and without accumulation, the optimizer, and sampling.
fn programs(architecture: Architecture) -> Vec<Program> {
    let (model, shape) =
        (Cdit { architecture, context: 4, side: 28, channels: 4 }, BatchShape { observations: 16, samples: 64 });
    let (training, layout) = (training_graph(&model, shape, false), model.layout());
    let sampling = Graph::record(|g| model.forward(g, BatchShape { observations: 8, samples: 16 }));
    let mut programs = Vec::from(
        [false, true]
            .map(|accumulate| Program::new(&training, &layout, Pass::Training { accumulate }, None, true).unwrap()),
    );
    programs.extend([
        Program::update(Shards::new(&layout, 5, 8), 0),
        Program::new(&sampling, &layout, Pass::Forward, None, true).unwrap(),
    ]);
    programs
}

fn products(programs: &[Program]) -> impl Iterator<Item = Product> {
    programs.iter().flat_map(|program| &program.calls).filter_map(|call| match call.action {
        Action::Multiply(product) => Some(product),
        _ => None,
    })
}

/// Memory too large to hold: a small whole number for each element's address.
fn stored(operand: Operand, index: usize) -> i64 {
    ((operand.start / 2 + index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).cast_signed() >> 54
}

/// Element `(row, col)` of run `n` of `left · rightᵀ`, from the row-major matrices.
fn intended(product: &Product, [n, row, col]: [usize; 3]) -> i64 {
    let line = |Factor { stored: matrix, transposed }: Factor<Operand>, at: usize| {
        let (rows, first) = (matrix.rows / product.batch, n * (matrix.rows / product.batch));
        let place =
            move |k| if transposed { (first + k) * matrix.stride + at } else { (first + at) * matrix.stride + k };
        Vec::from_iter((0..if transposed { rows } else { matrix.cols }).map(|k| stored(matrix, place(k))))
    };
    let (left, right) = (line(product.left, row), line(product.right, col));
    assert_eq!(left.len(), right.len());
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

/// Element `(i, j)` of `op(A) · op(B)`, from the column-major arguments alone.
fn computed(gemm: &Gemm, [a, b, _]: [Operand; 3], [n, i, j]: [usize; 3]) -> i64 {
    let term = |k| {
        let in_a = if gemm.transpose_a { k + i * gemm.a.leading } else { i + k * gemm.a.leading };
        let in_b = if gemm.transpose_b { j + k * gemm.b.leading } else { k + j * gemm.b.leading };
        stored(a, n * gemm.a.batch_stride + in_a) * stored(b, n * gemm.b.batch_stride + in_b)
    };
    (0..gemm.depth()).map(term).sum()
}

fn assert_rules(product: &Product, gemm: &Gemm) {
    let Gemm { a, b, d, .. } = gemm;
    let shape = |rows, cols, transpose| if transpose { [cols, rows] } else { [rows, cols] };
    assert_eq!(shape(a.rows, a.cols, gemm.transpose_a), [d.rows, gemm.depth()]);
    assert_eq!(shape(b.rows, b.cols, gemm.transpose_b), [gemm.depth(), d.cols]);
    assert_eq!([a.precision, b.precision], [Precision::Bf16; 2]);
    assert!(gemm.batch <= 65_535);
    // Tensor cores want 16 bytes. Only the action's small embedders, whose width is a third, may do without.
    let large = [d.rows, d.cols, gemm.depth()].iter().all(|&size| size != 341 && size != 342);
    for (layout, matrix) in [a, b, d].into_iter().zip(product.matrices()) {
        let bytes = [layout.leading, layout.batch_stride].map(|elements| elements * layout.precision.bytes());
        assert!(layout.leading >= layout.rows && layout.leading * layout.cols <= i32::MAX as usize);
        assert!(bytes.iter().chain([&matrix.start]).all(|bytes| bytes % layout.alignment == 0));
        assert!(layout.alignment.is_power_of_two() && layout.alignment <= 256);
        assert!(layout.alignment >= if large { 16 } else { layout.precision.bytes() }, "{gemm:?}");
    }
    if let Some(bias) = product.bias {
        assert_eq!([bias.precision, d.precision], [Precision::Bf16; 2]);
        assert_eq!([bias.cols, bias.start % 16, gemm.batch], [d.rows, 0, 1]);
    }
    let span = |it: Operand| it.start..it.start + ((it.rows - 1) * it.stride + it.cols) * it.precision.bytes();
    let (out, written) = (product.out.to, span(product.out.to));
    for factor in [product.left.stored, product.right.stored] {
        assert!(factor.space != out.space || span(factor).end <= written.start || written.end <= span(factor).start);
    }
}

#[test]
fn cublas_is_asked_for_the_products_that_were_meant() {
    let mut rng = stream(0, Purpose::Noise, 0);
    for (name, architecture) in PRESETS {
        let mut distinct = HashMap::new();
        for product in products(&programs(architecture)) {
            assert_rules(&product, &product.gemm());
            distinct.insert(product.gemm(), product);
        }
        assert!(distinct.len() > 50, "{name}");
        for (gemm, product) in distinct {
            let (out, sizes) = (product.out.to, [gemm.batch, gemm.d.rows, gemm.d.cols]);
            let anywhere = std::iter::repeat_with(|| sizes.map(|size| rng.random_range(0..size))).take(16);
            for [n, i, j] in anywhere.chain([[0; 3], sizes.map(|size| size - 1)]) {
                let at = n * gemm.d.batch_stride + i + j * gemm.d.leading;
                let (rows, row, col) = (out.rows / product.batch, at / out.stride, at % out.stride);
                assert!(row < out.rows && col < out.cols && sizes.iter().product::<usize>() == out.rows * out.cols);
                assert_eq!(
                    computed(&gemm, product.matrices(), [n, i, j]),
                    intended(&product, [row / rows, row % rows, col]),
                    "{gemm:?}"
                );
            }
        }
    }
}

#[test]
#[cfg_attr(not(test_cuda), ignore = "needs NWM_TEST_CUDA")]
fn the_kernels_compile_with_nvrtc_from_wheels_and_take_what_launches_pass() {
    // L has the unaligned widths, and the forward-only checks have the VAE's kernels.
    let mut programs = Vec::from_iter(PRESETS[2..].iter().flat_map(|&(_, architecture)| programs(architecture)));
    // Heads of 12 are too small for fused attention.
    programs.extend(self::programs(Architecture { depth: 1, width: 24, heads: 2, patch: 2 }));
    for check in checks::all().iter().filter(|check| !check.trains || check.name == "Gelu") {
        let (graph, _) = check.record(false);
        programs.push(Program::new(&graph, &Layout::of(&graph), Pass::Forward, None, true).unwrap());
    }
    let launches = programs.iter().flat_map(|program| &program.calls).filter_map(|call| match &call.action {
        Action::Launch(Launch { kernel, addresses }) => {
            Some((kernel, launch_arguments(addresses.iter().map(|_| 256)).len()))
        }
        _ => None,
    });
    let launches: HashSet<_> = launches.collect();
    assert_eq!(HashSet::<_>::from_iter(launches.iter().map(|(kernel, _)| kernel.entry_point())).len(), 13);
    let is_attention = |kernel| format!("{kernel:?}").contains("Attention");
    for major in [12, 13] {
        let toolkit = Toolkit::in_wheels(&cuda_wheels(major), major).unwrap();
        for capability in [80, 90] {
            launches.par_iter().for_each(|&(kernel, arguments)| {
                let compiled = toolkit.compile(kernel, capability).unwrap();
                let (_, entry) = compiled.ptx.split_once(&format!(".entry {}(", kernel.entry_point())).unwrap();
                let (parameters, body) = entry.split_once(')').unwrap();
                assert!(parameters.split(',').all(|parameter| parameter.trim().starts_with(".param .u64")));
                assert_eq!(parameters.split(',').count(), arguments, "{kernel:?}");
                assert!(!body.contains(&format!("_param_{}]", arguments - 1)), "{kernel:?} reads the null argument");
                assert!(
                    !body.contains(".local") && !body.contains(".f64"),
                    "{kernel:?} indexes registers, or uses doubles"
                );
                assert!(!compiled.report.contains("(C75"), "{kernel:?} holds up tensor cores: {}", compiled.report);
                assert!(
                    !is_attention(kernel) || compiled.report.contains(" 0 bytes spill stores"),
                    "{kernel:?} spills"
                );
                assert!(compiled.cubin.starts_with(b"\x7fELF"));
            });
        }
    }
}
