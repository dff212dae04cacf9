//! JPEG files, decoded into a pinned pool and uploaded on one stream while a kernel works on another.

use anyhow::Result;
use clap::Parser;
use cudarc::driver::{LaunchConfig, PushKernelArg};
use millpond::{Buffer, DeviceBuffer, Pool};
use millpond_jpeg::{Options, Tally};
use std::collections::VecDeque;

/// The batches that the device has at a time.
const IN_FLIGHT: usize = 2;

/// Loads JPEG files into pinned batches, and uploads each while a kernel inverts the one before
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// The number of the CUDA device
    #[arg(long, default_value = "0")]
    device: usize,
}

fn main() -> Result<()> {
    let Arguments { options, device } = Arguments::parse();
    // A copy or the kernel overwrites every byte of these pools' buffers.
    let overwritten = || Pool::builder().zeroing(false);
    // Results have a pool of their own, so that the loader cannot take the room that they need.
    let (batches, results) = (options.pool().pinned(device)?, overwritten().pinned(device)?);
    let memory = overwritten().device(device)?;
    let context = memory.stream().context();
    let (upload, compute) = (context.new_stream()?, context.new_stream()?);
    // A pool for each stream, so that neither waits for a buffer that the other has dropped.
    let (inputs, outputs) = (memory.on(&upload)?, overwritten().device(device)?.on(&compute)?);
    let invert = context.load_module(include_str!("invert.ptx").into())?.load_function("invert")?;

    let (loader, mut tally, mut in_flight) = (options.loader()?, Tally::default(), VecDeque::new());
    // Reading a result waits for its copy. An input is kept until then: dropping it makes its own stream wait for the
    // kernel, which would hold up the next upload.
    let mut finish = |(_input, result): (DeviceBuffer, Buffer)| tally.add(result.iter().map(|byte| !byte));
    loader.run(&batches, options.batches, |batch| {
        let len = batch.len();
        let (mut input, mut output, mut result) = (inputs.take(len)?, outputs.take(len)?, results.take(len)?);
        upload.memcpy_htod(&batch, &mut input)?;
        // The pool reuses it only once the copy has run.
        drop(batch);
        let mut launch = compute.launch_builder(&invert);
        launch.arg(&mut output).arg(&input).arg(&len);
        // SAFETY: the kernel reads and writes `len` bytes.
        unsafe { launch.launch(LaunchConfig::for_num_elems(len.try_into()?)) }?;
        compute.memcpy_dtoh(&output, &mut result)?;
        in_flight.push_back((input, result));
        in_flight.drain(..(in_flight.len() + 1).saturating_sub(IN_FLIGHT)).for_each(&mut finish);
        Ok(())
    })?;
    in_flight.into_iter().for_each(finish);
    tally.report(options.batches, &batches)
}
