//! The standard traits that let a [`Frozen`] stand where `bytes::Bytes` does.

use super::{Buffer, Frozen};
use crate::pool::block::Block;
use core::borrow::Borrow;
use core::cmp::Ordering;
use core::fmt;
use core::hash::{Hash, Hasher};

/// No bytes, of no pool.
impl Default for Frozen {
    fn default() -> Self {
        Buffer::new(Block::empty(), 0).freeze()
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl fmt::LowerHex for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::UpperHex for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|byte| write!(f, "{byte:02X}"))
    }
}

impl Borrow<[u8]> for Frozen {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl Hash for Frozen {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (**self).hash(hasher);
    }
}

impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for Frozen {
    fn eq(&self, other: &T) -> bool {
        **self == *other.as_ref()
    }
}

impl Eq for Frozen {}

impl<T: AsRef<[u8]> + ?Sized> PartialOrd<T> for Frozen {
    fn partial_cmp(&self, other: &T) -> Option<Ordering> {
        (**self).partial_cmp(other.as_ref())
    }
}

impl Ord for Frozen {
    fn cmp(&self, other: &Self) -> Ordering {
        (**self).cmp(other)
    }
}

macro_rules! compare_with_frozen {
    ($($bytes:ty),*) => {$(
        impl PartialEq<Frozen> for $bytes {
            fn eq(&self, other: &Frozen) -> bool {
                other == self
            }
        }

        impl PartialOrd<Frozen> for $bytes {
            fn partial_cmp(&self, other: &Frozen) -> Option<Ordering> {
                other.partial_cmp(self).map(Ordering::reverse)
            }
        }
    )*};
}

compare_with_frozen!([u8], &[u8], Vec<u8>, str, &str, String);

impl From<Buffer> for Frozen {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze()
    }
}

/// A copy, which lets the buffer go back.
impl From<Frozen> for Vec<u8> {
    fn from(frozen: Frozen) -> Self {
        frozen.to_vec()
    }
}

impl<'a> IntoIterator for &'a Frozen {
    type Item = &'a u8;
    type IntoIter = core::slice::Iter<'a, u8>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl IntoIterator for Frozen {
    type Item = u8;
    type IntoIter = IntoIter;

    fn into_iter(self) -> IntoIter {
        IntoIter(self)
    }
}

/// The bytes of a [`Frozen`], one by one.
#[derive(Clone, Debug)]
pub struct IntoIter(Frozen);

impl Iterator for IntoIter {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        self.0.range.next().map(|index| self.0.whole[index])
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.range.size_hint()
    }
}

impl ExactSizeIterator for IntoIter {}

#[cfg(feature = "serde")]
impl serde::Serialize for Frozen {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}
