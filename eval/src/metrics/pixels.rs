//! The metrics that need no network, between pictures of one size.

use anyhow::{Result, ensure};
use image::RgbImage;

/// What equal pictures score, since a mean or a JSON file cannot hold infinity.
const MAX_PSNR: f64 = 100.0;
pub const SSIM_WINDOW: usize = 7;

pub fn psnr(a: &RgbImage, b: &RgbImage) -> f64 {
    let squares: u64 = a.iter().zip(b.iter()).map(|(&a, &b)| u64::from(a.abs_diff(b)).pow(2)).sum();
    (10.0 * (255.0 * 255.0 * a.len() as f64 / squares as f64).log10()).min(MAX_PSNR)
}

/// With scikit-image's defaults: the mean over every channel of every whole, uniform window.
pub fn ssim(a: &RgbImage, b: &RgbImage) -> Result<f64> {
    let (row, height) = (3 * a.width() as usize, a.height() as usize);
    ensure!(height.min(row / 3) >= SSIM_WINDOW, "ssim needs pictures of {SSIM_WINDOW} pixels a side or more");
    let moments = |at: usize| {
        let [a, b] = [a, b].map(|image| u32::from(image.as_raw()[at]));
        [a, b, a * a + b * b, a * b]
    };
    let add = |sum: [u32; 4], term: [u32; 4]| std::array::from_fn(|i| sum[i] + term[i]);
    let (across, down, mut total) = (row - 3 * (SSIM_WINDOW - 1), height - (SSIM_WINDOW - 1), 0.0);
    for top in 0..down {
        let column = |x: usize| (top..top + SSIM_WINDOW).map(|y| moments(y * row + x)).fold([0; 4], add);
        let columns = Vec::from_iter((0..row).map(column));
        let window = |x: usize| columns[x..].iter().step_by(3).take(SSIM_WINDOW).copied().fold([0; 4], add);
        total += (0..across).map(|x| similarity(window(x))).sum::<f64>();
    }
    Ok(total / (across * down) as f64)
}

fn similarity(sums: [u32; 4]) -> f64 {
    let count = (SSIM_WINDOW * SSIM_WINDOW) as f64;
    let [a, b, squares, product] = sums.map(|sum| f64::from(sum) / count);
    let [variances, covariance] = [squares - a * a - b * b, product - a * b].map(|it| it * count / (count - 1.0));
    let [dark, flat] = [0.01f64, 0.03].map(|share| (255.0 * share).powi(2));
    (2.0 * a * b + dark) * (2.0 * covariance + flat) / ((a * a + b * b + dark) * (variances + flat))
}
