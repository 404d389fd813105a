//! The files that hold ROS messages.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use mcap::records::Record;
use mcap::sans_io::linear_reader::{LinearReadEvent, LinearReader, LinearReaderOptions};
use rusqlite::{Connection, OpenFlags};

use super::message::{Dialect, Message, is_wanted};
use super::{CutShort, MAX_BYTES, bag};

/// What a message starts with that was compressed by itself. No CDR does.
const ZSTD_START: &[u8] = b"\x28\xb5\x2f\xfd";

pub type Visit<'a> = &'a mut dyn FnMut(Message) -> Result<()>;

pub fn read(path: &Path, scratch: &Path, visit: Visit) -> Result<()> {
    let (name, file) = (path.to_string_lossy(), BufReader::new(File::open(path)?));
    match name.strip_suffix(".zstd") {
        Some(name) if name.ends_with(".mcap") => mcap(zstd::Decoder::with_buffer(file)?, visit),
        Some(_) => {
            let mut unpacked = tempfile::NamedTempFile::new_in(scratch)?;
            zstd::stream::copy_decode(file, &mut unpacked).map_err(damaged)?;
            sqlite(unpacked.path(), visit)
        }
        None if name.ends_with(".mcap") => mcap(file, visit),
        None if name.ends_with(".db3") => sqlite(path, visit),
        None => bag::read(file, visit),
    }
}

/// Decompressors report damage as the system's failure, which it is not.
pub fn damaged(error: io::Error) -> anyhow::Error {
    if error.raw_os_error().is_some() { error.into() } else { anyhow!("it is damaged: {error}") }
}

pub fn unpack(reader: io::Result<impl Read>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.and_then(|reader| reader.take(MAX_BYTES as u64).read_to_end(&mut bytes)).map_err(damaged)?;
    Ok(bytes)
}

fn deliver([topic, kind, encoding]: [&str; 3], nanoseconds: f64, data: &[u8], visit: Visit) -> Result<()> {
    let dialect = match encoding {
        "cdr" if is_wanted(kind) => Dialect::Cdr,
        "ros1" if is_wanted(kind) => Dialect::Ros1,
        _ => return Ok(()),
    };
    let packed = dialect == Dialect::Cdr && data.starts_with(ZSTD_START);
    let data = if packed { Cow::Owned(unpack(zstd::Decoder::with_buffer(data))?) } else { Cow::Borrowed(data) };
    visit(Message { topic, kind, dialect, received: nanoseconds / 1e9, data: &data })
}

fn mcap(mut file: impl Read, visit: Visit) -> Result<()> {
    let options = LinearReaderOptions::default().with_validate_chunk_crcs(true).with_record_length_limit(MAX_BYTES);
    let (mut reader, mut kinds, mut channels) =
        (LinearReader::new_with_options(options), HashMap::new(), HashMap::new());
    let not_whole = |error| match error {
        mcap::McapError::UnexpectedEof => anyhow!(CutShort),
        error => anyhow!("it is not a whole MCAP file: {error}"),
    };
    while let Some(event) = reader.next_event() {
        match event.map_err(not_whole)? {
            LinearReadEvent::ReadRequest(wanted) => {
                let read = file.read(reader.insert(wanted)).map_err(damaged)?;
                reader.notify_read(read);
            }
            LinearReadEvent::Record { opcode, data } => match mcap::parse_record(opcode, data).map_err(not_whole)? {
                Record::Schema { header, .. } => drop(kinds.insert(header.id, header.name)),
                Record::Channel(channel) => drop(channels.insert(channel.id, channel)),
                Record::Message { header, data } => {
                    let channel = channels.get(&header.channel_id).context("a message has no channel")?;
                    let kind = kinds.get(&channel.schema_id).map_or("", String::as_str);
                    deliver([&channel.topic, kind, &channel.message_encoding], header.log_time as f64, &data, visit)?;
                }
                _ => {}
            },
        }
    }
    Ok(())
}

fn sqlite(path: &Path, visit: Visit) -> Result<()> {
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let query = "SELECT name, type, serialization_format, timestamp, data \
                 FROM messages JOIN topics ON topics.id = topic_id ORDER BY messages.id";
    let mut statement = database.prepare(query).context("it is not a whole ROS 2 database")?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next().context("it is damaged")? {
        let text = |column| anyhow::Ok(row.get_ref(column)?.as_str()?);
        deliver([text(0)?, text(1)?, text(2)?], row.get::<_, i64>(3)? as f64, row.get_ref(4)?.as_blob()?, visit)?;
    }
    Ok(())
}
