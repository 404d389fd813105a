//! Float32 products on a device that rounds their factors.

use burn_tensor::Tensor;
use burn_tensor::backend::Backend;

/// What Burn's product does on a device.
#[derive(Clone, Copy)]
pub enum Products {
    Exact,
    /// It keeps 11 bits of each factor, and cannot be told not to.
    Tf32,
}

impl Products {
    /// The result is float32's. Under TF32 its gradients keep TF32's accuracy.
    pub fn multiply<B: Backend, const D: usize>(self, a: Tensor<B, D>, b: Tensor<B, D>) -> Tensor<B, D> {
        match self {
            Products::Exact => a.matmul(b),
            Products::Tf32 => in_three_parts(a, b, Tensor::matmul),
        }
    }
}

/// Splits each factor into its first 11 bits and the rest. Only the product of the two rests is left out.
fn in_three_parts<B: Backend, const D: usize>(
    a: Tensor<B, D>,
    b: Tensor<B, D>,
    multiply: impl Fn(Tensor<B, D>, Tensor<B, D>) -> Tensor<B, D>,
) -> Tensor<B, D> {
    let (a_high, b_high) = (high_bits(a.clone()), high_bits(b.clone()));
    let corrections = multiply(a - a_high.clone(), b_high.clone()) + multiply(a_high.clone(), b - b_high.clone());
    multiply(a_high, b_high) + corrections
}

/// Veltkamp's splitting. The result carries no gradient, so all of it flows through the rest.
fn high_bits<B: Backend, const D: usize>(x: Tensor<B, D>) -> Tensor<B, D> {
    let x = x.detach().set_require_grad(false);
    let scaled = x.clone() * 8193.0;
    scaled.clone() - (scaled - x)
}

#[cfg(test)]
mod tests {
    use burn_autodiff::Autodiff;
    use burn_flex::Flex;
    use burn_tensor::TensorData;

    use super::*;

    type Matrix = Tensor<Autodiff<Flex>, 2>;

    fn matrix(values: impl Iterator<Item = f32>) -> Matrix {
        Tensor::from_data(TensorData::new(values.collect(), [16, 16]), &Default::default())
    }

    fn error(found: Tensor<Flex, 2>, expected: Tensor<Flex, 2>) -> f32 {
        (found - expected.clone()).abs().sum().into_scalar() / expected.abs().sum().into_scalar()
    }

    #[test]
    fn three_rounded_products_make_a_float32_one_with_its_gradients() {
        let [a, b] = [0.7f32, 1.9].map(|rate| matrix((0..256).map(|i| (rate * (i * i) as f32).sin())).require_grad());
        let cut =
            |x: Matrix| matrix(x.into_data().iter::<f32>().map(|value| f32::from_bits(value.to_bits() & !0x1fff)));
        let (rounded, exact) = (|a, b| cut(a).matmul(cut(b)), a.clone().matmul(b.clone()));
        assert!(error(rounded(a.clone(), b.clone()).inner(), exact.clone().inner()) > 1e-4);
        assert!(error(in_three_parts(a.clone(), b.clone(), rounded).inner(), exact.clone().inner()) < 2e-6);

        let expected = exact.sum().backward();
        let found = Products::Tf32.multiply(a.clone(), b.clone()).sum().backward();
        assert!([a, b].iter().all(|x| error(x.grad(&found).unwrap(), x.grad(&expected).unwrap()) < 1e-3));
    }
}
