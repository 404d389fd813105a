//! The Fréchet distance between the Gaussians that fit two sets of features.

use nalgebra::{DMatrix, DVector};

/// None for a set of fewer than two.
pub fn frechet_distance(a: &[&[f32]], b: &[&[f32]]) -> Option<f64> {
    let ((mean_a, a), (mean_b, b)) = (fit(a)?, fit(b)?);
    // The trace of √(AᵀA · BᵀB) is the sum of the singular values of ABᵀ, which is as small as the sets are, and
    // has none of the rounding noise that the square roots of a singular covariance's eigenvalues add up.
    let shared = (&a * b.transpose()).singular_values().sum();
    Some(((mean_a - mean_b).norm_squared() + a.norm_squared() + b.norm_squared() - 2.0 * shared).max(0.0))
}

/// The mean, and a matrix R whose RᵀR is the covariance.
fn fit(set: &[&[f32]]) -> Option<(DVector<f64>, DMatrix<f64>)> {
    let mut rows = DMatrix::from_fn(set.len(), set.get(1)?.len(), |row, column| f64::from(set[row][column]));
    let mean = rows.row_mean_tr();
    rows.column_iter_mut().zip(&mean).for_each(|(mut column, mean)| column.add_scalar_mut(-mean));
    rows /= (set.len() as f64 - 1.0).sqrt();
    Some((mean, if rows.nrows() > rows.ncols() { rows.qr().unpack_r() } else { rows }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_that_is_doubled_and_moved_is_as_far_as_its_spread_and_its_move() {
        let a: [&[f32]; 4] = [&[1.0, 0.0], &[-1.0, 0.0], &[0.0, 2.0], &[0.0, -2.0]];
        let b: [&[f32]; 4] = [&[5.0, 4.0], &[1.0, 4.0], &[3.0, 8.0], &[3.0, 0.0]];
        assert!((frechet_distance(&a, &b).unwrap() - (25.0 + 10.0 / 3.0)).abs() < 1e-9);
        assert!((frechet_distance(&a[..2], &b[..2]).unwrap() - 27.0).abs() < 1e-9);
        assert_eq!(frechet_distance(&a[..1], &b), None);
    }
}
