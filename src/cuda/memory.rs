//! A device's virtual memory: addresses, physical allocations, and which devices may use them.
//!
//! Each [`Scope`] here is that of the device's context. Rule 2 (unused) is in [`super::context`].

use super::{Context, Scope, failed};
use crate::error::Error;
use crate::os::Span;
use core::ffi::c_int;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as HAS_RDMA,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as HAS_DESCRIPTOR_EXPORT,
};
use cudarc::driver::{DriverError, result::device, sys};

const OUT_OF_MEMORY: DriverError = DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY);

/// Physical memory, which is mapped and unmapped only whole.
pub(crate) struct Allocation(sys::CUmemGenericAllocationHandle);

pub(crate) struct VirtualMemory {
    /// The driver's unit of allocation.
    pub(crate) granule: usize,
    pub(crate) total: usize,
    device: sys::CUdevice,
    properties: sys::CUmemAllocationProp,
    /// For the device itself, and then for each peer. Enabling peer access does not cover mapped memory.
    access: Vec<sys::CUmemAccessDesc>,
}

// SAFETY: the one pointer in the properties is for Windows, and is null.
unsafe impl Send for VirtualMemory {}

fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    // SAFETY: it is these two fields in every version of CUDA, though the second has changed its name.
    unsafe { core::mem::transmute::<[c_int; 2], sys::CUmemLocation>([kind as c_int, device]) }
}

fn plain_properties(device: sys::CUdevice) -> sys::CUmemAllocationProp {
    // SAFETY: zero is a valid value of each field.
    let none: sys::CUmemAllocationProp = unsafe { core::mem::zeroed() };
    let type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    sys::CUmemAllocationProp { type_, location: location(device), ..none }
}

/// The other devices that can reach this one's memory.
fn peers(_: &Scope, own: sys::CUdevice) -> Vec<sys::CUdevice> {
    let can_reach = |&peer: &sys::CUdevice| {
        let mut can = 0;
        // SAFETY: rule 1 (in scope), and `can` is valid for writing.
        peer != own && unsafe { sys::cuDeviceCanAccessPeer(&mut can, peer, own) }.result().is_ok() && can != 0
    };
    (0..device::get_count().unwrap_or(0)).flat_map(device::get).filter(can_reach).collect()
}

impl VirtualMemory {
    pub(crate) fn new(scope: &Scope, context: &Context) -> Result<Self, Error> {
        let device = context.0.cu_device();
        let has = |attribute| context.0.attribute(attribute).is_ok_and(|value| value != 0);
        // NCCL and UCX register or export a caller's memory, which has to be asked for when it is made.
        let mut properties = plain_properties(device);
        properties.allocFlags.gpuDirectRDMACapable = has(HAS_RDMA).into();
        if has(HAS_DESCRIPTOR_EXPORT) {
            properties.requestedHandleTypes = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        let (mut granule, kind) = (0, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
        // SAFETY: rule 1 (in scope), and both pointers are valid.
        let asked = unsafe { sys::cuMemGetAllocationGranularity(&mut granule, &properties, kind) };
        asked.result().map_err(failed("manage virtual memory on this device"))?;
        let total = context.total_memory(scope)?;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let users = [device].into_iter().chain(peers(scope, device));
        let access = users.map(|user| sys::CUmemAccessDesc { location: location(user), flags }).collect();
        Ok(Self { granule, total, device, properties, access })
    }

    pub(crate) fn reserve(&self, _: &Scope, len: usize, align: usize) -> Result<Span, Error> {
        let mut start = 0;
        // SAFETY: rule 1 (in scope), and `start` is valid for writing.
        let reserved = unsafe { sys::cuMemAddressReserve(&mut start, len, align, 0, 0) };
        reserved.result().map(|()| Span::at(start as usize, len)).map_err(failed("reserve addresses"))
    }

    /// # Safety
    /// Rule 2 (unused). The span came from [`Self::reserve`].
    pub(crate) unsafe fn unreserve(&self, _: &Scope, span: Span) {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        unsafe { sys::cuMemAddressFree(span.start as u64, span.len()) };
    }

    /// Where the system refuses RDMA or export although the device has them, it does without from then on.
    pub(crate) fn create(&mut self, _: &Scope, len: usize) -> Result<Allocation, Error> {
        let mut handle = 0;
        // SAFETY: rule 1 (in scope), and both pointers are valid.
        let mut create = |properties| unsafe { sys::cuMemCreate(&mut handle, len, &properties, 0) }.result();
        let created = match create(self.properties) {
            Err(error) if error != OUT_OF_MEMORY => {
                create(plain_properties(self.device)).inspect(|()| self.properties = plain_properties(self.device))
            }
            result => result,
        };
        created.map(|()| Allocation(handle)).map_err(failed("allocate"))
    }

    /// The memory goes once it is mapped nowhere.
    pub(crate) fn destroy(&self, _: &Scope, allocation: Allocation) {
        // SAFETY: rule 1 (in scope), and the handle is given up.
        unsafe { sys::cuMemRelease(allocation.0) };
    }

    /// # Safety
    /// Rule 2 (unused).
    pub(crate) unsafe fn map(&self, _: &Scope, span: Span, allocation: &Allocation) -> Result<(), Error> {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        let mapped = unsafe { sys::cuMemMap(span.start as u64, span.len(), 0, allocation.0, 0) };
        mapped.result().map_err(failed("map memory"))
    }

    /// # Safety
    /// Rule 2 (unused).
    pub(crate) unsafe fn unmap(&self, _: &Scope, span: Span) -> bool {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        unsafe { sys::cuMemUnmap(span.start as u64, span.len()) }.result().is_ok()
    }

    /// Lets the device and its peers read and write a span that is mapped. A peer that the driver refuses, as it does
    /// beyond eight on some systems, is left out from then on.
    pub(crate) fn allow_access(&mut self, _: &Scope, span: Span) -> Result<(), Error> {
        let allow = |users: &[sys::CUmemAccessDesc]| {
            // SAFETY: rule 1 (in scope). Allowing access breaks no one's use of the span.
            unsafe { sys::cuMemSetAccess(span.start as u64, span.len(), users.as_ptr(), users.len()) }.result()
        };
        let allowed = match allow(&self.access) {
            Err(error) if error != OUT_OF_MEMORY => allow(&self.access[..1]).inspect(|()| {
                self.access.retain(|&user| allow(&[user]).is_ok());
            }),
            result => result,
        };
        allowed.map_err(failed("map memory"))
    }
}
