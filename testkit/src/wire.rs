//! What crosses between a test and its processes.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::RemoteKey;

/// A value that can be a closure's argument or result.
pub trait Wire: BorshSerialize + BorshDeserialize {}

impl<T: BorshSerialize + BorshDeserialize> Wire for T {}

/// A [`RemoteKey`] that travels as its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Key(pub RemoteKey);

impl std::ops::Deref for Key {
    type Target = RemoteKey;

    fn deref(&self) -> &RemoteKey {
        &self.0
    }
}

impl std::borrow::Borrow<RemoteKey> for Key {
    fn borrow(&self) -> &RemoteKey {
        &self.0
    }
}

impl From<&RemoteKey> for Key {
    fn from(key: &RemoteKey) -> Self {
        Self(key.clone())
    }
}

impl BorshSerialize for Key {
    fn serialize<W: Write>(&self, writer: &mut W) -> io::Result<()> {
        self.0.to_bytes().serialize(writer)
    }
}

impl BorshDeserialize for Key {
    fn deserialize_reader<R: Read>(reader: &mut R) -> io::Result<Self> {
        RemoteKey::from_bytes(&Vec::deserialize_reader(reader)?).map(Self).map_err(io::Error::other)
    }
}

/// Decodes the argument, calls the closure at this address, and encodes the result.
pub type Caller = fn(usize, &[u8]) -> Vec<u8>;

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Order {
    /// The two addresses are offsets from [`anchor`].
    Call {
        id: u64,
        caller: usize,
        closure: usize,
        argument: Vec<u8>,
        on_new_thread: bool,
    },
    ReturnFromMain(u8),
}

/// A call's id, and its result or the message of its panic.
pub type Reply = (u64, Result<Vec<u8>, String>);

/// An address that moves with the executable.
pub fn anchor() -> usize {
    static ANCHOR: u8 = 1;
    (&raw const ANCHOR) as usize
}

pub fn encode(value: &impl BorshSerialize) -> Vec<u8> {
    borsh::to_vec(value).expect("a value can be encoded")
}

pub fn send(mut socket: &UnixStream, message: &impl BorshSerialize) -> io::Result<()> {
    socket.write_all(&encode(&encode(message)))
}

pub fn receive<T: BorshDeserialize>(mut socket: &UnixStream) -> io::Result<T> {
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
    socket.read_exact(&mut bytes)?;
    borsh::from_slice(&bytes)
}
