//! Sheets and animations for people to look at.

use std::time::Duration;

use anyhow::Result;
use image::buffer::ConvertBuffer;
use image::codecs::gif::{GifEncoder, Repeat};
use image::imageops::{self, FilterType};
use image::{Delay, Frame, Rgb, RgbImage};

/// Smaller pictures are enlarged, by whole pixels, to at least this side.
const LEGIBLE_SIDE: u32 = 128;
const GUTTER: u32 = 4;

fn legible(image: &RgbImage) -> RgbImage {
    let side = LEGIBLE_SIDE.next_multiple_of(image.width());
    imageops::resize(image, side, side, FilterType::Nearest)
}

/// Rows of square pictures, of which those in one row are equal.
pub fn sheet(rows: &[Vec<RgbImage>]) -> RgbImage {
    let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(legible))));
    let pitch = |row: &Vec<RgbImage>| row[0].width() + GUTTER;
    let width = rows.iter().map(|row| row.len() as u32 * pitch(row)).max().expect("there is a row");
    let height: u32 = rows.iter().map(pitch).sum();
    let (mut sheet, mut top) = (RgbImage::from_pixel(width - GUTTER, height - GUTTER, Rgb([255; 3])), 0);
    for row in &rows {
        row.iter().zip(0..).for_each(|(image, at)| imageops::replace(&mut sheet, image, (at * pitch(row)).into(), top));
        top += i64::from(pitch(row));
    }
    sheet
}

/// A looping GIF of sheets, each shown for its seconds but for no less than a tenth.
pub fn animation(frames: impl IntoIterator<Item = (RgbImage, f64)>) -> Result<Vec<u8>> {
    let mut gif = Vec::new();
    let mut encoder = GifEncoder::new_with_speed(&mut gif, 10);
    encoder.set_repeat(Repeat::Infinite)?;
    for (image, seconds) in frames {
        let delay = Delay::from_saturating_duration(Duration::from_secs_f64(seconds.abs().clamp(0.1, 60.0)));
        encoder.encode_frame(Frame::from_parts(image.convert(), 0, 0, delay))?;
    }
    drop(encoder);
    Ok(gif)
}
