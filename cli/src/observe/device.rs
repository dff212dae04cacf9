//! GPU memory, through NVML. A call into the driver can take seconds, so it has a thread that nobody waits for.

use super::budget::Budget;
use crate::recording::{Limit, Limiter};
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

/// A shorter run does not wake the driver.
const DELAY: Duration = Duration::from_millis(500);
const PERIOD: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Gpu {
    pub limit: Option<Limit>,
    /// Ids as the host knows them, with their bytes.
    pub processes: Vec<(i32, u64)>,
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
        self.0.lock().map(|latest| latest.clone()).unwrap_or_default()
    }
}

fn poll(latest: &Weak<Mutex<Vec<Gpu>>>) -> Option<()> {
    thread::sleep(DELAY);
    let (nvml, mut budget) = (Nvml::init().ok()?, Budget::new(0.002, 0.01));
    while latest.strong_count() > 0 {
        if budget.is_due(0.0) {
            let read_all = || (0..nvml.device_count().unwrap_or(0)).filter_map(|index| read(&nvml, index)).collect();
            let (gpus, _) = budget.spend(read_all);
            *latest.upgrade()?.lock().ok()? = gpus;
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
    Some(Gpu { limit, processes: processes.collect() })
}
