//! Buffers as other crates' types, without a copy.

#[cfg(feature = "bytemuck")]
mod typed {
    use crate::{Buffer, Error, Frozen};
    use bytemuck::{Pod, PodCastError};

    fn unsuitable<T>(len: usize) -> impl FnOnce(PodCastError) -> Error {
        move |error| {
            let (name, size, align) = (core::any::type_name::<T>(), size_of::<T>(), align_of::<T>());
            Error::invalid(match error {
                PodCastError::OutputSliceWouldHaveSlop => {
                    format!("{len} bytes are not a whole number of {name} ({size} each)")
                }
                _ => format!("the bytes do not start at a multiple of {align}, as {name} needs"),
            })
        }
    }

    impl Buffer {
        /// The contents as numbers or other plain data. Needs the feature `bytemuck`.
        ///
        /// # Errors
        /// If the length or the alignment does not suit `T`.
        pub fn typed<T: Pod>(&self) -> Result<&[T], Error> {
            bytemuck::try_cast_slice(self).map_err(unsuitable::<T>(self.len()))
        }

        /// [`Self::typed`], for writing.
        pub fn typed_mut<T: Pod>(&mut self) -> Result<&mut [T], Error> {
            let error = unsuitable::<T>(self.len());
            bytemuck::try_cast_slice_mut(self).map_err(error)
        }
    }

    impl Frozen {
        /// See [`Buffer::typed`].
        pub fn typed<T: Pod>(&self) -> Result<&[T], Error> {
            bytemuck::try_cast_slice(self).map_err(unsuitable::<T>(self.len()))
        }
    }
}

#[cfg(feature = "ndarray")]
mod arrays {
    use crate::{Buffer, Error, Frozen};
    use bytemuck::Pod;
    use ndarray::{ArrayView, ArrayViewMut, Dimension, IntoDimension};

    fn exact<D: Dimension>(shape: impl IntoDimension<Dim = D>, items: usize) -> Result<D, Error> {
        let shape = shape.into_dimension();
        if shape.size_checked() == Some(items) {
            return Ok(shape);
        }
        Err(Error::invalid(format_args!("the shape {:?} does not match the buffer's {items} items", shape.slice())))
    }

    fn view<T, D: Dimension>(items: &[T], shape: impl IntoDimension<Dim = D>) -> Result<ArrayView<'_, T, D>, Error> {
        ArrayView::from_shape(exact(shape, items.len())?, items).map_err(Error::invalid)
    }

    impl Buffer {
        /// The contents as an array in row-major order. Needs the feature `ndarray`.
        ///
        /// # Errors
        /// As for [`Self::typed`], or if the shape does not cover the buffer exactly.
        pub fn array<T: Pod, S: IntoDimension>(&self, shape: S) -> Result<ArrayView<'_, T, S::Dim>, Error> {
            view(self.typed()?, shape)
        }

        /// [`Self::array`], for writing.
        pub fn array_mut<T: Pod, S: IntoDimension>(&mut self, shape: S) -> Result<ArrayViewMut<'_, T, S::Dim>, Error> {
            let items = self.typed_mut()?;
            ArrayViewMut::from_shape(exact(shape, items.len())?, items).map_err(Error::invalid)
        }
    }

    impl Frozen {
        /// See [`Buffer::array`].
        pub fn array<T: Pod, S: IntoDimension>(&self, shape: S) -> Result<ArrayView<'_, T, S::Dim>, Error> {
            view(self.typed()?, shape)
        }
    }
}

#[cfg(feature = "bytes")]
mod shared_bytes {
    use crate::{Buffer, Frozen};
    use bytes::buf::UninitSlice;
    use bytes::{Buf, BufMut, Bytes};

    /// A full buffer that is not told how much is coming doubles up to this length. From there it asks for a
    /// sixteenth more, within these two bounds.
    const SMALL: usize = 64 << 10;
    const MAX_STEP: usize = 1 << 20;

    impl Buffer {
        /// `BufMut` has no errors, and a refusal that looked like the end of the input would lose data silently.
        fn reserve_or_panic(&mut self, additional: usize) {
            self.reserve(additional).unwrap_or_else(|error| panic!("cannot append to a pool's buffer: {error}"));
        }
    }

    /// Appends. When the capacity is used up it waits like [`Buffer::reserve`], and panics where that fails. In a task,
    /// call [`Buffer::reserve_async`] before each `read_buf`, and it does neither.
    // SAFETY: `chunk_mut` returns the bytes after the length, which `advance_mut` takes into it.
    unsafe impl BufMut for Buffer {
        fn remaining_mut(&self) -> usize {
            isize::MAX as usize - self.len
        }

        unsafe fn advance_mut(&mut self, count: usize) {
            assert!(count <= self.spare_capacity().len(), "cannot advance by {count} bytes, beyond the capacity");
            self.len += count;
        }

        fn chunk_mut(&mut self) -> &mut UninitSlice {
            if self.len == self.capacity() {
                // A longer chunk saves reads, but it is not worth waiting for.
                let step = if self.len < SMALL { self.len } else { (self.len / 16).clamp(SMALL, MAX_STEP) };
                if self.try_reserve(step.max(1)).is_err() {
                    self.reserve_or_panic(1);
                }
            }
            // The caller may write more than it then advances by.
            self.zeros_from = self.zeros_from.max(self.capacity());
            UninitSlice::new(self.spare_capacity())
        }

        fn put<T: Buf>(&mut self, mut source: T) {
            self.reserve_or_panic(source.remaining());
            while source.has_remaining() {
                let chunk = source.chunk();
                let count = chunk.len();
                self.put_slice(chunk);
                source.advance(count);
            }
        }

        #[inline]
        fn put_slice(&mut self, bytes: &[u8]) {
            self.reserve_or_panic(bytes.len());
            self.spare_capacity()[..bytes.len()].copy_from_slice(bytes);
            self.len += bytes.len();
        }

        fn put_bytes(&mut self, value: u8, count: usize) {
            self.reserve_or_panic(count);
            self.spare_capacity()[..count].fill(value);
            self.len += count;
        }
    }

    impl Buf for Frozen {
        fn remaining(&self) -> usize {
            self.len()
        }

        fn chunk(&self) -> &[u8] {
            self
        }

        fn advance(&mut self, count: usize) {
            assert!(count <= self.len(), "cannot advance by {count} bytes, beyond the {} that are left", self.len());
            self.range.start += count;
        }

        fn copy_to_bytes(&mut self, len: usize) -> Bytes {
            let front = self.slice(..len);
            self.advance(len);
            front.into()
        }
    }

    impl From<Buffer> for Bytes {
        fn from(buffer: Buffer) -> Self {
            buffer.freeze().into()
        }
    }

    impl From<Frozen> for Bytes {
        fn from(frozen: Frozen) -> Self {
            Self::from_owner(frozen)
        }
    }
}

#[cfg(feature = "arrow")]
mod arrow {
    use crate::{Buffer, Frozen};
    use core::ptr::NonNull;

    impl From<Buffer> for arrow_buffer::Buffer {
        fn from(buffer: Buffer) -> Self {
            buffer.freeze().into()
        }
    }

    impl From<Frozen> for arrow_buffer::Buffer {
        fn from(frozen: Frozen) -> Self {
            let bytes = NonNull::from(&*frozen);
            // SAFETY: the owner keeps the bytes, which nobody can change while it is shared.
            unsafe { Self::from_custom_allocation(bytes.cast(), bytes.len(), frozen.whole) }
        }
    }
}
