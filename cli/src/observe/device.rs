//! GPU memory, through NVML. A call into the driver can take seconds, so it has a thread that nobody waits for.

use crate::kernel::budget::Budget;
use crate::recording::{Limit, Limiter};
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use parking_lot::Mutex;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

/// A shorter run does not wake the driver.
const DELAY: Duration = Duration::from_millis(500);
const PERIOD: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Gpu {
    index: u32,
    uuid: Option<String>,
    pub limit: Option<Limit>,
    /// Ids as the host knows them, with their bytes.
    pub processes: Vec<(i32, u64)>,
}

impl Gpu {
    /// `visible` is the job's `CUDA_VISIBLE_DEVICES`: indices, or the starts of UUIDs. The list ends at a wrong entry.
    /// A MIG instance does not say which device it is part of, so it stands for all.
    pub fn is_among(&self, visible: &str) -> bool {
        let is_valid =
            |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
        visible.split(',').map(str::trim).take_while(is_valid).any(|entry| {
            let has_uuid = self.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry));
            entry.parse() == Ok(self.index) || has_uuid || entry.starts_with("MIG-")
        })
    }
}

pub struct Devices(Arc<Mutex<Vec<Gpu>>>);

impl Devices {
    pub fn start() -> Self {
        let latest = Arc::default();
        let weak = Arc::downgrade(&latest);
        let _ = thread::Builder::new().spawn(move || poll(&weak));
        Self(latest)
    }

    pub fn latest(&self) -> Vec<Gpu> {
        self.0.lock().clone()
    }
}

fn poll(latest: &Weak<Mutex<Vec<Gpu>>>) -> Option<()> {
    thread::sleep(DELAY);
    let (nvml, mut budget) = (Nvml::init().ok()?, Budget::new(0.002, 0.01));
    while latest.strong_count() > 0 {
        if budget.is_due(0.0) {
            let read_all = || (0..nvml.device_count().unwrap_or(0)).filter_map(|index| read(&nvml, index)).collect();
            let (gpus, _) = budget.spend(read_all);
            *latest.upgrade()?.lock() = gpus;
        }
        thread::sleep(PERIOD);
    }
    None
}

fn read(nvml: &Nvml, index: u32) -> Option<Gpu> {
    let device = nvml.device_by_index(index).ok()?;
    let limit =
        device.memory_info().ok().map(|info| Limit { of: Limiter::Device, bytes: info.total, free_bytes: info.free });
    let processes = device.running_compute_processes().or_else(|_| device.running_compute_processes_v2());
    let processes = processes.unwrap_or_default().into_iter().filter_map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some((process.pid as i32, bytes)),
        UsedGpuMemory::Unavailable => None,
    });
    Some(Gpu { index, uuid: device.uuid().ok(), limit, processes: processes.collect() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_devices_are_named_by_index_or_uuid() {
        let gpu = Gpu { index: 2, uuid: Some("GPU-8932f937-d72c".into()), limit: None, processes: Vec::new() };
        assert_eq!(["2", "0, 2", "GPU-8932", "MIG-1"].map(|visible| gpu.is_among(visible)), [true; 4]);
        assert_eq!(["", "0,1", "22", "0,-1,2", "GPU-77"].map(|visible| gpu.is_among(visible)), [false; 5]);
    }
}
