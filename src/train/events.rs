//! TensorBoard's event files: `Event` messages of protobuf, each framed by its length and two checksums.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use image::RgbImage;
use nwm_datasets::frame;

// The numbers of the fields in TensorBoard's event.proto and summary.proto.
const WALL_TIME: u8 = 1;
const STEP: u8 = 2;
const FILE_VERSION: u8 = 3;
const SUMMARY: u8 = 5;
const SESSION_LOG: u8 = 7;
const SESSION_STATUS: u8 = 1;
const SESSION_START: u64 = 1;
const SUMMARY_VALUE: u8 = 1;
const TAG: u8 = 1;
const SIMPLE_VALUE: u8 = 2;
const IMAGE: u8 = 4;

pub struct Events(File);

impl Events {
    /// A new file, whose start tells a reader to forget what earlier ones say of the steps after `step`.
    pub fn create(folder: &Path, step: u64) -> io::Result<Self> {
        let name = format!("events.out.tfevents.{}.nwm.{:09}", now().as_secs(), now().subsec_nanos());
        let events = Self(fs::create_dir_all(folder).and_then(|()| File::create_new(folder.join(name)))?);
        events.write(0, &nested(FILE_VERSION, b"brain.Event:2"))?;
        events
            .write(step + u64::from(step > 0), &nested(SESSION_LOG, &integer(SESSION_STATUS, SESSION_START)))
            .map(|()| events)
    }

    pub fn scalars(&self, step: u64, scalars: impl IntoIterator<Item = (String, f64)>) -> io::Result<()> {
        let scalar = |(tag, value): (String, f64)| {
            tagged(&tag, &[&[SIMPLE_VALUE << 3 | 5][..], &(value as f32).to_le_bytes()].concat())
        };
        self.write(step, &nested(SUMMARY, &Vec::from_iter(scalars.into_iter().flat_map(scalar))))
    }

    pub fn image(&self, step: u64, tag: &str, image: &RgbImage) -> io::Result<()> {
        let fields = [
            integer(1, image.height().into()),
            integer(2, image.width().into()),
            integer(3, 3),
            nested(4, &frame::to_png(image)),
        ];
        self.write(step, &nested(SUMMARY, &tagged(tag, &nested(IMAGE, &fields.concat()))))
    }

    fn write(&self, step: u64, content: &[u8]) -> io::Result<()> {
        let event =
            [&[WALL_TIME << 3 | 1][..], &now().as_secs_f64().to_le_bytes(), &integer(STEP, step), content].concat();
        let check = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
        let len = (event.len() as u64).to_le_bytes();
        let (mut file, whole) = (&self.0, self.0.metadata()?.len());
        // Half a record, on a full disk, would hide all that follow it.
        file.write_all(&[&len[..], &check(&len), &event, &check(&event)].concat()).inspect_err(|_| {
            let _ = file.set_len(whole).and_then(|()| io::Seek::seek(&mut file, io::SeekFrom::End(0)));
        })
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn varint(value: u64) -> Vec<u8> {
    if value < 0x80 { vec![value as u8] } else { [vec![value as u8 | 0x80], varint(value >> 7)].concat() }
}

fn integer(field: u8, value: u64) -> Vec<u8> {
    [vec![field << 3], varint(value)].concat()
}

fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2][..], &varint(bytes.len() as u64), bytes].concat()
}

fn tagged(tag: &str, content: &[u8]) -> Vec<u8> {
    nested(SUMMARY_VALUE, &[&nested(TAG, tag.as_bytes()), content].concat())
}
