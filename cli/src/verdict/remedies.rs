//! Libraries that are known to keep memory, and what mends that. `scripts/remedies.py` tries each on the real library.

pub struct Remedy {
    /// Each of these has to be found in a stack's files and functions. A bar parts alternatives.
    pub clues: &'static [&'static str],
    /// Whether the growth stops by itself, so that no time to the limit can be given.
    pub is_bounded: bool,
    /// Whether it is worth saying also where memory is large but no longer growing.
    pub shrinks_peak: bool,
    pub advice: &'static str,
}

/// Among the clues of a stack that a library's own thread has made while the user's line waited.
pub const ON_ANOTHER_THREAD: &str = "\nanother thread\n";

const GROWTH: Remedy = Remedy { clues: &[], is_bounded: false, shrinks_peak: false, advice: "" };
const CACHE: Remedy = Remedy { is_bounded: true, shrinks_peak: true, ..GROWTH };

/// The first that fits counts.
static REMEDIES: [Remedy; 8] = [
    Remedy {
        clues: &["/matplotlib/"],
        advice: "pyplot keeps every figure until it is closed. Call plt.close(figure) after saving it, or make it with \
                 matplotlib.figure.Figure(), which pyplot does not keep.",
        ..GROWTH
    },
    Remedy {
        clues: &["/onnxruntime/capi/|libonnxruntime", " run\n| run_with_iobinding\n|libonnxruntime"],
        shrinks_peak: true,
        advice: "ONNX Runtime's arena grows for the largest request, and never shrinks. Set enable_cpu_mem_arena = False \
                 in the SessionOptions, or split large requests.",
        ..GROWTH
    },
    Remedy {
        clues: &["GDALRasterBlock|GetLockedBlockRef"],
        advice: "GDAL's block cache fills up to 5% of the machine's memory in each process. Set GDAL_CACHEMAX=64, in \
                 MiB, or another size that fits.",
        ..CACHE
    },
    Remedy {
        clues: &["/google/_upb/_message"],
        advice: "A protobuf message frees nothing until it is dropped, not even on Clear(). Make a new message for each \
                 record, and copy the fields that you keep.",
        ..GROWTH
    },
    Remedy {
        clues: &["libarrow", "ReadAt|ReadRangeCache", ON_ANOTHER_THREAD],
        shrinks_peak: true,
        advice: "With pre_buffer, Arrow keeps all that it has read of a Parquet file until the scan ends. Pass \
                 pre_buffer=False to ParquetFile, or in a dataset's ParquetFragmentScanOptions.",
        ..GROWTH
    },
    Remedy {
        clues: &["/jax/_src/", " backend_compile|/jax/_src/compiler.py|/interpreters/|/jax/_src/stages.py"],
        advice: "JAX compiles and caches a program for each new shape, up to thousands of them. Pad the inputs to a few \
                 fixed shapes, or call jax.clear_caches() now and then.",
        ..GROWTH
    },
    Remedy {
        clues: &["dnnl::|dnnl_primitive|ideep::", "create|init|desc"],
        advice: "oneDNN caches a kernel for each new shape, up to 1,024 of them. Pad the inputs to a few fixed shapes, \
                 or set ONEDNN_PRIMITIVE_CACHE_CAPACITY=16 and LRU_CACHE_CAPACITY=16.",
        ..CACHE
    },
    Remedy {
        clues: &["/multiprocessing/pool.py _handle_results|/futures/process.py wait_result_broken_or_wakeup"],
        shrinks_peak: true,
        advice: "Pool.imap and Executor.map do not wait for their reader, so results pile up when workers are faster. \
                 Submit the work in slices, or bound what is in flight with a semaphore.",
        ..GROWTH
    },
];

/// The index of the remedy for a stack with this text.
pub fn find(text: &str) -> Option<usize> {
    REMEDIES.iter().position(|remedy| remedy.clues.iter().all(|clue| clue.split('|').any(|part| text.contains(part))))
}

pub fn get(index: usize) -> &'static Remedy {
    &REMEDIES[index]
}
