//! From an image file to the square picture that a model sees.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use fast_image_resize::FilterType;
use fast_image_resize::{ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage, imageops};

const MAX_SIDE: u32 = 16_384;
const MAX_PIXELS: u32 = 1 << 26;
const MAX_FILE_BYTES: u64 = 256 << 20;

pub struct Decoded {
    /// As it is meant to be seen: upright, in 8-bit RGB.
    pub image: RgbImage,
    /// The file, if it is a JPEG that needs nothing done to be that.
    pub plain_jpeg: Option<Vec<u8>>,
}

pub fn read(path: &Path) -> Result<RgbImage> {
    Ok(open(path)?.image)
}

pub fn open(path: &Path) -> Result<Decoded> {
    let open = || {
        ensure!(
            fs::metadata(path)?.len() <= MAX_FILE_BYTES,
            "it is larger than the limit of {} MiB",
            MAX_FILE_BYTES >> 20
        );
        decode(fs::read(path)?)
    };
    open().with_context(|| format!("cannot read the image {}", path.display()))
}

pub fn check_size(width: u32, height: u32) -> Result<()> {
    ensure!(
        width.max(height) <= MAX_SIDE && (1..=MAX_PIXELS).contains(&(width * height)),
        "it is {width} × {height}, and the limits are {MAX_SIDE} pixels a side and {} megapixels",
        MAX_PIXELS >> 20
    );
    Ok(())
}

pub fn decode(bytes: Vec<u8>) -> Result<Decoded> {
    let format =
        image::guess_format(&bytes).ok().filter(|format| matches!(format, ImageFormat::Jpeg | ImageFormat::Png));
    let format = format.context("it is neither a JPEG nor a PNG")?;
    let mut decoder = ImageReader::with_format(Cursor::new(&bytes), format).into_decoder()?;
    let ((width, height), orientation) = (decoder.dimensions(), decoder.orientation()?);
    check_size(width, height)?;
    let is_jpeg = format == ImageFormat::Jpeg;
    let channels = is_jpeg.then(|| whole_jpeg_channels(&bytes).context("the file is cut short")).transpose()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let plain = channels == Some(3) && orientation == Orientation::NoTransforms;
    Ok(Decoded { image: image.into_rgb8(), plain_jpeg: plain.then_some(bytes) })
}

/// None unless the first scan is followed by an end marker. The decoder would fill a truncated picture with grey.
fn whole_jpeg_channels(bytes: &[u8]) -> Option<u8> {
    let (mut rest, mut channels) = (&bytes[2..], None);
    loop {
        if let [0xff, 0xc0..=0xc2, _, _, _, _, _, _, _, count, ..] = rest {
            channels = Some(*count);
        }
        rest = match rest {
            [0xff, 0xda, scan @ ..] => return channels.filter(|_| scan.windows(2).rev().any(|it| it == [0xff, 0xd9])),
            [0xff, 0xc0..=0xfe, high, low, ..] => rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..)?,
            [_, after @ ..] => after,
            [] => return None,
        };
    }
}

pub fn resize(image: &RgbImage, size: usize, filter: FilterType) -> RgbImage {
    resize_to(image, [size as u32; 2], filter)
}

pub fn resize_to(image: &RgbImage, [width, height]: [u32; 2], filter: FilterType) -> RgbImage {
    let mut resized = RgbImage::new(width, height);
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

pub fn to_png(image: &RgbImage) -> Vec<u8> {
    let mut png = Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png).expect("the picture has pixels, and memory takes them");
    png.into_inner()
}

pub fn write_png(path: &Path, image: &RgbImage) -> Result<()> {
    crate::atomic::write_file(path, &to_png(image))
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
    fn damage_gives_an_error_or_a_picture() {
        let mut whole = Cursor::new(Vec::new());
        RgbImage::new(3, 2).write_to(&mut whole, ImageFormat::Jpeg).unwrap();
        assert!(decode(whole.get_ref().clone()).unwrap().plain_jpeg.is_some());
        assert!(
            crate::fuzz::mutations(whole.get_ref(), 3000).flat_map(decode).all(|decoded| !decoded.image.is_empty())
        );
    }

    #[test]
    fn only_pictures_between_square_and_four_thirds_get_bars() {
        let white = |width| RgbImage::from_pixel(width, 30, image::Rgb([255; 3]));
        assert!([20, 30, 40, 50].into_iter().all(|width| pillarbox(white(width)) == white(width)));
        let padded = pillarbox(white(35));
        assert_eq!(Vec::from_iter((0..padded.width()).filter(|&x| padded[(x, 0)][0] == 0)), [0, 1, 37, 38, 39]);
    }
}
