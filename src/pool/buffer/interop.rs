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
    use bytes::Bytes;

    impl From<Buffer> for Bytes {
        fn from(buffer: Buffer) -> Self {
            Self::from_owner(buffer)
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
