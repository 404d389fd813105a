//! Paths and points seen from above, with x up the picture and y to its left.

use image::{Rgb, RgbImage};

pub const GREY: Rgb<u8> = Rgb([190; 3]);
pub const BLUE: Rgb<u8> = Rgb([0, 100, 200]);
pub const ORANGE: Rgb<u8> = Rgb([230, 120, 0]);
const GRID: Rgb<u8> = Rgb([232; 3]);
const AXES: Rgb<u8> = Rgb([140; 3]);

pub type Point = [f64; 2];

pub struct Plot {
    pub image: RgbImage,
    /// The distance between the lines of the grid: a power of ten.
    pub grid: f64,
    centre: Point,
    /// Of the picture's side.
    span: f64,
}

impl Plot {
    /// An empty grid with room for the origin and `points`.
    pub fn around(points: impl Iterator<Item = Point>, side: u32) -> Self {
        let widen = |[low, high]: [Point; 2], at: Point| {
            [[0, 1].map(|axis| low[axis].min(at[axis])), [0, 1].map(|axis| high[axis].max(at[axis]))]
        };
        let [low, high] = points.fold([[0.0; 2]; 2], widen);
        let span = (1.1 * (high[0] - low[0]).max(high[1] - low[1])).clamp(1e-3, 1e12);
        let (centre, grid) =
            ([0, 1].map(|axis| (low[axis] + high[axis]) / 2.0), 10f64.powf((span / 2.0).log10().floor()));
        let mut plot = Self { image: RgbImage::from_pixel(side, side, Rgb([255; 3])), grid, centre, span };
        for (at, colour) in (-25..=25).map(|line| (f64::from(line) * grid, GRID)).chain([(0.0, AXES)]) {
            plot.path([[at, centre[1] - span], [at, centre[1] + span]], colour, 1);
            plot.path([[centre[0] - span, at], [centre[0] + span, at]], colour, 1);
        }
        plot
    }

    pub fn dot(&mut self, at: Point, colour: Rgb<u8>, width: u32) {
        let place = |axis: usize| (0.5 - (at[axis] - self.centre[axis]) / self.span) * f64::from(self.image.width());
        let [top, left] = [0, 1].map(|axis| (place(axis) - f64::from(width) / 2.0).round() as i64);
        image::imageops::replace(&mut self.image, &RgbImage::from_pixel(width, width, colour), left, top);
    }

    pub fn path(&mut self, points: impl IntoIterator<Item = Point>, colour: Rgb<u8>, width: u32) {
        for pair in Vec::from_iter(points).windows(2) {
            let share = ((pair[1][0] - pair[0][0]).hypot(pair[1][1] - pair[0][1]) / self.span).min(3.0);
            let dots = 1 + (1.5 * share * f64::from(self.image.width())) as u32;
            for along in (0..=dots).map(|dot| f64::from(dot) / f64::from(dots)) {
                self.dot([0, 1].map(|axis| pair[0][axis] + along * (pair[1][axis] - pair[0][axis])), colour, width);
            }
        }
    }
}
