//! Sheets of pictures for people to look at.

use std::io::Cursor;

use anyhow::Result;
use image::imageops::{self, FilterType};
use image::{ImageFormat, Rgb, RgbImage};

/// Smaller pictures are enlarged, by whole pixels, to at least this side.
const LEGIBLE_SIDE: u32 = 128;
const GUTTER: u32 = 4;

/// A PNG of rows of equal square pictures.
pub fn sheet<const N: usize>(rows: &[[RgbImage; N]]) -> Result<Vec<u8>> {
    let side = LEGIBLE_SIDE.next_multiple_of(rows[0][0].width());
    let extent = |cells: usize| cells as u32 * (side + GUTTER);
    let mut sheet = RgbImage::from_pixel(extent(N) - GUTTER, extent(rows.len()) - GUTTER, Rgb([255; 3]));
    for (row, images) in rows.iter().enumerate() {
        for (column, image) in images.iter().enumerate() {
            let enlarged = imageops::resize(image, side, side, FilterType::Nearest);
            imageops::replace(&mut sheet, &enlarged, extent(column).into(), extent(row).into());
        }
    }
    let mut png = Cursor::new(Vec::new());
    sheet.write_to(&mut png, ImageFormat::Png)?;
    Ok(png.into_inner())
}
