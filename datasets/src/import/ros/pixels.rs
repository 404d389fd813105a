//! From the encodings of ROS images to RGB.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use image::{Rgb, RgbImage};

use crate::frame::{self, Decoded};

pub struct Image<'a> {
    pub encoding: String,
    /// Without one, `data` is a JPEG or PNG file.
    pub raster: Option<Raster>,
    pub data: Cow<'a, [u8]>,
}

#[derive(Clone, Copy)]
pub struct Raster {
    pub width: u32,
    pub height: u32,
    pub big_endian: bool,
    /// Bytes from one row to the next.
    pub step: usize,
}

#[derive(Clone, Copy)]
enum Layout {
    /// How many channels a pixel has, and which are red, green and blue.
    Channels(usize, [usize; 3]),
    /// Two pixels share their colour. The places of the first's brightness, of U and of V in their four bytes.
    Yuv([usize; 3]),
    /// The column and row of red in each 2 × 2 cell, which becomes one pixel.
    Bayer([usize; 2]),
}

impl Image<'_> {
    pub fn into_owned(self) -> Image<'static> {
        Image { data: Cow::Owned(self.data.into_owned()), encoding: self.encoding, raster: self.raster }
    }

    pub fn check_encoding(&self) -> Result<()> {
        let is_depth = ["compressedDepth", "16UC1", "32FC1"].iter().any(|sign| self.encoding.contains(sign));
        ensure!(!is_depth, "it holds depth images ({})", self.encoding);
        self.raster.map_or(Ok(()), |_| self.layout().map(drop))
    }

    /// With the bytes of a channel.
    fn layout(&self) -> Result<(Layout, usize)> {
        let (name, width) = match self.encoding.strip_suffix("16") {
            Some(name) => (name, 2),
            None => (self.encoding.trim_end_matches('8'), 1),
        };
        let layout = match name {
            "mono" | "8UC1" => Some(Layout::Channels(1, [0; 3])),
            "rgb" | "rgba" => Some(Layout::Channels(name.len(), [0, 1, 2])),
            "bgr" | "8UC3" => Some(Layout::Channels(3, [2, 1, 0])),
            "bgra" | "8UC4" => Some(Layout::Channels(4, [2, 1, 0])),
            "yuv422" | "uyvy" => Some(Layout::Yuv([1, 0, 2])),
            "yuv422_yuy2" | "yuyv" => Some(Layout::Yuv([0, 1, 3])),
            _ => name
                .strip_prefix("bayer_")
                .and_then(|cell| cell.find('r'))
                .filter(|&at| at < 4)
                .map(|at| Layout::Bayer([at % 2, at / 2])),
        };
        let advice = "the encodings that are read are rgb, bgr, rgba, bgra, mono and bayer of 8 or 16 bits, and yuv422";
        Ok((layout.with_context(|| format!("its images are {}; {advice}", self.encoding))?, width))
    }

    pub fn decode(self) -> Result<Decoded> {
        let Some(Raster { width, height, big_endian, step }) = self.raster else {
            return frame::decode(self.data.into_owned());
        };
        let (layout, bytes) = self.layout()?;
        let (channels, [columns, rows]) = match layout {
            Layout::Channels(channels, _) => (channels, [width, height]),
            Layout::Yuv(_) => (2, [width - width % 2, height]),
            Layout::Bayer(_) => (1, [width / 2, height / 2]),
        };
        frame::check_size(columns, rows)?;
        let whole = step >= width as usize * channels * bytes && self.data.len() >= step * height as usize;
        ensure!(whole, "an image has too few bytes for its size");
        // Of 16 bits, the upper 8.
        let at =
            |row: usize, place: usize| self.data[row * step + place * bytes + usize::from(bytes == 2 && !big_endian)];
        let pixel = |x: usize, y: usize| match layout {
            Layout::Channels(channels, places) => places.map(|place| at(y, x * channels + place)),
            Layout::Yuv([luma, u, v]) => from_yuv([at(y, 2 * x + luma), at(y, x / 2 * 4 + u), at(y, x / 2 * 4 + v)]),
            Layout::Bayer([column, row]) => {
                let cell = |column, row| at(2 * y + row, 2 * x + column);
                [cell(column, row), cell(1 - column, row).midpoint(cell(column, 1 - row)), cell(1 - column, 1 - row)]
            }
        };
        Ok(Decoded {
            image: RgbImage::from_fn(columns, rows, |x, y| Rgb(pixel(x as usize, y as usize))),
            plain_jpeg: None,
        })
    }
}

/// BT.601, with brightness from 16 to 235.
fn from_yuv(bytes: [u8; 3]) -> [u8; 3] {
    let [y, u, v] = [1.164 * (f32::from(bytes[0]) - 16.0), f32::from(bytes[1]) - 128.0, f32::from(bytes[2]) - 128.0];
    [y + 1.596 * v, y - 0.392 * u - 0.813 * v, y + 2.017 * u].map(|value| value.round() as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_of_one_orange_gives_it() {
        for (encoding, row) in [
            ("rgb8", &[200, 100, 50, 200, 100, 50, 0][..]),
            ("bgra8", &[50, 100, 200, 9, 50, 100, 200, 9]),
            ("rgb16", &[7, 200, 7, 100, 7, 50, 7, 200, 7, 100, 7, 50]),
            ("yuv422", &[91, 123, 175, 123]),
            ("yuv422_yuy2", &[123, 91, 123, 175]),
            ("bayer_gbrg8", &[90, 50, 200, 110]),
        ] {
            let (step, data) =
                if encoding.contains("bayer") { (2, row.into()) } else { (row.len(), row.repeat(2).into()) };
            let raster = Some(Raster { width: 2, height: 2, big_endian: false, step });
            let image = Image { encoding: encoding.into(), raster, data }.decode().unwrap().image;
            assert!(
                image.iter().zip([200, 100, 50].into_iter().cycle()).all(|(a, b)| a.abs_diff(b) <= 1),
                "{encoding}: {image:?}"
            );
        }
    }
}
