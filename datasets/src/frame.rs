//! From an image file to the square picture that a model sees.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use fast_image_resize::FilterType;
use fast_image_resize::{ResizeAlg, ResizeOptions, Resizer};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage, imageops};

const MAX_SIDE: u32 = 16_384;

/// The image as it is meant to be seen: upright, in 8-bit RGB.
pub fn read(path: &Path) -> Result<RgbImage> {
    decode(path).with_context(|| format!("cannot read the image {}", path.display()))
}

fn decode(path: &Path) -> Result<RgbImage> {
    let bytes = fs::read(path)?;
    let format = image::guess_format(&bytes).context("it is neither a JPEG nor a PNG")?;
    ensure!(format != ImageFormat::Jpeg || is_whole_jpeg(&bytes), "the file is cut short");
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    let ((width, height), orientation) = (decoder.dimensions(), decoder.orientation()?);
    ensure!(width.max(height) <= MAX_SIDE, "it is {width} × {height}, and the limit is {MAX_SIDE} pixels a side");
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// Whether the first scan is followed by an end marker. The decoder would fill a truncated picture with grey.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    loop {
        rest = match rest {
            [0xff, 0xda, scan @ ..] => return scan.windows(2).rev().any(|marker| marker == [0xff, 0xd9]),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, after @ ..] => after,
            [] => return false,
        };
    }
}

pub fn resize(image: &RgbImage, size: usize, filter: FilterType) -> RgbImage {
    let mut resized = RgbImage::new(size as u32, size as u32);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    Resizer::new().resize(image, &mut resized, &options).expect("both images are RGB");
    resized
}

/// Reads a frame, and makes it [`square`].
pub fn prepare(path: &Path, size: usize) -> Result<RgbImage> {
    Ok(square(&read(path)?, size))
}

/// The largest centred 4:3 window, squeezed to `size` × `size`.
pub fn square(image: &RgbImage, size: usize) -> RgbImage {
    let (width, height) = image.dimensions();
    let (kept_width, kept_height) = (width.min(height * 4 / 3), height.min(width * 3 / 4).max(1));
    let margin = |spare: u32| (f64::from(spare) / 2.0).round_ties_even() as u32;
    let window =
        imageops::crop_imm(image, margin(width - kept_width), margin(height - kept_height), kept_width, kept_height);
    resize(&window.to_image(), size, FilterType::Bilinear)
}

/// A picture between 1:1 and 4:3 with black bars at its sides, as the paper's code has it. Others stay as they are.
pub fn pillarbox(image: RgbImage) -> RgbImage {
    let (width, height) = image.dimensions();
    if width <= height || width >= height * 4 / 3 {
        return image;
    }
    let mut padded = RgbImage::new(height * 4 / 3, height);
    imageops::replace(&mut padded, &image, i64::from((height * 4 / 3 - width) / 2), 0);
    padded
}

pub fn write_png(path: &Path, image: &RgbImage) -> Result<()> {
    let mut png = Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png)?;
    crate::atomic::write_file(path, png.get_ref())
}

/// In [−1, 1].
pub fn to_floats(images: &[RgbImage]) -> Vec<f32> {
    images.iter().flat_map(|image| image.iter().map(|&byte| f32::from(byte) / 127.5 - 1.0)).collect()
}

pub fn from_floats(values: &[f32], size: usize) -> Vec<RgbImage> {
    quantized(values, size, f32::round)
}

/// `round` makes a whole number of a value in [0, 255].
pub fn quantized(values: &[f32], size: usize, round: fn(f32) -> f32) -> Vec<RgbImage> {
    let image = |values: &[f32]| {
        let bytes = values.iter().map(|value| round((value + 1.0) * 127.5) as u8).collect();
        RgbImage::from_raw(size as u32, size as u32, bytes).expect("the chunk is one image")
    };
    values.chunks_exact(3 * size * size).map(image).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pictures_between_square_and_four_thirds_get_bars() {
        let white = |width| RgbImage::from_pixel(width, 30, image::Rgb([255; 3]));
        assert!([20, 30, 40, 50].into_iter().all(|width| pillarbox(white(width)) == white(width)));
        let padded = pillarbox(white(35));
        assert_eq!(Vec::from_iter((0..padded.width()).filter(|&x| padded[(x, 0)][0] == 0)), [0, 1, 37, 38, 39]);
    }
}
