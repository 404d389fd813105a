//! Recording a network. Shapes are checked here, once, so that engines can trust them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Activation, Attention, Grouping, Loss, LossTerms, Norm, Op, Window};

/// A rectangle of one node's matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub node: usize,
    pub row: usize,
    pub rows: usize,
    pub col: usize,
    pub cols: usize,
}

impl Value {
    pub fn split_rows(self, at: usize) -> [Value; 2] {
        assert!(at <= self.rows);
        [Value { rows: at, ..self }, Value { row: self.row + at, rows: self.rows - at, ..self }]
    }

    pub fn split_columns(self, at: usize) -> [Value; 2] {
        assert!(at <= self.cols);
        [Value { cols: at, ..self }, Value { col: self.col + at, cols: self.cols - at, ..self }]
    }

    /// `N` equal runs of columns.
    pub fn chunks<const N: usize>(self) -> [Value; N] {
        assert!(self.cols.is_multiple_of(N));
        let cols = self.cols / N;
        std::array::from_fn(|i| Value { col: self.col + i * cols, cols, ..self })
    }

    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.cols]
    }
}

#[derive(Debug)]
pub struct Node {
    pub op: Op,
    /// The whole of its result.
    pub value: Value,
}

/// One pass of a network at one shape. Each node follows its operands.
#[derive(Debug)]
pub struct Graph {
    id: u64,
    nodes: Vec<Node>,
    output: Value,
    recomputed: Vec<Range<usize>>,
}

impl Graph {
    pub fn record(network: impl FnOnce(&mut Recorder) -> Value) -> Graph {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut recorder = Recorder { nodes: Vec::new(), inputs: 0, recompute: false, recomputed: Vec::new() };
        let output = network(&mut recorder);
        Graph {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            nodes: recorder.nodes,
            output,
            recomputed: recorder.recomputed,
        }
    }

    /// Unique in the process, so that an engine can keep what it has worked out for a graph.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Runs of nodes whose results a backward pass is to make again rather than keep.
    pub fn recomputed(&self) -> &[Range<usize>] {
        &self.recomputed
    }

    pub fn output(&self) -> Value {
        self.output
    }
}

/// Builds a [`Graph`]. [`Op`] says what each method computes.
pub struct Recorder {
    nodes: Vec<Node>,
    inputs: usize,
    /// Whether to trade time for memory in [`Recorder::recomputable`] parts.
    pub recompute: bool,
    recomputed: Vec<Range<usize>>,
}

impl Recorder {
    fn push(&mut self, op: Op, [rows, cols]: [usize; 2]) -> Value {
        assert!(rows > 0 && cols > 0, "{op:?} is empty");
        let value = Value { node: self.nodes.len(), row: 0, rows, col: 0, cols };
        self.nodes.push(Node { op, value });
        value
    }

    pub fn recomputable(&mut self, part: impl FnOnce(&mut Self) -> Value) -> Value {
        let (first, result) = (self.nodes.len(), part(self));
        self.recomputed.extend(self.recompute.then_some(first..self.nodes.len()));
        result
    }

    /// Inputs are passed to an engine in the order in which they are declared.
    pub fn input(&mut self, rows: usize, cols: usize) -> Value {
        self.inputs += 1;
        self.push(Op::Input(self.inputs - 1), [rows, cols])
    }

    /// A parameter with a row for each entry of its first axis.
    pub fn weight(&mut self, name: &str, shape: &[usize]) -> Value {
        self.parameter(name, shape, 1)
    }

    /// A parameter with a column for each entry of its last axis.
    pub fn table(&mut self, name: &str, shape: &[usize]) -> Value {
        self.parameter(name, shape, shape.len() - 1)
    }

    fn parameter(&mut self, name: &str, shape: &[usize], row_axes: usize) -> Value {
        let matrix = [shape[..row_axes].iter().product(), shape[row_axes..].iter().product()];
        self.push(Op::Parameter { name: name.into(), shape: shape.into() }, matrix)
    }

    pub fn linear(&mut self, x: Value, weight: Value, bias: Value) -> Value {
        assert_eq!((x.cols, bias.shape()), (weight.cols, [1, weight.rows]));
        self.push(Op::Linear { x, weight, bias }, [x.rows, weight.rows])
    }

    pub fn activate(&mut self, x: Value, activation: Activation) -> Value {
        self.push(Op::Activate { x, activation }, x.shape())
    }

    pub fn add(&mut self, x: Value, tile: Value) -> Value {
        assert_eq!((x.cols, x.rows % tile.rows), (tile.cols, 0));
        self.push(Op::Add { x, tile }, x.shape())
    }

    pub fn gate(&mut self, x: Value, gate: Value, branch: Value) -> Value {
        assert_eq!((x.shape(), x.cols, x.rows % gate.rows), (branch.shape(), gate.cols, 0));
        self.push(Op::Gate { x, gate, branch }, x.shape())
    }

    pub fn join(&mut self, parts: &[Value]) -> Value {
        assert!(parts.iter().all(|part| part.rows == parts[0].rows));
        self.push(Op::Join(parts.into()), [parts[0].rows, parts.iter().map(|part| part.cols).sum()])
    }

    pub fn norm(&mut self, norm: Norm<Value>) -> Value {
        let Norm { x, pick, shift, scale, tokens, .. } = norm;
        assert_eq!((shift.shape(), x.cols, x.rows % tokens), (scale.shape(), scale.cols, 0));
        assert_eq!(pick.map_or([x.rows / tokens, 1], Value::shape), [scale.rows, 1]);
        self.push(Op::Norm(norm), [scale.rows * tokens, x.cols])
    }

    /// `norm(x) * (1 + scale) + shift`, with a row of style for each sample.
    pub fn styled_norm(&mut self, x: Value, shift: Value, scale: Value) -> Value {
        self.norm(Norm { x, pick: None, shift, scale, base: 1.0, tokens: x.rows / scale.rows })
    }

    pub fn attention(&mut self, attention: Attention<Value>) -> Value {
        let Attention { queries, keys, values, extra, samples, heads } = attention;
        assert_eq!((keys.shape(), keys.cols), (values.shape(), queries.cols));
        assert_eq!([queries.rows % samples, keys.rows % samples, keys.cols % heads], [0; 3]);
        assert!(extra.iter().flatten().all(|row| row.shape() == [1, keys.cols]));
        self.push(Op::Attention(attention), queries.shape())
    }

    pub fn convolution(&mut self, x: Value, weight: Value, bias: Value, window: Window) -> Value {
        let pixels = window.input_side().pow(2);
        assert_eq!((weight.cols, bias.shape(), x.rows % pixels), (9 * x.cols, [1, weight.rows], 0));
        let rows = x.rows / pixels * window.output_side().pow(2);
        self.push(Op::Convolution { x, weight, bias, window }, [rows, weight.rows])
    }

    pub fn group_norm(&mut self, x: Value, scale: Value, shift: Value, grouping: Grouping) -> Value {
        assert_eq!([scale.shape(), shift.shape()], [[1, x.cols]; 2]);
        assert_eq!([x.rows % grouping.images, x.cols % grouping.groups], [0; 2]);
        self.push(Op::GroupNorm { x, scale, shift, grouping }, x.shape())
    }

    pub fn loss(&mut self, loss: Loss<Value>) -> Value {
        let Loss { prediction, target, clean, terms, channels } = loss;
        assert_eq!([prediction.shape(), clean.shape()], [[target.rows, 2 * target.cols], target.shape()]);
        assert_eq!([terms.cols, target.rows % terms.rows, target.cols % channels], [LossTerms::COLUMNS, 0, 0]);
        self.push(Op::Loss(loss), [terms.rows, 3])
    }
}
