//! The forms that an array of numbers takes in a pickle: numpy's, and nested lists.

use half::f16;

use crate::machine::signed;
use crate::{Id, Object, Pickle};

/// Lists that share their rows can describe far more numbers than they take bytes.
const MAX_NUMBERS: usize = 1 << 24;
/// Poses are matrices, whose elements may be wrapped once more.
const MAX_DEPTH: usize = 4;

/// In row-major order.
#[derive(Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

pub fn read(pickle: &Pickle, id: Id) -> Option<Array> {
    Reader { pickle, budget: MAX_NUMBERS }.array(id, MAX_DEPTH)
}

struct Reader<'a> {
    pickle: &'a Pickle<'a>,
    budget: usize,
}

impl Reader<'_> {
    fn array(&mut self, id: Id, depth: usize) -> Option<Array> {
        let depth = depth.checked_sub(1)?;
        self.budget = self.budget.checked_sub(1)?;
        match self.pickle.objects[id] {
            Object::Number(value) => return Some(Array { shape: vec![], values: vec![value] }),
            Object::Items(ref items) => return self.stack(items, depth),
            _ => {}
        }
        match self.pickle.call(id)? {
            ("scalar", &[dtype, data], _) => Some(Array { shape: vec![], values: self.decode(dtype, data)? }),
            ("_frombuffer", &[data, dtype, shape, order], _) => {
                let values = self.decode(dtype, data)?;
                self.shaped(values, shape, self.pickle.text(order)? == "F")
            }
            // Objects are listed in row-major order, whatever the array's own.
            ("_reconstruct", _, &[_, shape, dtype, fortran, data]) => match self.pickle.items(data) {
                Some(objects) => self.stack(objects, depth).and_then(|inner| {
                    let mut outer = self.shaped(vec![0.0; objects.len()], shape, false)?;
                    outer.shape.extend(&inner.shape[1..]);
                    Some(Array { shape: outer.shape, ..inner })
                }),
                None => {
                    let values = self.decode(dtype, data)?;
                    self.shaped(values, shape, matches!(self.pickle.objects[fortran], Object::Number(1.0)))
                }
            },
            _ => None,
        }
    }

    fn stack(&mut self, items: &[Id], depth: usize) -> Option<Array> {
        let (mut inner, mut values) = (None, Vec::new());
        for &item in items {
            let item = self.array(item, depth)?;
            (*inner.get_or_insert_with(|| item.shape.clone()) == item.shape).then(|| values.extend(item.values))?;
        }
        Some(Array { shape: [vec![items.len()], inner.unwrap_or_default()].concat(), values })
    }

    fn shaped(&mut self, values: Vec<f64>, shape: Id, column_major: bool) -> Option<Array> {
        let shape: Vec<usize> = self.array(shape, 2)?.values.into_iter().map(|len| len as usize).collect();
        let len = shape.iter().try_fold(1usize, |total, &len| total.checked_mul(len))?;
        let values = match shape[..] {
            _ if len != values.len() || shape.len() > 2 => return None,
            [rows, cols] if column_major => (0..len).map(|at| values[at % cols * rows + at / cols]).collect(),
            _ => values,
        };
        Some(Array { shape, values })
    }

    fn decode(&mut self, dtype: Id, data: Id) -> Option<Vec<f64>> {
        let ("dtype", &[code, ..], &[_, order, ..]) = self.pickle.call(dtype)? else { return None };
        let mut bytes = match (&self.pickle.objects[data], self.pickle.call(data)) {
            (Object::Bytes(bytes), _) => bytes.to_vec(),
            // Protocol 2 has no bytes, and spells them as Latin-1 text.
            (_, Some(("encode", &[text, _], _))) => self.pickle.text(text)?.chars().map(|char| char as u8).collect(),
            (_, Some(("bytes", [], _))) => Vec::new(),
            _ => return None,
        };
        let (width, number): (usize, fn(&[u8]) -> f64) = match self.pickle.text(code)? {
            "f8" => (8, bytemuck::pod_read_unaligned),
            "f4" => (4, |bytes| bytemuck::pod_read_unaligned::<f32>(bytes).into()),
            "f2" => (2, |bytes| bytemuck::pod_read_unaligned::<f16>(bytes).into()),
            "i8" => (8, signed),
            "i4" => (4, signed),
            _ => return None,
        };
        self.budget = self.budget.checked_sub(bytes.len() / width)?;
        if self.pickle.text(order)? == ">" {
            bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
        Some(bytes.chunks_exact(width).map(number).collect())
    }
}
