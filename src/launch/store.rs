//! A client of PyTorch's `TCPStore`, which torchrun runs on `MASTER_PORT`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3C85_F7CE;
/// Ours are an address and a token.
const MAX_VALUE_BYTES: u64 = 4096;

pub struct Store(TcpStream);

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

impl Store {
    pub fn connect(address: SocketAddr, patience: Duration) -> io::Result<Self> {
        let mut store = Self(TcpStream::connect_timeout(&address, patience)?);
        store.0.set_read_timeout(Some(patience))?;
        store.request(VALIDATE, &[&MAGIC.to_ne_bytes()]).map(|()| store)
    }

    fn request(&mut self, opcode: u8, fields: &[&[u8]]) -> io::Result<()> {
        self.0.write_all(&[&[opcode], &fields.concat()[..]].concat())
    }

    /// Reads the value back, since the store does not answer a `SET`.
    pub fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.request(SET, &[&counted(key.as_bytes()), &counted(value)])?;
        self.get(key).map(drop)
    }

    /// An error if the key is not there yet.
    pub fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        let (key, mut missing, mut len) = (counted(key.as_bytes()), [0], [0; 8]);
        self.request(CHECK, &[&1u64.to_ne_bytes(), &key])?;
        self.0.read_exact(&mut missing)?;
        if missing != [0] {
            return Err(io::Error::other("rank 0 has not left its address in torchrun's store"));
        }
        self.request(GET, &[&key])?;
        self.0.read_exact(&mut len)?;
        let mut value = vec![0; u64::from_ne_bytes(len).min(MAX_VALUE_BYTES) as usize];
        self.0.read_exact(&mut value).map(|()| value)
    }
}
