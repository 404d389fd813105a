//! ROS 1 bags of version 2.0, read from start to end, so that one that was never indexed opens too.
//!
//! A record is a header of `name=value` fields and then data, each after its length.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};

use super::message::{Dialect, Message};
use super::storage::{Visit, unpack};
use super::{CutShort, MAX_BYTES};

const START: &[u8] = b"#ROSBAG V2.0\n";
const MESSAGE: u8 = 2;
const CHUNK: u8 = 5;
const CONNECTION: u8 = 7;

/// Each connection's topic and type.
type Connections = HashMap<Vec<u8>, [String; 2]>;

pub fn read(mut file: impl BufRead, visit: Visit) -> Result<()> {
    let mut start = Vec::new();
    file.by_ref().take(START.len() as u64).read_to_end(&mut start)?;
    ensure!(start == START, "it is not a ROS bag of version 2.0");
    records(&mut file, &mut Connections::new(), true, visit)
}

fn counted(from: &mut dyn BufRead) -> Result<Vec<u8>> {
    let mut take = |len: usize| {
        let mut bytes = Vec::with_capacity(len.min(1 << 24));
        Read::take(&mut *from, len as u64).read_to_end(&mut bytes)?;
        ensure!(bytes.len() == len, CutShort);
        Ok(bytes)
    };
    let len = bytemuck::pod_read_unaligned::<u32>(&take(4)?).to_le() as usize;
    ensure!(len <= MAX_BYTES, "it is damaged, or has a record above the limit of {} MiB", MAX_BYTES >> 20);
    take(len)
}

fn field(mut fields: &[u8], name: &str) -> Result<Vec<u8>> {
    while !fields.is_empty() {
        if let Some([b'=', value @ ..]) =
            counted(&mut fields).ok().context("it is damaged: a field is too long")?.strip_prefix(name.as_bytes())
        {
            return Ok(value.into());
        }
    }
    bail!("it is damaged: a record has no `{name}`")
}

fn records(from: &mut dyn BufRead, connections: &mut Connections, outermost: bool, visit: Visit) -> Result<()> {
    while !from.fill_buf()?.is_empty() {
        let (header, data) = (counted(from)?, counted(from)?);
        match field(&header, "op")?[..] {
            [CHUNK] if outermost => {
                let unpacked = match &field(&header, "compression")?[..] {
                    b"none" => data,
                    b"bz2" => unpack(Ok(bzip2::read::BzDecoder::new(&data[..])))?,
                    b"lz4" => unpack(lz4::Decoder::new(&data[..]))?,
                    other => bail!("it has an unknown compression, {}", String::from_utf8_lossy(other)),
                };
                records(&mut &unpacked[..], connections, false, visit)?;
            }
            [CONNECTION] => {
                let names = [field(&header, "topic")?, field(&data, "type")?];
                connections.insert(field(&header, "conn")?, names.map(|name| String::from_utf8_lossy(&name).into()));
            }
            [MESSAGE] => {
                let [topic, kind] = connections.get(&field(&header, "conn")?).context("a message has no connection")?;
                let time: [u32; 2] =
                    bytemuck::try_pod_read_unaligned(&field(&header, "time")?).ok().context("a message has no time")?;
                let [seconds, nanoseconds] = time.map(|part| f64::from(part.to_le()));
                visit(Message {
                    topic,
                    kind,
                    dialect: Dialect::Ros1,
                    received: seconds + nanoseconds / 1e9,
                    data: &data,
                })?;
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::message::Content;
    use super::*;
    use crate::fuzz::mutations;

    fn counted(bytes: &[u8]) -> Vec<u8> {
        [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
    }

    fn record(fields: &[&[u8]], data: &[u8]) -> Vec<u8> {
        [counted(&Vec::from_iter(fields.iter().flat_map(|field| counted(field)))), counted(data)].concat()
    }

    /// The pixels of its images.
    fn pixels(bag: &[u8]) -> Result<Vec<u8>> {
        let mut pixels = Vec::new();
        read(bag, &mut |message| {
            if let Some((_, Content::Image(image))) = message.decode()? {
                pixels.extend(image.decode()?.image.into_raw());
            }
            Ok(())
        })?;
        Ok(pixels)
    }

    #[test]
    fn damage_gives_an_error_or_whole_pictures() {
        let size = [1u32.to_le_bytes(); 2].concat();
        let image = [&[0; 16], &size[..], &counted(b"bgr8"), &[0, 3, 0, 0, 0], &counted(&[1, 2, 3])].concat();
        let inner = [
            record(&[b"op=\x07", b"conn=\0\0\0\0", b"topic=/camera"], &counted(b"type=sensor_msgs/Image")),
            record(&[b"op=\x02", b"conn=\0\0\0\0", b"time=\0\0\0\0\0\0\0\0"], &image),
        ];
        let whole = [START, &record(&[b"op=\x05", b"compression=none"], &inner.concat())].concat();
        assert_eq!(pixels(&whole).unwrap(), [3, 2, 1]);
        assert!(mutations(&whole, 30_000).all(|bag| pixels(&bag).unwrap_or_default().len() <= 3));
    }
}
