//! Pickles of protocol 3, for Python to read.

use crate::{Array, Record};

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

fn integer(value: i32) -> Vec<u8> {
    [b"J", &value.to_le_bytes()[..]].concat()
}

/// A dict that numpy 1 and 2 both load as float64 arrays.
pub fn arrays(entries: &[(&str, Array)]) -> Vec<u8> {
    let mut pickle = b"\x80\x03}".to_vec();
    for (key, Array { shape, values }) in entries {
        pickle.extend(text(key));
        pickle.extend(b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85C\x01b\x87R(K\x01(");
        pickle.extend(shape.iter().flat_map(|&len| integer(len as i32)));
        pickle.extend(b"tcnumpy\ndtype\nX\x02\x00\x00\x00f8\x89\x88\x87R");
        pickle.extend(b"(K\x03X\x01\x00\x00\x00<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89B");
        pickle.extend((8 * values.len() as u32).to_le_bytes());
        pickle.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        pickle.extend(b"tbs");
    }
    pickle.push(b'.');
    pickle
}

/// A list of tuples. The numbers must fit in 32 bits.
pub fn records(records: impl IntoIterator<Item = Record>) -> Vec<u8> {
    let mut pickle = b"\x80\x03]".to_vec();
    for (name, numbers) in records {
        pickle.push(b'(');
        pickle.extend(text(&name));
        pickle.extend(numbers.into_iter().flat_map(|number| integer(number as i32)));
        pickle.extend(b"ta");
    }
    pickle.push(b'.');
    pickle
}
