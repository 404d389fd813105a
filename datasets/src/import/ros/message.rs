//! The messages that hold images and poses, as ROS 1 and ROS 2 serialize them.

use anyhow::{Context, Result};

use super::super::axes::Placement;
use super::pixels::{Image, Raster};

const KINDS: [&str; 5] = [
    "sensor_msgs/Image",
    "sensor_msgs/CompressedImage",
    "nav_msgs/Odometry",
    "geometry_msgs/PoseStamped",
    "geometry_msgs/PoseWithCovarianceStamped",
];

pub fn is_wanted(kind: &str) -> bool {
    KINDS.contains(&kind.replace("/msg/", "/").as_str())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Little-endian, with nothing between fields.
    Ros1,
    /// After four bytes that give the byte order, each number is aligned to its size.
    Cdr,
}

pub struct Message<'a> {
    pub topic: &'a str,
    pub kind: &'a str,
    pub dialect: Dialect,
    /// In seconds.
    pub received: f64,
    pub data: &'a [u8],
}

pub enum Content<'a> {
    Image(Image<'a>),
    Pose { placement: Placement, is_odometry: bool },
}

impl<'a> Message<'a> {
    /// Its stamp in seconds and its content, if it is of a kind that is imported.
    pub fn decode(&self) -> Result<Option<(f64, Content<'a>)>> {
        let decoded = || self.fields().with_context(|| format!("a message of {} is cut short", self.topic));
        is_wanted(self.kind).then(decoded).transpose()
    }

    fn fields(&self) -> Option<(f64, Content<'a>)> {
        let aligned = self.dialect == Dialect::Cdr;
        // In ROS 1 the first four bytes are a sequence number.
        let (first, data) = self.data.split_at_checked(4)?;
        let mut fields = Fields { data, at: 0, aligned, big_endian: aligned && first[1] & 1 == 0 };
        let (stamp, _frame) = (f64::from(fields.count()?) + f64::from(fields.count()?) / 1e9, fields.text()?);
        let content = match self.kind.rsplit('/').next()? {
            "CompressedImage" => {
                Content::Image(Image { encoding: fields.text()?, raster: None, data: fields.bytes()?.into() })
            }
            "Image" => {
                let (height, width, encoding, [big_endian]) =
                    (fields.count()?, fields.count()?, fields.text()?, fields.number()?);
                let raster =
                    Some(Raster { width, height, big_endian: big_endian != 0, step: fields.count()? as usize });
                Content::Image(Image { encoding, raster, data: fields.bytes()?.into() })
            }
            kind => {
                let is_odometry = kind == "Odometry";
                let _child_frame = if is_odometry { fields.bytes()? } else { &[] };
                Content::Pose { placement: Placement::of_quaternion(fields.floats()?, fields.floats()?), is_odometry }
            }
        };
        Some((stamp, content))
    }
}

struct Fields<'a> {
    data: &'a [u8],
    at: usize,
    aligned: bool,
    big_endian: bool,
}

impl<'a> Fields<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.at += len;
        self.data.get(self.at - len..self.at)
    }

    /// Little-endian.
    fn number<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.at = self.at.next_multiple_of(if self.aligned { N } else { 1 });
        let bytes = self.take(N)?;
        Some(std::array::from_fn(|at| bytes[if self.big_endian { N - 1 - at } else { at }]))
    }

    fn count(&mut self) -> Option<u32> {
        self.number().map(u32::from_le_bytes)
    }

    fn floats<const N: usize>(&mut self) -> Option<[f64; N]> {
        (0..N).map(|_| self.number().map(f64::from_le_bytes)).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.count()?;
        self.take(len as usize)
    }

    fn text(&mut self) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes()?).trim_end_matches('\0').into())
    }
}
